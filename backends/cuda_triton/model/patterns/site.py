"""A match made into a site, if one call can stand for its nodes and nothing else can tell."""

import functools
import importlib
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from autoresearch.dtypes import DTYPES
from autoresearch.errors import UsageError
from autoresearch.task import Operand, Task

from ..operations import axes, sizes_of
from . import nodes
from .match import Feed, Match
from .nodes import exact, example, hint, is_tensor, shape, storages
from .probing import MISFITS


@functools.cache
def _task_class(name: str) -> type[Task]:
    defined = vars(importlib.import_module(f"autoresearch.tasks.{name}")).values()
    found: type[Task] = next(each for each in defined if getattr(each, "name", None) == name)
    return found


@dataclass(frozen=True, eq=False)
class Site:
    workload: Task
    """With sizes that vary as they were in the example."""
    varying: frozenset[str]
    nodes: tuple[Node, ...]
    """Those that the call stands for, which no other site has."""
    steps: tuple[Node, ...]
    """`nodes` with the views and casts of operands that others read too."""
    inputs: tuple[Feed | float, ...]
    outputs: tuple[Feed, ...]
    """For each of the task's, the node that it replaces and the way to that node's layout."""
    left: str
    """Why a kernel would not pay here, if it would not."""

    @property
    def operands(self) -> list[Node]:
        return list(dict.fromkeys(each.node for each in self.inputs if isinstance(each, Feed)))

    @property
    def changed(self) -> list[Node]:
        return [
            feed.node
            for operand, feed in zip(self.workload.inputs, self.inputs, strict=True)
            if isinstance(operand, Operand) and operand.mutable and isinstance(feed, Feed)
        ]

    @property
    def place(self) -> Node:
        """Where the call goes."""
        return min(feed.node for feed in self.outputs)


def site_of(match: Match) -> Site | None:
    """None unless the match's tensors are just what its task takes and gives."""
    feeds = {key: feed for key, feed in match.feeds.items() if feed is not None}
    operands = [feed.node for feed in feeds.values() if isinstance(feed, Feed)]
    if not all(map(is_tensor, operands)) or not (found := _workload(match, feeds)):
        return None
    workload, sizes = found
    steps = nodes.between([*match.outputs, *match.writes], operands)
    read = {each for node in steps for each in nodes.inputs(node)}
    if not read >= set(operands) or not all(node.op.startswith("call") for node in steps):
        return None
    result = example(match.outputs[0])
    for value in (example(node) for node in steps if is_tensor(node)):
        coarser = value.dtype not in (result.dtype, torch.float32, torch.float64)
        if value.is_floating_point() and coarser:
            return None
    outputs = []
    for node, operand in zip(match.outputs, workload.outputs, strict=True):
        value, count = example(node), math.prod(axes(operand, sizes))
        if value.requires_grad or value.dtype != result.dtype or nodes.elements(node) != count:
            return None
        if not (feed := _laid_out_as(node, operands)):
            return None
        outputs.append(feed)
    return Site(
        workload,
        frozenset(name for name, size in sizes.items() if not isinstance(size, int)),
        _own(steps, operands),
        tuple(steps),
        tuple(feeds[each.name] for each in workload.inputs),
        tuple(outputs),
        match.left,
    )


