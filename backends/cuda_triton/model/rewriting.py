"""A backend for `torch.compile` that puts kernels into a graph, and hands it on to Inductor."""

import functools
import operator
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch._inductor.exc import OperatorIssue
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from autoresearch.backend import Run
from autoresearch.model.kit import Kit
from autoresearch.task import Task

from .operations import CHOOSER, framework, operation
from .patterns.match import Feed
from .patterns.nodes import example, is_used
from .patterns.site import Effects, Site
from .sites import find_sites
from .storing import StoreInputs


class Rewriter:
    """A site for which `kit` has no kernel keeps its nodes."""

    def __init__(
        self,
        kit: Kit,
        phase: str,
        *,
        inductor: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._kit, self._phase = kit, phase
        self._inductor, self._options = inductor, dict(options or {})
        self._choose = functools.lru_cache(4096)(self._run_for)

    def __call__(self, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        options = dict(self._options)
        if self._kit.key(self._phase):
            self._rewrite(module)
            options["post_grad_custom_post_pass"] = StoreInputs()
        compiled: Any = module.forward
        if self._inductor:
            with _terse():
                compiled = torch._inductor.compile(module, inputs, options)

        def run(*args: Any) -> Any:
            token = CHOOSER.set(self._choose)
            try:
                return compiled(*args)
            finally:
                CHOOSER.reset(token)

        return run

    def _rewrite(self, module: GraphModule) -> None:
        served = list(filter(self._has_kernel, find_sites(module)))
        editor = _Editor(module.graph)
        for site in served:
            editor.call(site)
        for node in sorted({node for site in served for node in site.steps}, reverse=True):
            editor.discard(node)
        module.graph.lint()
        module.recompile()

    def _has_kernel(self, site: Site) -> bool:
        """For sizes that vary, the first call's are no guide to those of later ones."""
        if site.left:
            return False
        workloads = [site.workload]
        for searched in self._kit.sites[self._phase]:
            if site.varying and searched.name == site.workload.name:
                sizes = {name: searched.sizes[name] for name in site.varying}
                workloads.append(site.workload.resized(sizes))
        return any(self._kit.find(workload, self._phase) for workload in workloads)

    def _run_for(self, workload: Task) -> Run:
        piece = self._kit.find(workload, self._phase)
        return piece.run if piece else framework(workload)


def _terse() -> AbstractContextManager[object]:
    """Keeps Inductor from printing an operation's inputs, for an error or a log that is off.

    It prints a call with all the calls before it, along every path. torch 2.11 does so whenever
    it first meets an operation, and after 16 layers of ours that never ends.
    """
    return mock.patch.object(OperatorIssue, "operator_str", staticmethod(lambda op, *_: str(op)))


class _Editor:
    """Takes sites in the graph's order."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._effects = graph, Effects(graph)
        self._replaced: dict[Node, Node] = {}
        self._made: dict[Feed, Node] = {}
        """So that a mask or an angle is prepared once a step, and not once a layer."""

    def call(self, site: Site) -> None:
        with self._graph.inserting_before(site.place), example(site.place).fake_mode:
            inputs = [self._input(each) if isinstance(each, Feed) else each for each in site.inputs]
            call = self._function(operation(site.workload), *inputs)
            for number, feed in enumerate(site.outputs):
                several = len(site.outputs) > 1
                result = self._function(operator.getitem, call, number) if several else call
                self._replaced[feed.node] = result
                self._replaced[feed.node] = feed.resolve(self._current, self._method)
                feed.node.replace_all_uses_with(self._replaced[feed.node])

    def discard(self, node: Node) -> None:
        """Unless something that stays still reads it."""
        if not any(map(is_used, node.users)):
            for size in list(node.users):
                self.discard(size)
            self._graph.erase_node(node)

    def _input(self, feed: Feed) -> Node:
        if feed not in self._made or self._effects.writers(feed.node):
            self._made[feed] = feed.resolve(self._current, self._method)
        return self._made[feed]

    def _current(self, node: Node) -> Node:
        return self._replaced.get(node, node)

    def _function(self, function: Callable[..., Any], *args: Any) -> Node:
        node = self._graph.call_function(function, args)
        with torch.no_grad():
            node.meta["example_value"] = function(*map_arg(args, example))
        return node

    def _method(self, tensor: Node, method: str, *args: Any) -> Node:
        node = self._graph.call_method(method, (tensor, *args))
        node.meta["example_value"] = getattr(example(tensor), method)(*map_arg(args, example))
        return node
