"""The places in one of Dynamo's graphs where a task is computed."""

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node

from .patterns import attention, products, rows
from .patterns.confirmation import Confirmer
from .patterns.nodes import is_relabelling, is_tensor
from .patterns.site import Effects, Site, site_of

__all__ = ["Site", "find_sites"]


def find_sites(module: GraphModule) -> list[Site]:
    """In the graph's order. No two share a node, and the graph is not changed.

    It reads only the nodes' example values, so the model may be on the meta device.
    """
    effects, confirmer = Effects(module.graph), Confirmer()
    sites: list[Site] = []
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

    with unset_fake_temporarily(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        # Backwards, so that a fused site is met before any of its parts.
        for node in reversed(module.graph.nodes):
            if node in taken or not is_tensor(node) or is_relabelling(node):
                continue
            if site := site_ending_at(node):
                sites.append(site)
                taken.update(site.nodes)
    return sorted(sites, key=lambda site: site.place)
