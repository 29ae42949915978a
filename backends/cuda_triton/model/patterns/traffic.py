"""Whether a kernel would add a pass over memory that Inductor does without.

A kernel reads and writes contiguous arrays. Inductor never stores most values, and the libraries
that it calls take strided ones.
"""

from torch.fx import Node

from . import nodes
from .nodes import example, first, name

BATCHED = {"matmul", "bmm", "baddbmm", "einsum"}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
_LIBRARY = BATCHED | _CONVOLUTIONS | {"linear", "addmm", "scaled_dot_product_attention"}


def is_contiguous(node: Node) -> bool:
    return nodes.is_dense(example(node).shape, example(node).stride())


def producer(node: Node) -> Node:
    """Where its elements were computed, in whatever order."""
    while _only_moves(node):
        node = first(node)
    return node


def is_stored(node: Node) -> bool:
    """Whether its elements are in memory, whoever reads them."""
    return _uses_memory(producer(node))


def is_ready(node: Node) -> bool:
    """Whether a kernel can read it where it lies."""
    return is_stored(node) and is_contiguous(nodes.origin(node))


def readers(node: Node) -> set[Node]:
    """Those that compute with its elements."""
    found: set[Node] = set()
    for user in node.users:
        if _only_moves(user) and first(user) is node:
            found |= readers(user)
        elif node in nodes.inputs(user) and not nodes.is_size(user):
            found.add(user)
    return found


def must_be_stored(node: Node) -> bool:
    return is_contiguous(node) and any(map(_uses_memory, readers(node)))


def _only_moves(node: Node) -> bool:
    moves = name(node) in nodes.MOVES | {"getattr"} and bool(nodes.storages(node))
    return (moves and len(nodes.inputs(node)) == 1) or nodes.is_relabelling(node)


def _uses_memory(node: Node) -> bool:
    """The graph's inputs and outputs, and calls that Inductor cannot see into."""
    return name(node) in _LIBRARY or not name(node)
