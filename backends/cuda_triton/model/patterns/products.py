"""Products with a weight, and what fuses into them. Patterns give their largest match first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch.fx import Node

from autoresearch.task import Option

from . import nodes, stages, traffic
from .match import FEW_ROWS, Feed, Match
from .nodes import arguments, example, first, is_tensor, name, origin, pair, shape

_Feeds = dict[str, Feed | float | None]


@dataclass(frozen=True)
class _Product:
    x: Node
    w: Feed
    linear: bool
    """Whether `w` is [n,k], and not [k,n]."""
    bias: Feed | None
    n: int
    k: int
    strided: bool
    """Whether `x` is read in a layout that a kernel would need copied."""

    @property
    def has_few_rows(self) -> bool:
        count = nodes.elements(self.x)
        return isinstance(count, int) and count <= FEW_ROWS * self.k

    @property
    def left(self) -> str:
        if self.has_few_rows:  # Such as by widening it from 8 bits, which Inductor need not store.
            return "" if traffic.is_stored(self.w.node) else "its weight is computed at each call"
        return "a kernel would need its input copied" if self.strided else ""


@dataclass(frozen=True)
class _Layer:
    """activation(product) * up"""

    product: _Product
    activation: str = "none"
    up: _Product | None = None


def matches(end: Node) -> Iterator[Match]:
    product = _product(end)
    if product and not product.has_few_rows:
        yield from _mlp(end, product)
        layout = "linear" if product.linear else "standard"
        feeds = {"a": Feed.of(product.x, -1, product.k), "b": product.w, "bias": product.bias}
        options: dict[str, Option] = {"layout": layout, "bias": bool(product.bias)}
        yield Match("gemm", feeds, (end,), options, left=product.left)
        return
    if product:
        yield from _qkv(product)
    total = origin(end, casts=True)
    for term, residual in pair(total, "add"):
        if shape(term) == shape(residual):
            for layer in _layers(term):
                yield from _fused(end, layer, residual)
    for layer in _layers(end):
        yield from _fused(end, layer, None)


def _fused(end: Node, layer: _Layer, residual: Node | None) -> Iterator[Match]:
    product, up = layer.product, layer.up
    if not product.has_few_rows:
        return
    feeds: _Feeds = {
        "w": product.w,
        "bias": product.bias,
        "w_up": up.w if up else None,
        "bias_up": up.bias if up else None,
        "residual": Feed.of(residual, -1, product.n) if residual else None,
    }
    options: dict[str, Option] = {
        "activation": layer.activation,
        "gate": bool(up),
        "bias": bool(product.bias),
        "residual": bool(residual),
        "layout": "linear" if product.linear else "plain",
    }
    left = product.left or (up.left if up else "")
    for norm, rows in _prologues(product):
        yield Match("fused_linear", feeds | rows, (end,), options | {"norm": norm}, left=left)


def _qkv(product: _Product) -> Iterator[Match]:
    siblings = {node: found for node in _readers(product.x) if (found := _multiplication(node))}
    ends = sorted(node for node, each in siblings.items() if each.x is product.x and each.linear)
    del ends[3:]  # A parallel block's MLP reads it too.
    if len(ends) < 3 or any(siblings[node].left for node in ends):
        return
    widths = [siblings[node].n for node in ends]
    ends.sort(key=lambda node: widths.count(siblings[node].n))
    feeds: _Feeds = {}
    for letter, node in zip("qkv", ends, strict=True):
        feeds |= {f"w_{letter}": siblings[node].w, f"bias_{letter}": siblings[node].bias}
    for norm, rows in _prologues(product):
        options: dict[str, Option] = {"norm": norm, "bias": bool(product.bias)}
        yield Match("fused_qkv", feeds | rows, tuple(ends), options)


def _mlp(end: Node, down: _Product) -> Iterator[Match]:
    for layer in _layers(down.x):
        gate, up = layer.product, layer.up
        plain = up and all(each.linear and not each.bias for each in (gate, up, down))
        if up and plain and layer.activation == "silu":
            x = Feed.of(gate.x, -1, gate.k)
            feeds = {"x": x, "w_gate": gate.w, "w_up": up.w, "w_down": down.w}
            yield Match("swiglu_mlp", feeds, (end,), left=gate.left)


def _prologues(product: _Product) -> Iterator[tuple[str, _Feeds]]:
    if norm := stages.norm(product.x):
        feeds: _Feeds = {
            "x": Feed.of(norm.x, -1, product.k),
            "norm_weight": Feed(norm.weight),
            "norm_bias": Feed(norm.bias) if norm.bias else None,
            "eps": norm.eps,
        }
        yield norm.kind, feeds
    yield "none", {"x": Feed.of(product.x, -1, product.k)}


def _layers(end: Node) -> Iterator[_Layer]:
    end = origin(end, casts=True)
    for gate, other in pair(end, "mul"):
        if shape(gate) == shape(other) and (up := _product(other)):
            for layer in _activated(gate):
                if (layer.product.x, layer.product.linear) == (up.x, up.linear):
                    yield replace(layer, up=up)
    yield from _activated(end)


def _activated(end: Node) -> Iterator[_Layer]:
    end = origin(end, casts=True)
    if product := _product(end):
        yield _Layer(product)
        return
    for x in nodes.sources(end, stages.POINTWISE):
        if (product := _product(x)) and (kind := stages.activation(end, x)):
            yield _Layer(product, kind)
            return


def _product(end: Node) -> _Product | None:
    """A product with its bias, or half of the columns of one."""
    end = origin(end, casts=True)
    for term, bias in pair(end, "add"):
        found = _multiplication(origin(term))
        if found and not found.bias and shape(bias) == shape(term)[-1:] == (found.n,):
            return replace(found, bias=Feed(bias))
    return _multiplication(end) or _half(end)


def _multiplication(node: Node) -> _Product | None:
    match name(node):
        case "linear":
            given = arguments(node, "input", "weight", "bias")
            x, w, bias = given.get("input"), given.get("weight"), given.get("bias")
        case "addmm" if len(node.args) == 3 and not node.kwargs:
            bias, x, w = node.args
        case "matmul" if len(node.args) == 2 and not node.kwargs:
            bias, (x, w) = None, node.args
        case _:
            return None
    if not (isinstance(x, Node) and isinstance(w, Node) and is_tensor(x) and is_tensor(w)):
        return None
    sizes, strides = shape(w), example(w).stride()
    if len(sizes) != 2 or not nodes.is_static(sizes):
        return None
    linear = name(node) == "linear"
    n, k = sizes if linear else sizes[::-1]
    if bias is not None and not (isinstance(bias, Node) and is_tensor(bias)):
        return None
    # A weight is used where it lies: any other layout would be copied at every call.
    if nodes.is_dense(sizes, strides):
        weight = Feed(w)
    elif nodes.is_dense(sizes[::-1], strides[::-1]):
        weight, linear = Feed(w).then("t"), not linear
    else:
        return None
    strided = traffic.is_stored(x) and not traffic.is_contiguous(x)
    return _Product(origin(x), weight, linear, Feed(bias) if bias else None, n, k, strided)


def _half(node: Node) -> _Product | None:
    """The gate or the up projection, where one weight holds both."""
    if name(node) not in nodes.PARTS or not is_tensor(node):
        return None
    whole = first(node)
    if not is_tensor(whole) and name(whole) in nodes.PARTS:
        whole = first(whole)
    if not is_tensor(whole) or not (found := _multiplication(origin(whole))) or not found.linear:
        return None
    part, all_, n = example(node), example(whole), found.n // 2
    offset, own_offset = nodes.exact([all_.storage_offset(), part.storage_offset()])
    start = own_offset - offset
    if (
        nodes.storages(node) != nodes.storages(whole)
        or (*shape(node)[:-1], 2 * n) != shape(whole)
        or shape(node)[-1:] != (n,)
        or nodes.exact(part.stride()) != nodes.exact(all_.stride())
        or not nodes.is_dense(all_.shape, all_.stride())
        or start not in (0, n)
    ):
        return None
    bias = found.bias.then("narrow", 0, start, n) if found.bias else None
    return replace(found, w=found.w.then("narrow", 0, start, n), bias=bias, n=n)


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if nodes.is_relabelling(user) else [user]
