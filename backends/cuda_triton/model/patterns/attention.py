"""Scaled dot-product attention: over a whole prompt, or one step with its write to the cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from autoresearch.task import Option

from . import nodes, stages, traffic
from .match import Feed, Match
from .nodes import arguments, example, first, is_tensor, name, origin, shape

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_FLOPS_A_COPIED_BYTE = 4000
"""Past this, copies take under a tenth of attention's time on a card of 200 FLOPs a byte."""


@dataclass(frozen=True)
class _Write:
    node: Node
    cache: Node
    position: Feed
    new: Node


def matches(end: Node) -> Iterator[Match]:
    if name(end) != "scaled_dot_product_attention":
        return
    given = arguments(end, *_ARGUMENTS)
    q, k, v = (given[each] for each in _ARGUMENTS[:3])
    if not all(is_tensor(each) and len(shape(each)) == 4 for each in (q, k, v)):
        return
    if given.get("dropout_p", 0) != 0 or not nodes.is_static([shape(q)[1], shape(q)[3]]):
        return
    usual = shape(q)[3] ** -0.5
    scale = usual if given.get("scale") is None else given["scale"]
    mask, causal = given.get("attn_mask"), given.get("is_causal", False)
    if not isinstance(scale, int | float) or not isinstance(causal, bool):
        return
    k, v = _ungrouped(k), _ungrouped(v)
    if mask is None and math.isclose(scale, usual, rel_tol=1e-6):
        feeds = {"q": Feed(q), "k": Feed(k), "v": Feed(v)}
        feeds = {key: feed.then("contiguous") for key, feed in feeds.items()}
        left = (
            "" if _repays_copies(q, k, v, causal) else "a kernel's layout would cost more in copies"
        )
        yield Match("attention", feeds, (end,), {"causal": causal}, left=left)
    elif is_tensor(mask) and not causal and shape(q)[2] == 1:
        yield from _step(end, q, k, v, mask, float(scale))


def _step(end: Node, q: Node, keys: Node, values: Node, mask: Any, scale: float) -> Iterator[Match]:
    of_k, of_v = _last_write(keys, end), _last_write(values, end)
    if not (of_k and of_v and of_k.position == of_v.position):
        return
    if not nodes.is_static(shape(q) + shape(keys) + shape(mask)):
        return
    batch, kv_heads, seq, width = shape(keys)
    if (1, 1, 1, *shape(mask))[-3:] != (1, 1, seq):
        return
    common: dict[str, Feed | float | None] = {
        "v": Feed.of(of_v.new, batch, kv_heads, 1, width),
        "k_cache": Feed(of_k.cache),
        "v_cache": Feed(of_v.cache),
        "position": of_k.position,
        "mask": _for_each(Feed(origin(mask)).then("reshape", -1, seq), batch),
        "scale": scale,
    }
    for rope, (turned_q, turned_k), angles in _rotations(q, of_k.new, batch, width):
        for norm, (new_q, new_k), weights in _norms(turned_q, turned_k):
            feeds = {
                "q": Feed.of(new_q, batch, -1, 1, width),
                "k": Feed.of(new_k, batch, kv_heads, 1, width),
            }
            options: dict[str, Option] = {"rope": rope, "norm": norm}
            writes = (of_k.node, of_v.node)
            yield Match(
                "attention_step", common | feeds | angles | weights, (end,), options, writes
            )


_Stage = tuple[str, tuple[Node, Node], dict[str, Feed | float | None]]
"""An option's value, q and k before the stage, and its further inputs."""


