"""Operations on rows that are part of no product: norms, softmax and SwiGLU."""

from collections.abc import Iterator

from torch.fx import Node

from . import nodes, stages, traffic
from .match import FEW_ROWS, Feed, Match
from .nodes import arguments, is_tensor, name, origin, pair, shape

_FUSED = "Inductor fuses it with its neighbours"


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
            # Inductor makes attention that is written out into one call of the library's.
            scores = name(traffic.producer(x)) in traffic.BATCHED and len(shape(x)) > 2
            left = _FUSED if scores else _left(end, x)
            yield Match("softmax", {"x": Feed.of(x, -1, cols)}, (end,), left=left)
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
                # A term that others read too, as they do the residual stream, is stored for them.
                own = [each for each in (x, residual) if len(traffic.readers(origin(each))) == 1]
                yield Match("add_rmsnorm", feeds | terms, (end, total), left=_left(end, *own))
    feeds["x"] = Feed.of(norm.x, -1, cols)
    if norm.bias:
        yield Match("layernorm", feeds | {"bias": Feed(norm.bias)}, (end,), left=_left(end, norm.x))
    elif norm.kind == "rms":
        yield Match("rmsnorm", feeds, (end,), left=_left(end, norm.x))


def _left(end: Node, *operands: Node) -> str:
    """A kernel in the midst of pointwise work would add a pass over memory."""
    return "" if all(map(traffic.is_ready, operands)) and traffic.must_be_stored(end) else _FUSED
