"""One loaded model, and each entrant's run of it, for the engine to judge."""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException

from autoresearch.errors import UsageError
from autoresearch.model.adapter import EAGER, REFERENCE, Entrant, Outputs
from autoresearch.model.inventory import Survey
from autoresearch.model.kit import Kit
from autoresearch.model.scenario import DECODE, FORWARD, PREFILL, Scenario
from autoresearch.text import in_one_line

from . import compiling, decoding, memory, profiling
from .compiling import Way, inference
from .loading import Source, dtype_of, is_transformers
from .phases import Bench, Build, Lengths
from .precision import widened
from .replay import CALLS_TO_CAPTURE, watching_for_waits

_SAMPLE_SECONDS = 0.03
_INTERPRETED = Lengths(prompt=32, steps=2, prompts=1)
"""The most that is run without a card, where a kernel takes seconds."""
_BUILDS_OF_A_FRAME = 64


class TorchAdapter:
    def __init__(self, scenario: Scenario, device: torch.device) -> None:
        # Where a model does not trace as one graph, all entrants build the same inner frames.
        torch._dynamo.config.recompile_limit = _BUILDS_OF_A_FRAME
        self._device, self._on_card = device, device.type == "cuda"
        self._source = Source(scenario, device)
        self._scenario = self._source.scenario
        self._lengths = Lengths(self._scenario.prompt, self._scenario.generate)
        self._builds: dict[tuple[str, Hashable], Build] = {}
        self._repeats: dict[Build, int] = {}
        self._too_large: str | None = None
        if self._on_card:
            _ = self._bench  # A download must not count against the deadline of a build.

    def survey(self, trace: Path) -> Survey:
        warnings = list(self._source.warnings)
        with inference(), _explained():
            bench = self._bench if self._on_card else self._weightless(warnings)
            tallies = {phase: profiling.Tally(phase) for phase in self._phases(bench, warnings)}
            if FORWARD in tallies and bench.device.type != "meta":
                bench.try_inputs()
            steps = {
                tally: bench.build(phase, Way(tally, capture=False)).step
                for phase, tally in tallies.items()
            }
            measured = self._on_card and profiling.measure(steps, trace)
            if not measured:
                for tally, step in steps.items():
                    tally.estimate(step)
            if self._on_card:
                warnings += self._obstacles(list(tallies), measured)
        for phase, tally in tallies.items():
            if tally.graphs > 1:
                warnings.append(
                    f"torch.compile breaks a {phase} step into {tally.graphs} graphs, and an "
                    "operation that spans two is not recognised"
                )
        phases = [tally.result(bench.tokens(phase)) for phase, tally in tallies.items()]
        return Survey(
            _description(self._source.outline), measured, phases, warnings, self._too_large
        )

    def rivals(self, phase: str) -> list[str]:
        return compiling.settings(phase) if self._on_card else []

    def outputs(self, entrant: Entrant, phase: str, *, prompt: int | None, quick: bool) -> Outputs:
        bench = self._bench
        length = min(prompt, bench.lengths.prompt - 1) if prompt else bench.lengths.prompt
        with inference():
            if entrant in (EAGER, REFERENCE):
                wide = entrant == REFERENCE
                with widened(dtype_of(bench.model)) if wide else contextlib.nullcontext():
                    return Outputs(_arrays(bench.plainly(phase, length)))
            if quick and isinstance(entrant, Kit):
                build = bench.build(phase, Way.of_kit(entrant, phase, inductor=False))
            else:
                build = self._build(entrant, phase)
                # So that what is checked and counted is the graph's replay, which is what is timed.
                for _ in range(CALLS_TO_CAPTURE if self._on_card and not prompt else 0):
                    build.step()
            before = {piece: piece.calls for piece in build.way.pieces}
            arrays = _arrays(build.outputs(length))
        return Outputs(arrays, {p.label: p.calls - calls for p, calls in before.items()})

    def sample(self, entrant: Entrant, phase: str) -> float:
        with inference():
            build = self._build(entrant, phase)
            if build not in self._repeats:
                for _ in range(CALLS_TO_CAPTURE):
                    build.step()
                self._repeats[build] = max(1, round(_SAMPLE_SECONDS / self._time(*build.run(1))))
            return self._time(*build.run(self._repeats[build]))

    def forget(self, entrant: Entrant, phase: str) -> None:
        key = entrant.key(phase) if isinstance(entrant, Kit) else entrant
        if build := self._builds.pop((phase, key), None):
            self._repeats.pop(build, None)

    @functools.cached_property
    def _bench(self) -> Bench:
        lengths = self._lengths if self._on_card else self._lengths.within(_INTERPRETED)
        return Bench(self._source.load(), self._source, self._device, lengths)

    def _weightless(self, warnings: list[str]) -> Bench:
        """At the full lengths, and where the model allows it, with no memory for its tensors."""
        if self._source.has_prompt and self._lengths.prompt > _INTERPRETED.prompt:
            warnings.append(
                f"without a card, the proof runs at most {_INTERPRETED.prompt} tokens of a prompt, "
                f"and {_INTERPRETED.steps} steps of decoding"
            )
        if not self._scenario.factory:
            bench = Bench(self._source.outline, self._source, torch.device("meta"), self._lengths)
            decodes = not self._objection() and not decoding.objection(bench.model)
            # Traced, since transformers then leaves out its checks of the inputs' values.
            trial = None if decodes else bench.build(FORWARD, Way("eager"))
            with contextlib.suppress(Exception):  # It may branch on its data.
                (trial or bench.build(DECODE, Way())).step()
                try:
                    memory.require_room(bench.model, self._device)
                except UsageError as error:
                    self._too_large = str(error)
                return bench
        return Bench(self._source.load(), self._source, self._device, self._lengths)

    def _objection(self) -> str | None:
        """Why there is no decoding to tune."""
        model = self._source.outline
        if not (is_transformers(model) and model.can_generate()):
            return "it is not a language model of transformers' that generates"
        return "it has example inputs of its own" if self._source.has_inputs else None

    def _phases(self, bench: Bench, warnings: list[str]) -> list[str]:
        wanted, objection = self._scenario.phases, self._objection()
        if not objection and (objection := bench.objection()) and not wanted:
            warnings.append(f"only its forward pass is tuned, and not its decoding: {objection}")
        if objection and (lacking := sorted(set(wanted or ()) - {FORWARD})):
            raise UsageError(
                f"the model has no {lacking[0]} phase, as {objection}: give only forward"
            )
        return wanted or ([FORWARD] if objection else [PREFILL, DECODE])

    def _obstacles(self, phases: list[str], measured: bool) -> list[str]:
        found = [] if measured else ["the profiler cannot see the card, so shares are estimates"]
        for phase in phases:
            step = self._bench.build(phase, Way(capture=False)).step
            step()
            if watching_for_waits(step)[1]:
                found.append(
                    f"an eager {phase} step waits for the card, so it cannot be a CUDA graph: "
                    "its time includes Python's, and so may the compiled ones'"
                )
        return found

    def _build(self, entrant: Entrant, phase: str) -> Build:
        if isinstance(entrant, Kit) and self._on_card and not entrant.key(phase):
            entrant = compiling.settings(phase)[0]  # With no kernels, ours is that very build.
        key = phase, entrant.key(phase) if isinstance(entrant, Kit) else entrant
        if key not in self._builds:
            if isinstance(entrant, Kit):
                way = Way.of_kit(entrant, phase, inductor=self._on_card)
            else:
                way = Way() if entrant == EAGER else Way.of_setting(entrant)
            self._builds[key] = self._bench.build(phase, way)
        return self._builds[key]

    def _time(self, step: Callable[[], object], count: int) -> float:
        """By the host's clock, so that whatever Python adds to a step is in it."""
        self._wait()
        start = time.perf_counter()
        for _ in range(count):
            step()
        self._wait()
        return (time.perf_counter() - start) / count

    def _wait(self) -> None:
        if self._on_card:
            torch.cuda.synchronize()


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except BackendCompilerFailed:
        raise
    except TorchDynamoException as error:
        raise UsageError(
            f"torch.compile cannot trace the model ({in_one_line(error)}): mend that, or give a "
            "factory for a part of it"
        ) from None
    except torch.OutOfMemoryError:
        raise UsageError(
            "a step does not fit in the card's memory: lower model.batch, .prompt or .cache"
        ) from None


def _arrays(results: list[torch.Tensor]) -> list[Any]:
    return [
        each.to("cpu", torch.promote_types(each.dtype, torch.float32)).numpy() for each in results
    ]


def _description(model: torch.nn.Module) -> str:
    count = sum(each.numel() for each in model.parameters())
    size = f"{count / 1e9:.3g} B" if count >= 999.5e6 else f"{count / 1e6:.3g} M"
    dtype = str(dtype_of(model)).removeprefix("torch.")
    return f"{type(model).__name__}, {size} parameters, {dtype}"