def _rotations(q: Node, k: Node, batch: int, width: int) -> Iterator[_Stage]:
    if found := stages.rotations(_by_head(q), _by_head(k)):
        of_q, of_k = found

        def angles(node: Node) -> Feed:
            feed = Feed(node).then("reshape", -1, width // 2 if of_q.halved else width)
            if of_q.halved:
                half = of_q.style == "half"
                feed = feed.then("repeat", 1, 2) if half else feed.then("repeat_interleave", 2, 1)
            return _for_each(feed, batch)

        yield of_q.style, (of_q.x, of_k.x), {"cos": angles(of_q.cos), "sin": angles(of_q.sin)}
    yield "none", (q, k), {}


def _by_head(node: Node) -> Node:
    """The earliest form of its elements that has the same first and last axes."""
    found = node
    while nodes.is_relabelling(node):
        node = first(node)
        if (*shape(node)[:1], *shape(node)[1:][-1:]) == (shape(found)[0], shape(found)[-1]):
            found = node
    return found


def _norms(q: Node, k: Node) -> Iterator[_Stage]:
    of_q, of_k = stages.norm(origin(q)), stages.norm(origin(k))
    if of_q and of_k and not of_q.bias and (of_q.kind, of_q.eps) == (of_k.kind, of_k.eps):
        weights = {"q_weight": Feed(of_q.weight), "k_weight": Feed(of_k.weight)}
        yield of_q.kind, (of_q.x, of_k.x), {**weights, "eps": of_q.eps}
    yield "none", (q, k), {}


def _for_each(feed: Feed, batch: int) -> Feed:
    return feed.then("expand", batch, -1).then("contiguous")


def _ungrouped(node: Node) -> Node:
    """Keys or values before each head was repeated for its group of queries."""
    repeat = origin(node)
    if name(repeat) not in ("expand", "repeat_interleave") or not is_tensor(first(repeat)):
        return node
    batch, heads, *rest = shape(node)
    source: Node = first(repeat)
    if name(repeat) == "repeat_interleave":
        given = arguments(repeat, "input", "repeats", "dim")
        evenly = isinstance(given.get("repeats"), int) and given.get("dim") in (1, -3)
        return source if evenly and shape(repeat) == shape(node) else node
    if len(shape(source)) != 5 or not isinstance(own := shape(source)[1], int):
        return node
    if shape(repeat) != (batch, own, heads // own, *rest):
        return node
    while shape(source) != (batch, own, *rest) and nodes.is_relabelling(source):
        source = first(source)
    plain = shape(source) == (batch, own, *rest) and shape(first(repeat))[2] == 1
    return source if plain else node


def _last_write(cache: Node, end: Node) -> _Write | None:
    """Of one token, to every head, before `end`."""
    whole = shape(cache)
    cache = origin(cache)
    if name(cache) == "index_copy_":
        cache = first(cache)
    writes = [user for user in cache.users if user < end and nodes.written(user)]
    if not writes or first(node := max(writes)) is not cache or shape(cache) != whole:
        return None
    every = slice(None)
    match name(node), node.args[1:]:
        case "index_copy_", (2 | -2, Node() as index, Node() as new):
            position = Feed.of(index, -1)
        case "setitem", ((one, two, Node() as index, *rest), Node() as new) if all(
            each == every for each in (one, two, *rest)
        ) and is_tensor(index):
            position = Feed.of(index, -1).then("remainder", whole[2])  # It may count from the end.
        case _:
            return None
    fits = is_tensor(new) and shape(new) == (*whole[:2], 1, whole[3]) and shape(index) == (1,)
    return _Write(node, cache, position, new) if fits else None


def _repays_copies(q: Node, k: Node, v: Node, causal: bool) -> bool:
    """Models keep a token's heads together, which the library can read, and a kernel cannot."""
    if not nodes.is_static(shape(q) + shape(k) + shape(v)):
        return True  # It has a kernel only if it did at the length that was searched.
    strided = [each for each in (q, k, v) if not traffic.is_contiguous(each)]
    # Inductor writes what it computes in any layout. The library lays its result out as `q` is.
    copied = [*filter(traffic.is_stored, strided), *([q] if q in strided else [])]
    size = sum(map(nodes.elements, copied)) * example(q).element_size()
    flops = (2 if causal else 4) * nodes.elements(q) * shape(k)[2]
    return bool(flops >= _FLOPS_A_COPIED_BYTE * size)
