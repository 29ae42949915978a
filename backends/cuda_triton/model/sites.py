"""The places in one of Dynamo's graphs where a task is computed."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node

from .patterns import attention, products, rows
from .patterns.confirmation import Confirmer
from .patterns.nodes import is_relabelling, is_tensor, name
from .patterns.site import Effects, Site, site_of

__all__ = ["NotUnderstood", "Site", "find_sites"]


class NotUnderstood(UserWarning):
    """Reading a graph failed, so that part of it keeps its nodes."""


def find_sites(module: GraphModule) -> list[Site]:
    """In the graph's order. No two share a node, and the graph is not changed.

    It reads only the nodes' example values, so the model may be on the meta device.
    """
    with (
        unset_fake_temporarily(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        _or_left_alone("a graph"),
    ):
        return sorted(_sites(module.graph), key=lambda site: site.place)
    return []


def _sites(graph: Graph) -> Iterator[Site]:
    effects, confirmer = Effects(graph), Confirmer()
    taken: set[Node] = set()

    def site_ending_at(end: Node) -> Site | None:
        for pattern in (attention, products, rows):
            for match in pattern.matches(end):
                site = site_of(match)
                if not site or end not in site.nodes or not taken.isdisjoint(site.nodes):
                    continue
                if effects.allow(site, match.writes) and not confirmer.refutes(site):
                    return site
        return None

    # Backwards, so that a fused site is met before any of its parts.
    for node in reversed(graph.nodes):
        site = None
        with _or_left_alone(f"a call of {name(node) or node.target}"):
            if node not in taken and is_tensor(node) and not is_relabelling(node):
                site = site_ending_at(node)
        if site:
            taken.update(site.nodes)
            yield site


@contextlib.contextmanager
def _or_left_alone(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A graph may hold anything, and is right as it is.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        warnings.warn(f"{what} is left as it is ({cause})", NotUnderstood, stacklevel=1)