class Effects:
    """Who may change which memory in a graph."""

    def __init__(self, graph: Graph) -> None:
        self._writers: defaultdict[int, set[Node]] = defaultdict(set)
        self._reshaped: set[int] = set()
        """Their example values show only the last of their shapes."""
        for node in graph.nodes:
            self._reshaped |= nodes.reshaped(node)
            for storage in nodes.written(node):
                self._writers[storage].add(node)

    def writers(self, *tensors: Node) -> set[Node]:
        return {node for storage in storages(*tensors) for node in self._writers[storage]}

    def allow(self, site: Site, writes: Sequence[Node]) -> bool:
        """Whether the site's nodes can all happen at once, at its place."""
        own, outputs = set(site.nodes), {feed.node for feed in site.outputs}
        if any(nodes.is_used(user) for node in own - outputs for user in node.users.keys() - own):
            return False
        if max(site.operands) > site.place or self._reshaped & storages(
            *site.operands, *site.steps
        ):
            return False
        start, end = site.steps[0], site.steps[-1]
        others = self.writers(*site.operands, *site.steps) - own
        if any(start < node < end for node in others):
            return False
        # Its own nodes may work in place, but only on values that nothing else sees.
        seen = [*site.operands, *(set(site.steps) - own), *(outputs if len(outputs) > 1 else ())]
        if self.writers(*seen) & own != set(writes):
            return False
        if not writes:
            return True
        caches, node = storages(*site.changed), min(writes)
        rest = [each for each in site.operands if each not in site.changed]
        while (node := node.next) < end:
            if node not in site.steps and caches & storages(*node.all_input_nodes):
                return False
        apart = not any(itertools.starmap(_overlap, itertools.combinations(site.changed, 2)))
        return apart and not caches & storages(*rest)


def _overlap(one: Node, other: Node) -> bool:
    """Of two contiguous tensors of one size."""
    starts = exact(example(node).storage_offset() for node in (one, other))
    near = not nodes.is_static(starts) or abs(starts[0] - starts[1]) < nodes.elements(one)
    return near and storages(one) == storages(other)


def _own(steps: Sequence[Node], operands: Sequence[Node]) -> tuple[Node, ...]:
    views = set(operands)
    for node in steps:
        if (nodes.is_relabelling(node) or nodes.is_cast(node)) and nodes.first(node) in views:
            views.add(node)
    own: set[Node] = set()
    for node in reversed(steps):
        if node not in views or not any(map(nodes.is_used, node.users.keys() - own)):
            own.add(node)
    return tuple(sorted(own))


def _workload(match: Match, feeds: dict[str, Feed | float]) -> tuple[Task, dict[str, Any]] | None:
    """With its exact sizes."""
    result = example(match.outputs[0])
    if (dtype := str(result.dtype).removeprefix("torch.")) not in DTYPES:
        return None
    kind = _task_class(match.task)
    fields: dict[str, Any] = {**dict.fromkeys(kind.size_names, 2), **match.options}
    task = kind(dtype=dtype, **fields)
    if feeds.keys() != {each.name for each in task.inputs}:
        return None
    try:
        with result.fake_mode:
            arrays = [
                feed.resolve(example)
                for operand in task.array_inputs
                if isinstance(feed := feeds[operand.name], Feed)
            ]
        symbolic = sizes_of(task, [array.shape for array in arrays])
        workload = task.resized({name: hint(size) for name, size in symbolic.items()})
    except (*MISFITS, UsageError):
        return None
    sizes = dict(zip(symbolic, exact(symbolic.values()), strict=True))
    for operand, array in zip(task.array_inputs, arrays, strict=True):
        if (
            exact(array.shape) != axes(operand, sizes)
            or array.dtype != getattr(torch, task.dtype_of(operand))
            or array.device != result.device
            or not nodes.is_dense(array.shape, array.stride())
        ):
            return None
    return workload, sizes


def _laid_out_as(node: Node, operands: Sequence[Node]) -> Feed | None:
    """From a contiguous result to the shape and strides of `node`, which a later view may need."""
    known = {
        size: Feed(operand).then("size", axis)
        for operand in operands
        for axis, size in enumerate(shape(operand))
    }
    sizes = [size if isinstance(size, int) else known.get(size, -1) for size in shape(node)]
    if sizes.count(-1) > 1:
        return None
    feed, strides = Feed(node).then("reshape", *sizes), example(node).stride()
    if nodes.is_dense(example(node).shape, strides):
        return feed
    order = sorted(range(len(sizes)), key=lambda axis: -hint(strides[axis]))
    back = [order.index(axis) for axis in range(len(order))]
    return feed.then("permute", *order).then("contiguous").then("permute", *back)
