"""What a step computes, and what that costs.

A twin takes the step with every kernel on offer, each played by its task's baseline. So the
workloads are just those that a twin with real kernels will ask for.
"""

import collections
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from autoresearch.backend import Ceilings
from autoresearch.model.inventory import Phase, Rest, Site
from autoresearch.task import Task

from ..gpu import Gpu
from ..timing import Timer
from .choice import Run
from .compiling import uncompiled
from .modules import Module, arrays_in
from .patch import twin_of
from .recognition import Found
from .steps import Steps
from .tally import Tally
from .witness import Witness, operations_behind

# Estimates are only to rank by. These are about an M1's.
_NOMINAL, _LAUNCH_S = Ceilings(bytes_per_s=68e9, flops_per_s=2.6e12), 5e-6
_TIMED_CALLS, _ATTEMPTS = 16, 5
_TIMED_BYTES = 1 << 28
"""Of one workload's operands: more than any cache holds. The rest are not kept."""


@dataclass(frozen=True)
class _Call:
    workload: Task
    name: str
    witness: Witness


class Surveyor:
    def __init__(
        self, baseline: Callable[[Task], Run], gpu: Gpu, model: Module, found: Sequence[Found]
    ) -> None:
        self._baseline, self._gpu, self._model, self._found = baseline, gpu, model, found
        self._inputs: dict[Task, list[Sequence[Any]]] = {}
        self._events: list[dict[str, object]] = []

    def phase(self, name: str, steps: Steps) -> Phase:
        if self._gpu.clock is None:
            calls, rest = self._record(name, steps)
            each = {c.workload: _NOMINAL.floor_seconds(c.workload) + _LAUNCH_S for c in calls}
            return Phase(name, steps.tokens, _sites(calls, each), rest)
        mx.reset_peak_memory()
        whole = min(steps.seconds(self._model, self._gpu.clock) for _ in range(_ATTEMPTS))
        peak = mx.get_peak_memory()
        calls, rest = self._record(name, steps)
        timer = Timer(self._gpu.clock, self._gpu.memory_bytes)
        alone = {each: self._seconds(timer, each) for each in _grouped(calls)}
        # In the model some calls overlap, so their own times may add up to more than the step's.
        total = sum(alone[call.workload] for call in calls)
        each = {workload: seconds * min(1, whole / total) for workload, seconds in alone.items()}
        left = max(0.0, whole - total)
        others = ", ".join(other.what for other in rest[:3])
        what = f"the rest of the step, such as {others}" if rest else "the rest of the step"
        self._trace(
            name, [*((c.name, c.workload.label, each[c.workload]) for c in calls), (what, "", left)]
        )
        rest = [Rest(what, sum(other.calls for other in rest), left * 1e6)]
        return Phase(name, steps.tokens, _sites(calls, each), rest, peak)

    def write_trace(self, path: Path) -> None:
        note = "Each call has its workload's mean time, and they are laid end to end."
        path.write_text(json.dumps({"traceEvents": self._events, "otherData": {"note": note}}))

    def _record(self, phase: str, steps: Steps) -> tuple[list[_Call], list[Rest]]:
        calls: list[_Call] = []
        tally = Tally()

        def play(workload: Task, name: str, *inputs: Any) -> Any:
            calls.append(_Call(workload, name, Witness()))
            kept = self._inputs.setdefault(workload, [])
            if len(kept) < min(_TIMED_CALLS, _TIMED_BYTES / workload.bytes):
                kept.append(inputs)
            with tally.paused():
                return calls[-1].witness.on(self._baseline(workload)(*inputs))

        def find(workload: Task, _: str, name: str) -> Run:
            return functools.partial(play, workload, name)

        twin = twin_of(self._model, self._found, find, [phase])
        with uncompiled(self._gpu):  # Or a compiled function would hide its operations.
            steps.rehearse(twin)
            step = steps.step(twin, lazy=self._gpu.clock is None)
            calls.clear()
            self._inputs.clear()
            with tally.watching():
                results = step()
        pending = operations_behind(results)
        costs = collections.defaultdict(list)
        for each in tally.noted:
            if each.witness is None or each.witness.is_needed(pending):
                seconds = max(each.bytes / _NOMINAL.bytes_per_s, each.flops / _NOMINAL.flops_per_s)
                costs[each.name].append((seconds + _LAUNCH_S) * 1e6)
        rest = [Rest(what, len(times), sum(times)) for what, times in costs.items()]
        rest.sort(key=lambda each: -each.time_us)
        return [call for call in calls if call.witness.is_needed(pending)], rest

    def _seconds(self, timer: Timer, workload: Task) -> float:
        """Of one call. Each has its own layer's weights and waits for the last, as in the model."""
        run, inputs = self._baseline(workload), self._inputs.pop(workload)
        mx.eval(arrays_in(inputs))

        def chain(function: Run) -> list[mx.array]:
            results = [mx.zeros((1,))]
            for first, *others in inputs:
                # Metal orders launches only by their buffers, so `mx.depends` would not do.
                link = results[0].reshape(-1)[0].astype(first.dtype)
                results = arrays_in(function(mx.where(never, link, first), *others))
            return results

        never = mx.array(False)
        links = timer.best_seconds(lambda: chain(lambda first, *_: first))
        return max((timer.best_seconds(lambda: chain(run)) - links) / len(inputs), _LAUNCH_S / 5)

    def _trace(self, phase: str, spans: list[tuple[str, str, float]]) -> None:
        thread = {"pid": 0, "tid": len(self._events)}
        self._events.append(thread | {"ph": "M", "name": "thread_name", "args": {"name": phase}})
        start = 0.0
        for name, label, seconds in spans:
            span = {"ph": "X", "name": name, "ts": start, "dur": seconds * 1e6}
            self._events.append(thread | span | {"args": {"workload": label}})
            start += seconds * 1e6


def _grouped(calls: list[_Call]) -> dict[Task, list[_Call]]:
    groups = collections.defaultdict(list)
    for call in calls:
        groups[call.workload].append(call)
    return groups


def _sites(calls: list[_Call], seconds: dict[Task, float]) -> list[Site]:
    return [
        Site.of(
            workload,
            len(alike),
            len(alike) * seconds[workload] * 1e6,
            list(dict.fromkeys(call.name or "the model" for call in alike)),
        )
        for workload, alike in _grouped(calls).items()
    ]
