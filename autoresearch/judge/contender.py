"""A candidate loaded in a worker, as the parent drives it."""

import contextlib
import itertools
import secrets
import time
from collections.abc import Iterator
from statistics import median
from types import NoneType
from typing import Any, TypeVar

from autoresearch.errors import Rejection
from autoresearch.judge.lab import Lab
from autoresearch.judge.mailbox import Deal
from autoresearch.judge.process.child import Child
from autoresearch.kernel import Candidate
from autoresearch.trial import Status

T = TypeVar("T")

_KEYS = itertools.count()
_BASELINE_S = 600.0
# A deadline also allows for moving the arrays, at a rate that any machine reaches.
_SLOWEST_BYTES_PER_S = 1e8


def new_shift() -> int:
    return 1 + secrets.randbits(40)


class Contender:
    def __init__(self, lab: Lab, worker: Child, candidate: Candidate) -> None:
        self.candidate = candidate
        self.worker = worker
        self.calls = 0
        """In its timed batch."""
        self.call_bytes = 0
        """What each of those allocates; 0 for a library, which is not watched."""
        self.peak_bytes = 0
        self.library_calls: list[str] = []
        """Those of its last checked call."""
        self.bit_identical = True
        self.failed = False
        self._lab = lab
        self._key = next(_KEYS)
        self._seconds = _BASELINE_S if candidate.library else lab.settings.call_seconds
        self._request(NoneType, self._seconds, "load", candidate)

    def unload(self) -> None:
        self._request(NoneType, self._seconds, "unload")

    def check_call(self, deal: Deal, shift: int = 0, occasion: str = "") -> None:
        with self._on(deal, occasion):
            allocated, self.library_calls = self._ask(tuple[int, list[str]], deal, "call", shift)
            self._rule(shift)
        self.peak_bytes = max(self.peak_bytes, allocated)

    def check_many_calls(self, deal: Deal, calls: int, seconds: float) -> float:
        """Returns the seconds that Python spends in a call."""
        shift = new_shift()
        with self._on(deal, "after many calls"):
            launch = self._ask(float, deal, "spin", shift, calls, (seconds, self._seconds / 2))
            self._rule(shift)
        return launch

    def own_share(self, deal: Deal) -> float | None:
        """Of a call's time on the device, the share that its library calls leave."""
        shift = new_shift()
        with self._on(deal, "while its library calls were timed"):
            shares = self._ask(list[float], deal, "own_share", shift)
            self._rule(shift)
        return median(shares) if shares else None

    def arm(self, deal: Deal, most: int, memory: int) -> None:
        with self._on(deal, "while being prepared for timing"):
            calls, self.call_bytes = self._ask(tuple[int, int], deal, "arm", most, memory)
        self.calls = max(1, min(most, calls))

    def disarm(self) -> None:
        """Free its batch's memory."""
        self._request(NoneType, self._seconds, "disarm")

    def sample(
        self, deal: Deal, shifts: list[int], repeats: int = 1, *, sustained: bool = False
    ) -> tuple[float, float]:
        """Seconds for the batch on new values: as the worker reports, and by our own clock."""
        with self._on(deal, "while being timed"):
            self._ask(NoneType, deal, "stage", shifts, 1 if sustained else repeats)
            start = time.perf_counter()
            reported = self._request(float, self._deadline(deal), "replay", repeats)
            return reported, time.perf_counter() - start

    def check_sample(self, deal: Deal, slot: int, shift: int) -> None:
        with self._on(deal, "in a timed call"):
            self._ask(NoneType, deal, "collect", slot)
            self._rule(shift)

    def _rule(self, shift: int) -> None:
        if self._lab.rule(self._key, shift) is False:
            self.bit_identical = False

    def _deadline(self, deal: Deal) -> float:
        return self._seconds + deal.workload.bytes / _SLOWEST_BYTES_PER_S

    def _ask(self, returns: type[T], deal: Deal, method: str, *arguments: Any) -> T:
        return self._request(returns, self._deadline(deal), method, deal, *arguments)

    def _request(self, returns: type[T], seconds: float, method: str, *arguments: Any) -> T:
        return self.worker.ask(returns, seconds, method, self._key, *arguments)

    @contextlib.contextmanager
    def _on(self, deal: Deal, occasion: str) -> Iterator[None]:
        """Adds to a rejection where it happened."""
        try:
            yield
        except Rejection as failure:
            self.failed = True
            scalars = [f"{name}={value:.3g}" for name, value in deal.scalars.items()]
            parts = [deal.workload.label, f"{deal.distribution} inputs", *scalars, occasion]
            where = ", ".join(filter(None, parts))
            message = f"{where}: {failure.message}"
            if failure.status is Status.TIMEOUT and not self._lab.device.timed:
                message += "; if it is only slow without its device, raise judge.call_seconds"
            raise Rejection(failure.status, message) from None
