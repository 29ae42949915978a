"""The last word on a match: its nodes and its task must agree on random inputs."""

import math
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from ..operations import framework
from .match import Feed
from .nodes import example, hint, is_tensor
from .probing import MISFITS, agree, evaluate, noise
from .site import Site

_LARGEST_OUTPUT = 2**21
_LARGEST_VALUE = 2**25
_TERMS = 64
_ERROR = 2e-4
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class Confirmer:
    """Remembers its verdicts, as a model's layers repeat."""

    def __init__(self) -> None:
        self._verdicts: dict[str, bool] = {}

    def refutes(self, site: Site) -> bool:
        """One too large to run in a moment rests on its structure and its stages' probes."""
        workload = site.workload
        largest = max(math.prod(_shape(node)) for node in site.steps if is_tensor(node))
        if workload.elements(workload.outputs[0]) > _LARGEST_OUTPUT or largest > _LARGEST_VALUE:
            return False
        if (key := _signature(site)) not in self._verdicts:
            try:
                with _FewTerms():
                    self._verdicts[key] = _agrees(site)
            except MISFITS:
                self._verdicts[key] = False
        return not self._verdicts[key]


class _FewTerms(TorchDispatchMode):
    """Sums only some of a product's terms, so that a weight of any size costs little."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS:
            *bias, a, b = args
            step = max(1, a.shape[-1] // _TERMS)
            args = (*bias, a[..., ::step], b[..., ::step, :])
        return func(*args, **kwargs or {})


def _agrees(site: Site) -> bool:
    def draw() -> dict[Node, torch.Tensor]:
        return {node: _random(node, site, seed) for seed, node in enumerate(site.operands)}

    theirs, ours = evaluate(site.steps, draw()), draw()
    inputs = [each.resolve(ours.get) if isinstance(each, Feed) else each for each in site.inputs]
    results = framework(site.workload)(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    ours |= {feed.node: result for feed, result in zip(site.outputs, results, strict=True)}
    pairs = [(feed.resolve(ours.get), theirs[feed.node]) for feed in site.outputs]
    pairs += [(ours[node], theirs[node]) for node in site.changed]
    return all(agree(found, wanted, _ERROR * wanted.abs().max()) for found, wanted in pairs)


def _random(node: Node, site: Site, seed: int) -> torch.Tensor:
    shape, dtype = _shape(node), example(node).dtype
    if not dtype.is_floating_point:
        seq = site.workload.sizes["seq"]
        if dtype != torch.bool:
            return torch.full(shape, seq // 2, dtype=dtype, device="cpu")
        mask = noise(*shape, seed=seed) > 0
        mask.view(-1, seq)[:, seq // 2] = True
        return mask
    if len(shape) == 2:
        # Rows that overlap, for a weight may be larger than the memory that is free.
        return noise(3 * shape[0] + shape[1], seed=seed).as_strided(shape, (3, 1))
    return noise(*shape, seed=seed)


def _shape(node: Node) -> list[int]:
    return [hint(size) for size in example(node).shape]


def _signature(site: Site) -> str:
    places = {node: f"%{place}" for place, node in enumerate([*site.operands, *site.steps])}

    def named(node: Node) -> str:
        return places.get(node) or str(example(node))

    def spelt(feed: Feed | float) -> object:
        if not isinstance(feed, Feed):
            return feed
        return feed.resolve(named, lambda *call: call)

    code = [(node.target, map_arg((node.args, node.kwargs), named)) for node in site.steps]
    feeds = [spelt(feed) for feed in (*site.inputs, *site.outputs)]
    return repr((site.workload, [_shape(node) for node in site.operands], code, feeds))
