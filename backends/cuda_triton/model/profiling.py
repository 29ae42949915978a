"""Where a step's time goes: each node of Dynamo's graphs is put down to a site, or to the rest."""

import collections
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.profiler import ProfilerActivity, record_function
from torch.utils.flop_counter import FlopCounterMode

from autoresearch.backend import Ceilings
from autoresearch.model.inventory import Phase, Rest, Site
from autoresearch.task import Task

from .forward import tensors
from .launches import device_times
from .patterns.nodes import is_relabelling
from .sites import find_sites

_NOMINAL = Ceilings(bytes_per_s=3e12, flops_per_s=6e14)
"""With `_LAUNCH_US`, a large card in round numbers. An estimate only ranks."""
_LAUNCH_US = 1.5
_STEPS = 3
_GATHERS = ("embedding", "getitem", "gather", "index_select")
_OUTSIDE = "outside torch.compile's graphs"


def _attention_flops(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    """torch 2.11's own count refuses heads that share keys."""
    return 2 * q[:-1].numel() * k[-2] * (q[-1] + v[-1])


_ATTENTION_FLOPS = {
    getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention"): _attention_flops
    for kind in ("cudnn", "efficient", "flash")
}

Account = Task | str
"""A site's workload, or the name of an operation that no site covers."""


@dataclass
class _Entry:
    calls: int = 0
    time_us: float = 0.0
    names: list[str] = field(default_factory=list)


class Tally:
    """A backend for `torch.compile` that runs graphs as they are, and keeps one phase's books."""

    def __init__(self, phase: str) -> None:
        self.phase = phase
        self.graphs = 0
        self.peak_bytes: int | None = None
        self.entries: dict[Account, _Entry] = collections.defaultdict(_Entry)
        self.flops: FlopCounterMode | None = None
        """Set while times are estimated."""

    def __call__(self, module: fx.GraphModule, _: Sequence[object]) -> Callable[..., Any]:
        self.graphs += 1
        return _Accountant(module, self).run

    def label(self, account: Account) -> str:
        return f"{self.phase}: {account if isinstance(account, str) else account.label}"

    def estimate(self, step: Callable[[], object]) -> None:
        self.entries.clear()
        self.flops = FlopCounterMode(display=False, custom_mapping=_ATTENTION_FLOPS)
        step()
        self.flops = None

    def result(self, tokens: int) -> Phase:
        ranked = sorted(self.entries.items(), key=lambda pair: -pair[1].time_us)
        sites = [Site.of(k, e.calls, e.time_us, e.names) for k, e in ranked if isinstance(k, Task)]
        rest = [Rest(k, e.calls, e.time_us) for k, e in ranked if isinstance(k, str) and e.time_us]
        return Phase(self.phase, tokens, sites, rest, self.peak_bytes)


def measure(steps: Mapping[Tally, Callable[[], object]], trace: Path) -> bool:
    """False if the profiler saw nothing of the card, as where CUPTI is not allowed."""
    for tally, step in steps.items():
        step()
        tally.entries.clear()
        torch.cuda.reset_peak_memory_stats()
        step()
        tally.peak_bytes = torch.cuda.max_memory_allocated()
    counted = {tally: tally.entries for tally in steps}
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as heard:
        for tally, step in steps.items():
            tally.entries = collections.defaultdict(_Entry)
            for _ in range(_STEPS):
                with record_function(tally.phase):
                    step()
            torch.cuda.synchronize()
    heard.export_chrome_trace(str(trace))
    times = device_times(trace)
    for tally, entries in counted.items():
        tally.entries = entries
        for account, entry in entries.items():
            entry.time_us = times[tally.label(account)] / _STEPS
        outside = times[tally.phase] / _STEPS - sum(entry.time_us for entry in entries.values())
        if outside > _LAUNCH_US / 2:
            entries[_OUTSIDE] = _Entry(1, outside)
    return all(times[tally.phase] for tally in steps)


class _Accountant(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, tally: Tally) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._tally = tally
        found = find_sites(module)
        self._sites: list[tuple[Account, Task, str]] = []
        self._owners: dict[fx.Node, Account] = {}
        for site in found:
            account = f"{site.workload.name} ({site.left})" if site.left else site.workload
            self._sites.append((account, site.workload, _place(site.nodes)))
            self._owners |= dict.fromkeys(site.nodes, account)
            for node in sorted(set(site.steps) - set(site.nodes), reverse=True):
                if node.users.keys() <= self._owners.keys():  # Such as a cast that goes with it.
                    self._owners[node] = account

    def run(self, *args: Any, **keywords: Any) -> Any:
        for account, workload, place in self._sites:
            entry = self._tally.entries[account]
            entry.calls += 1
            entry.names.append(place)
            entry.time_us += _LAUNCH_US + 1e6 * _NOMINAL.floor_seconds(workload)
        with self._tally.flops or contextlib.nullcontext():
            return super().run(*args, **keywords)

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call"):
            return super().run_node(node)
        account = self._owners.get(node) or _operation(node)
        with record_function(self._tally.label(account)), self._entered(node, account):
            return super().run_node(node)

    @contextlib.contextmanager
    def _entered(self, node: fx.Node, account: Account) -> Iterator[None]:
        if node in self._owners:
            yield
            return
        counter = self._tally.flops
        before = counter.get_total_flops() if counter else 0
        yield
        flops = counter.get_total_flops() - before if counter else 0
        entry = self._tally.entries[account]
        entry.calls += 1
        if moved := _bytes_moved(node):
            seconds = max(moved / _NOMINAL.bytes_per_s, flops / _NOMINAL.flops_per_s)
            entry.time_us += _LAUNCH_US + 1e6 * seconds


def _operation(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _values(nodes: Sequence[fx.Node]) -> list[torch.Tensor]:
    return tensors([node.meta.get("example_value") for node in nodes])


def _size(tensor: torch.Tensor) -> int:
    """In bytes. Sizes that depend on the data count as nothing."""
    count = tensor.numel()
    return count * tensor.element_size() if isinstance(count, int) else 0


def _bytes_moved(node: fx.Node) -> int:
    operation, inputs, outputs = _operation(node), _values(node.all_input_nodes), _values([node])
    if operation == "dropout":
        return 0
    if re.fullmatch(r"[a-z]\w*_|setitem", operation):
        return 2 * sum(map(_size, inputs[1:] or inputs))
    same: Callable[..., bool] = vars(torch._C)["_is_alias_of"]
    made = sum(_size(y) for y in outputs if not any(same(x, y) for x in inputs))
    return 2 * made if operation in _GATHERS or not made else made + sum(map(_size, inputs))


def _place(nodes: Sequence[fx.Node]) -> str:
    """The module in which a site reads its largest operand, as `named_modules` spells it."""
    within = [node for node in nodes if node.meta.get("nn_module_stack")]
    if not within:
        return "forward"
    # A view or a dropout before a product reads as much, but may be another module's.
    within = [node for node in within if not is_relabelling(node)] or within
    node = max(within, key=lambda each: max(map(_size, _values(each.all_input_nodes)), default=0))
    path = list(node.meta["nn_module_stack"].values())[-1][0]
    words = re.findall(r"\w+", re.sub(r"slice\(.*?\)", "", path))
    own = [word for word in words if word not in ("L", "getattr", "_modules")][1:]
    return ".".join(own) or "forward"
