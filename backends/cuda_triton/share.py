"""How a call's time on the card divides between its own kernels and the library's."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from .watch import Bracket

_SAMPLES = 7
_FIRST_WAIT, _LONGEST_WAIT = 1 << 23, 1 << 30
"""In the card's clock cycles: about 5 ms, and 0.6 s."""


def own_shares(
    call: Callable[[Bracket], object], flush: torch.Tensor
) -> tuple[object, list[float]]:
    """The last call's result, and a share for each call that could be measured.

    The card is kept waiting until the whole call is queued, so that Python's time lies between no
    two events. A profiler would need CUPTI, which many containers forbid.
    """
    shares: list[float] = []
    result, wait = None, _FIRST_WAIT
    while len(shares) < _SAMPLES and wait <= _LONGEST_WAIT:
        result = None  # It may be large.
        torch.cuda._sleep(wait)
        flush.zero_()
        result, share = _sample(call)
        if share is None:
            wait *= 2
        else:
            shares.append(share)
    return result, shares


def _sample(call: Callable[[Bracket], object]) -> tuple[object, float | None]:
    spans: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextlib.contextmanager
    def bracket() -> Iterator[None]:
        before = _now()
        yield
        spans.append((before, _now()))

    start = _now()
    result = call(bracket)
    end = _now()
    began_early = start.query()
    torch.cuda.synchronize()
    if began_early:
        return result, None
    library = sum(before.elapsed_time(after) for before, after in spans)
    # Calls on several streams can add up to more than the whole.
    return result, max(0.0, 1 - float(library / start.elapsed_time(end)))


def _now() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
