"""Operations on rows that are part of no product: norms, softmax and SwiGLU."""

from collections.abc import Iterator

from torch.fx import Node

from . import nodes, stages
from .match import FEW_ROWS, Feed, Match
from .nodes import arguments, is_tensor, name, origin, pair, shape

_FUSIBLE = stages.POINTWISE | {"embedding", "masked_fill", "where", "cat"}


def matches(end: Node) -> Iterator[Match]:
    if not shape(end) or not isinstance(cols := shape(end)[-1], int):
        return
    if norm := stages.norm(end):
        yield from _norms(end, norm, cols)
    inner = origin(end, casts=True)
    if shape(inner) != shape(end):
        return
    if name(inner) == "softmax":
        given = arguments(inner, "input", "dim")
        if given.get("dim") in (-1, len(shape(end)) - 1) and is_tensor(x := given["input"]):
            x = origin(x, casts=True) if nodes.example(x).dtype != nodes.example(end).dtype else x
            yield Match("softmax", {"x": Feed.of(x, -1, cols)}, (end,), left=_left(end, x))
    for activated, up in pair(inner, "mul"):
        if shape(activated) == shape(up):
            for gate in nodes.sources(activated, stages.POINTWISE):
                if stages.activation(activated, gate) == "silu":
                    feeds = {"gate": Feed.of(gate, -1, cols), "up": Feed.of(up, -1, cols)}
                    yield Match("swiglu", feeds, (end,), left=_left(end, gate, up))


def _norms(end: Node, norm: stages.Norm, cols: int) -> Iterator[Match]:
    feeds: dict[str, Feed | float | None] = {"weight": Feed(norm.weight), "eps": norm.eps}
    count, total = nodes.elements(end), origin(norm.x)
    # With few rows, the sum is better left to the product before it.
    if norm.kind == "rms" and not (isinstance(count, int) and count <= FEW_ROWS * cols):
        for x, residual in pair(total, "add")[:1]:
            if shape(x) == shape(residual):
                terms = {"x": Feed.of(x, -1, cols), "residual": Feed.of(residual, -1, cols)}
                yield Match("add_rmsnorm", feeds | terms, (end, total), left=_left(end))
    feeds["x"] = Feed.of(norm.x, -1, cols)
    if norm.bias:
        yield Match("layernorm", feeds | {"bias": Feed(norm.bias)}, (end,), left=_left(end, norm.x))
    elif norm.kind == "rms":
        yield Match("rmsnorm", feeds, (end,), left=_left(end, norm.x))


def _left(end: Node, *operands: Node) -> str:
    """A kernel in the midst of pointwise work would add a pass over memory."""
    before = any(name(origin(node, casts=True)) in _FUSIBLE for node in operands)
    return "Inductor fuses it with its neighbours" if before or _only_fusible_after(end) else ""


def _only_fusible_after(node: Node) -> bool:
    return all(
        _only_fusible_after(user) if name(user) in nodes.MOVES else name(user) in _FUSIBLE
        for user in node.users
    )
