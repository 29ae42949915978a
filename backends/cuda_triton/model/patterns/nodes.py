"""Reading Dynamo's nodes: what each does, its example value, and which only pass values on.

Nothing here compares symbolic sizes as numbers, which would tie the graph to their examples.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch._ops import OperatorBase, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

_SPELLINGS = {
    **dict.fromkeys(("iadd", "add_"), "add"),
    **dict.fromkeys(("imul", "mul_", "multiply"), "mul"),
    **dict.fromkeys(("truediv", "divide", "true_divide"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    "relu_": "relu",
    "mm": "matmul",
}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "narrow"}
_COPIES = {"contiguous", "clone", "detach"}
_TRANSPOSES = {"transpose", "permute", "t", "swapaxes", "movedim"}
PARTS = {"getitem", "chunk", "split", "unbind", "narrow"}
MOVES = _RESHAPES | _COPIES | _TRANSPOSES | PARTS
_LONGEST_STAGE = 32


def name(node: Node) -> str:
    """The same for a function, a method and an operator. Empty for what is not torch's own."""
    if node.op == "call_method":
        spelling = str(node.target)
    elif node.op == "call_function" and not _is_registered(node):
        package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
        known = package in ("torch", "_operator", "builtins")
        spelling = getattr(node.target, "__name__", "") if known else ""
    else:
        return ""
    return _SPELLINGS.get(spelling, spelling)


def arguments(node: Node, *names: str) -> dict[str, Any]:
    """Those that were given, by name."""
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def is_tensor(node: object) -> bool:
    """An ordinary one: not sparse, and not a subclass with arithmetic of its own."""
    value = example(node) if isinstance(node, Node) else None
    return isinstance(value, FakeTensor) and value.layout == torch.strided


def exact(sizes: Iterable[Any]) -> tuple[Any, ...]:
    """Integers, and expressions in place of the sizes that vary."""
    found = (size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes)
    return tuple(size if getattr(size, "free_symbols", None) else int(size) for size in found)


def hint(size: Any) -> Any:
    """A size as it was in the example. None if it depends on a tensor's contents."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def shape(node: Node) -> tuple[Any, ...]:
    return exact(example(node).shape)


def elements(node: Node) -> Any:
    return math.prod(shape(node))


def is_static(sizes: Iterable[Any]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def is_dense(sizes: Iterable[Any], strides: Iterable[Any]) -> bool:
    """Whether these are the strides of a contiguous tensor."""
    step = 1
    for size, stride in reversed(_long_axes(sizes, strides)):
        if stride != step:
            return False
        step *= size
    return True


def pair(node: Node, operation: str) -> list[tuple[Node, Node]]:
    """The two tensors that `node` adds or multiplies, in both orders."""
    match node.args:
        case (Node() as one, Node() as other) if name(node) == operation and not node.kwargs:
            return [(one, other), (other, one)] if is_tensor(one) and is_tensor(other) else []
    return []


def first(node: Node) -> Any:
    return node.args[0] if node.args else None


def is_cast(node: Node) -> bool:
    if name(node) not in _CASTS or not (is_tensor(node) and is_tensor(first(node))):
        return False
    new, old = example(node), example(first(node))
    floats = new.is_floating_point() and old.is_floating_point()
    return bool(new.device == old.device and (floats or new.dtype == old.dtype))


def is_relabelling(node: Node) -> bool:
    """Whether it has its first argument's elements, in their order and dtype."""
    if not (is_tensor(node) and is_tensor(first(node))):
        return False
    new, old, operation = example(node), example(first(node)), name(node)
    if new.dtype != old.dtype or elements(node) != elements(first(node)):
        return False
    if operation in _TRANSPOSES:
        return _long_axes(new.shape, new.stride()) == _long_axes(old.shape, old.stride())
    if operation == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        return all(part in (None, ...) or isinstance(part, int | slice) for part in index)
    if operation == "dropout":
        given = arguments(node, "input", "p", "training")
        return given.get("training") is False or given.get("p") == 0
    return operation in _RESHAPES | _COPIES or is_cast(node)


def origin(node: Node, *, casts: bool = False) -> Node:
    """Where its elements were computed."""
    while is_relabelling(node) or (casts and is_cast(node)):
        node = first(node)
    return node


def inputs(node: Node) -> list[Node]:
    """The nodes whose elements it reads, which leaves out sizes and a cast's model."""
    if is_cast(node):
        return [first(node)]
    return [each for each in node.all_input_nodes if _tensors(each) or example(each) is None]


def between(ends: Iterable[Node], starts: Collection[Node]) -> list[Node]:
    """What computes `ends` from `starts`, in order. It has graph inputs if those do not suffice."""
    found: set[Node] = set()
    waiting = list(ends)
    while waiting:
        if (node := waiting.pop()) not in found and node not in starts:
            found.add(node)
            waiting += inputs(node)
    return sorted(found)


def sources(
    end: Node, operations: Collection[str], aside: Callable[[Node], bool] = lambda _: False
) -> Iterator[Node]:
    """Tensors like `end` from which `operations` alone lead to it, the nearest first.

    Those may also read what is set `aside`.
    """
    frontier = {end}
    for _ in range(_LONGEST_STAGE):
        node = max(frontier)
        if not is_cast(node):
            reads_sizes = len(inputs(node)) != len(node.all_input_nodes)
            if reads_sizes or name(node) not in operations:
                return
        frontier = frontier - {node} | {each for each in inputs(node) if not aside(each)}
        if not frontier:
            return
        if len(frontier) == 1 and is_tensor(only := max(frontier)) and shape(only) == shape(end):
            yield only


def is_size(node: Node) -> bool:
    return isinstance(example(node), torch.Size | torch.SymInt | int)


def is_used(node: Node) -> bool:
    """Dynamo leaves behind sizes that were asked for and never used."""
    return not is_size(node) or any(map(is_used, node.users))


def storages(*nodes: Node) -> set[int]:
    return {value.untyped_storage()._cdata for node in nodes for value in _tensors(node)}


def written(node: Node) -> set[int]:
    """The storages that it may change."""
    if not node.op.startswith("call") or name(node) in MOVES | {"getattr"} or is_relabelling(node):
        return set()
    if name(node) in ("setitem", "index_copy_"):
        return storages(first(node))
    read = storages(*node.all_input_nodes)
    # Torch's own functions return what they change.
    return read & storages(node) if name(node) and example(node) is not None else read


def reshaped(node: Node) -> set[int]:
    """The storages of a tensor whose sizes or strides it changes in place."""
    operator = getattr(torch.ops.aten, name(node), None) if name(node).endswith("_") else None
    if not isinstance(operator, OpOverloadPacket):  # `__eq__` finds the namespace's own method.
        return set()
    forms = [getattr(operator, each) for each in operator.overloads()]
    in_place = any(torch.Tag.inplace_view in form.tags for form in forms)
    return storages(*node.all_input_nodes) if in_place else set()


def _is_registered(node: Node) -> bool:
    return isinstance(node.target, OperatorBase | OpOverloadPacket)


def _tensors(node: Node) -> list[torch.Tensor]:
    values = tree_leaves(example(node))
    found = [each for each in values if torch.is_tensor(each) and each.layout == torch.strided]
    return [torch.func.debug_unwrap(each) for each in found]  # Under `vmap` they have no storage.


def _long_axes(sizes: Iterable[Any], strides: Iterable[Any]) -> list[tuple[Any, Any]]:
    return [axis for axis in zip(exact(sizes), exact(strides), strict=True) if axis[0] != 1]
