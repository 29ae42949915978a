"""Times MLX's graphs by the host's clock, which can only overstate what the GPU took."""

import secrets
from collections.abc import Callable, Sequence

import mlx.core as mx

from .arrays import poison, to_numpy
from .recipe import Graph

_LEAD_IN_S = 0.015
_ATTEMPTS = 5
# With its sum, over twice the largest system cache, or a small machine's many times over.
_MOST_FLUSH_BYTES, _FLUSH_SHARE_OF_MEMORY = 1 << 27, 1 / 64

Pass = list[Graph]
"""One call on each slot."""


class Timer:
    """One for a process: only the batch that ran last keeps its outputs."""

    def __init__(self, clock: Callable[[], float], memory_bytes: int) -> None:
        self._clock = clock
        size = min(_MOST_FLUSH_BYTES, int(memory_bytes * _FLUSH_SHARE_OF_MEMORY))
        self._flush = mx.zeros((size // 4,))
        self.passes: list[Pass] = []
        self._spent = False

    def stage(self, build: Callable[[], Pass], repeats: int) -> None:
        if self._spent:
            self._poison()
        self.passes, self._spent = [], False  # Freed first, for the next ones to use.
        self.passes = [build() for _ in range(repeats)]
        # The GPU has idled and slowed while inputs were written. This also empties the cache.
        until = self._clock() + _LEAD_IN_S
        while self._clock() < until:
            mx.eval(self._flush + 1)

    def run(self, build: Callable[[], Pass], repeats: int) -> float:
        """Repeats beyond the staged ones are built while the GPU works, as in a user's loop."""
        running = _results(self.passes)
        start = self._clock()
        for _ in range(repeats - len(self.passes)):
            mx.async_eval(running)
            self.passes = [build()]
            earlier, running = running, _results(self.passes)
            mx.async_eval(running)
            mx.eval(earlier)
        mx.eval(running)
        seconds = self._clock() - start
        mx.synchronize()  # A fault may be reported only after the results are.
        self._spent = True
        return seconds

    def best_seconds(self, work: Callable[[], list[mx.array]]) -> float:
        """For the library's own work, whose results nobody could inherit."""

        def build() -> Pass:
            return [Graph(work(), [])]

        times = []
        for _ in range(_ATTEMPTS):
            self.stage(build, 1)
            times.append(self.run(build, 1))
        return min(times)

    def _poison(self) -> None:
        """MLX will hand this memory to later calls, which must find no answer in it."""
        for graphs in self.passes:
            for graph in graphs:
                for array in graph.written:
                    poison(array)


class GraphBatch:
    def __init__(self, timer: Timer, calls: Sequence[Callable[[], Graph]]) -> None:
        self._timer, self._calls = timer, calls
        self.outputs: Sequence[object] = _Outputs(timer)

    def stage(self, repeats: int) -> None:
        self._timer.stage(self._build, repeats)

    def run(self, repeats: int) -> float:
        return self._timer.run(self._build, repeats)

    def _build(self) -> Pass:
        return [call() for call in self._calls]


class _Outputs(Sequence[object]):
    """Each slot's results from one of the timed repeats, chosen only now."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer

    def __len__(self) -> int:
        return len(self._timer.passes[0])

    def __getitem__(self, slot: int) -> object:  # type: ignore[override]
        return tuple(map(to_numpy, secrets.choice(self._timer.passes)[slot].results))


def _results(passes: list[Pass]) -> list[mx.array]:
    return [array for graphs in passes for graph in graphs for array in graph.results]
