"""`export format=ggml`: which winners serve which products, in the user's own build of ggml."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from autoresearch.backend import Backend
from autoresearch.errors import Rejection, UsageError
from autoresearch.exporting import Request, Say, Winner
from autoresearch.judge.process.child import Child
from autoresearch.judge.process.crew import lone_worker

from ..recording import Recording
from . import LOG, NAME, OFF, TASK, source
from .checkout import Checkout
from .source import Product

_RECORDING_S = 600.0
_UNFUSING_US = 2.5
"""What a fused neighbour costs once it is a launch of its own: 2 to 2.6 µs on an H100."""


@dataclass(frozen=True)
class GgmlExport:
    keys: ClassVar[tuple[str, ...]] = ("checkout",)
    backend: Backend

    def write(self, winners: Sequence[Winner], request: Request, say: Say) -> bool:
        _checkout(request).require_understood()
        products: list[Product] = []
        with contextlib.ExitStack() as workers:
            worker = functools.cache(
                lambda: workers.enter_context(lone_worker(_recorder, self.backend))
            )
            for winner in sorted(winners, key=_precedence):
                outcome: Product | str | None = _objection(winner)
                try:
                    outcome = outcome or _product(winner, products, worker())
                except Rejection as failure:
                    outcome = failure.message.partition("\n")[0]
                    workers.close()
                    worker.cache_clear()
                if isinstance(outcome, Product):
                    products.append(outcome)
                    say(f"{winner.workload.label}: {outcome.description}")
                else:
                    say(f"{winner.workload.label}: left out: {outcome}")
        if not products:
            say("No winner can be exported, so nothing was changed.")
            return False
        checkout = _checkout(request)  # Afresh, since recording takes a while.
        checkout.apply(source.render(products))
        say(f"{'Replaced' if checkout.applied else 'Wrote'} {checkout.kernels}")
        say(f"Rebuild as usual. Then {LOG}=1 shows these kernels at work, and {OFF}=1 skips them.")
        return True

    def undo(self, request: Request, say: Say) -> None:
        checkout = _checkout(request)
        if checkout.applied:
            checkout.undo()
            say(f"Restored {checkout.hooked}, and removed {checkout.kernels}. Rebuild as usual.")
        else:
            say(f"{checkout.hooked} has no hook, so there is nothing to undo.")


def _checkout(request: Request) -> Checkout:
    if "checkout" not in request.paths:
        raise UsageError("format=ggml needs checkout=PATH, the source of your llama.cpp or ggml")
    return Checkout(request.paths["checkout"])


def _recorder() -> object:
    from ..recorder import Recorder  # It imports torch, and so only in the worker.

    return Recorder()


def _precedence(winner: Winner) -> tuple[int, float]:
    """A count of tokens goes to the nearest tuned one at or above it, and there to the fastest."""
    measured = winner.measurement
    return winner.workload.sizes.get("m", 0), measured.time_us if measured else math.inf


def _objection(winner: Winner) -> str | None:
    if winner.workload.name != TASK:
        return f"only {TASK} has a place in ggml"
    if winner.workload.dtype != "float32":
        return "ggml's activations are float32: tune with task.dtype=float32"
    if not (winner.device.timed and winner.device.traits["capability"]):
        return "it was not tuned on an NVIDIA card"
    measured = winner.measurement
    rival = winner.against(NAME) or (measured and winner.against(measured.baseline))
    if rival and rival.speedup.verdict != "faster":
        words = "is slower than" if rival.speedup.verdict == "slower" else "ties with"
        return f"it {words} {rival.name} ({rival.speedup.ratio:.3f}×)"
    return None


def _product(winner: Winner, earlier: list[Product], worker: Child) -> Product | str:
    workload, rival = winner.workload, winner.against(NAME)
    tuned = workload.sizes["m"]
    # With fewer tokens our kernel takes no longer, and ggml's takes at least its share of the
    # time that was measured. So down to here, ours is the faster.
    least = math.ceil(tuned / rival.speedup.low) if rival else tuned
    matrix = source.Matrix.of(winner)
    taken = {count for other in earlier if other.matrix == matrix for count in other.calls}
    if tuned in taken:
        return "another run's winner is faster there"
    counts = [count for count in range(tuned, least - 1, -1) if count not in taken]
    cases = [workload.resized({"m": count}) for count in counts]
    arguments = winner.candidate, cases, winner.device
    recording = worker.ask(Recording, _RECORDING_S, "record", *arguments)
    calls = {counts[place]: call for place, call in recording.calls.items()}
    speed = f"{rival.speedup.ratio:.2f}× ggml" if rival else "not timed against ggml"
    saved_us = rival.time_us * (1 - 1 / rival.speedup.ratio) if rival else 0
    unfuses = saved_us > _UNFUSING_US
    served = f"m={min(calls)} to {tuned}" if len(calls) > 1 else f"m={tuned}"
    served = "some of " * (len(calls) <= tuned - min(calls)) + served
    description = f"{winner.candidate.kernel.name}, {speed}, serves {served}"
    if 1 in calls and not unfuses:
        description += ", but for where ggml fuses it with a neighbour"
    return Product(matrix, winner, calls, recording.modules, unfuses, description)
