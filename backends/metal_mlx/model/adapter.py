"""One loaded model, in a child process: surveyed, run and timed for the engine."""

import collections
import contextlib
import functools
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from autoresearch.errors import UsageError
from autoresearch.model.adapter import EAGER, REFERENCE, Entrant, Outputs
from autoresearch.model.inventory import Survey
from autoresearch.model.kit import Kit, Piece
from autoresearch.model.scenario import Scenario
from autoresearch.text import in_one_line
from autoresearch.trial import Status

from .. import failures
from ..gpu import Gpu
from . import loading, precision
from .choice import Run
from .compiling import uncompiled
from .launcher import Launcher
from .modules import arrays_in, weight_bytes
from .patch import with_kit
from .recognition import recognise
from .survey import Surveyor
from .witness import Witness

_COMPILED = "mx.compile"


class MlxAdapter:
    def __init__(self, launcher: Launcher, gpu: Gpu, scenario: Scenario, room: int) -> None:
        """`room` is how many bytes a model may take."""
        self._launcher, self._gpu, self._source, self._room = launcher, gpu, scenario.source, room
        if gpu.clock is None:
            mx.disable_compile()  # On the CPU it would need a C++ compiler.
        self._subject = loading.load(scenario, emulated=gpu.clock is None)
        self._model = self._subject.model
        self._found = recognise(self._model)
        self._built: dict[Hashable, Run] = {}
        self._is_resident = False

    def survey(self, trace: Path) -> Survey:
        subject, measured = self._subject, self._gpu.clock is not None
        if measured:
            self._make_resident()
        surveyor = Surveyor(self._launcher.framework, self._gpu, self._model, self._found)
        with self._explained(EAGER):
            phases = [surveyor.phase(name, steps) for name, steps in subject.phases.items()]
        if measured:
            surveyor.write_trace(trace)
        return Survey(subject.description, measured, phases, subject.warnings, self._excess())

    def rivals(self, phase: str) -> list[str]:
        return [_COMPILED] if self._subject.phases[phase].compiles else []

    def outputs(self, entrant: Entrant, phase: str, *, prompt: int | None, quick: bool) -> Outputs:
        self._make_resident()
        steps = self._subject.phases[phase]
        launches: list[tuple[str, Witness]] = []
        with self._explained(entrant), contextlib.ExitStack() as stack:
            if isinstance(entrant, Kit):
                witnessed = functools.partial(_witnessed, self._launcher, launches)
                start, call = self._model, with_kit(self._model, self._found, entrant, witnessed)
                steps.rehearse(call)
                launches.clear()
            elif entrant == REFERENCE:
                stack.enter_context(uncompiled(self._gpu))  # It may be on the CPU.
                start = call = stack.enter_context(precision.widened(self._model))
            else:
                start, call = self._model, self._build(entrant, phase)
            results = steps.outputs(call, start, prompt)
            results = [x if x.dtype == mx.float64 else x.astype(mx.float32) for x in results]
            mx.eval(results)
            mx.synchronize()  # A fault may be reported only after the results are.
        ran = collections.Counter(label for label, each in launches if each.is_needed(set()))
        return Outputs([np.array(x) for x in results], dict(ran))

    def sample(self, entrant: Entrant, phase: str) -> float:
        if self._gpu.clock is None:
            raise RuntimeError("an emulator's time is never a model's speed")
        self._make_resident()
        with self._explained(entrant):
            return self._subject.phases[phase].seconds(self._build(entrant, phase), self._gpu.clock)

    def forget(self, entrant: Entrant, phase: str) -> None:
        self._built.pop(_key(entrant, phase), None)

    def _build(self, entrant: Entrant, phase: str) -> Run:
        if (key := _key(entrant, phase)) not in self._built:
            if isinstance(entrant, Kit):
                self._built[key] = with_kit(self._model, self._found, entrant, self._launcher)
            elif entrant == _COMPILED:
                self._built[key] = self._subject.phases[phase].compiled(self._model)
            else:
                self._built[key] = self._model
        return self._built[key]

    def _make_resident(self) -> None:
        if self._is_resident:
            return
        if problem := self._excess():
            raise UsageError(problem)
        if mx.metal.is_available():
            with contextlib.suppress(RuntimeError, ValueError):  # It needs macOS 15.
                mx.set_wired_limit(self._room)  # As mlx-lm's `generate` does.
        with self._explained(EAGER):
            mx.eval(self._model.parameters())
        self._is_resident = True

    def _excess(self) -> str | None:
        if (size := weight_bytes(self._model)) <= self._room:
            return None
        return (
            f"{self._source} is too large to run here: its weights take {size / 1e9:.3g} GB, and "
            f"there is room for {self._room / 1e9:.3g}: give a smaller or a quantised model"
        )

    @contextlib.contextmanager
    def _explained(self, entrant: Entrant) -> Iterator[None]:
        """What goes wrong with the original is the user's to mend."""
        try:
            yield
        except Exception as error:
            if isinstance(error, UsageError) or entrant not in (EAGER, REFERENCE):
                raise
            if failures.classify(self._gpu, error) is Status.OUT_OF_MEMORY:
                problem = "is too large for this work: lower model.batch or model.prompt"
            elif self._gpu.clock is None and "only supports float32" in str(error):
                problem = "has a step that MLX's CPU build has only in float32: give a new run= "
                problem += "with model.dtype=float32"
            else:
                how = " at a higher precision" * (entrant == REFERENCE)
                problem = f"does not run{how} on these inputs: {in_one_line(error)}"
            raise UsageError(f"{self._source} {problem}") from None


def _key(entrant: Entrant, phase: str) -> Hashable:
    return phase, entrant.key(phase) if isinstance(entrant, Kit) else entrant


def _witnessed(
    launcher: Launcher, launches: list[tuple[str, Witness]], piece: Piece, phase: str
) -> Run:
    launch = launcher(piece, phase)
    taken: set[Hashable] = set()
    """Inputs that do not go to the framework. A replay does not count itself."""

    def run(*inputs: Any) -> Any:
        before, kind = piece.calls, tuple((x.shape, x.dtype) for x in arrays_in(inputs))
        result = launch(*inputs)
        if piece.calls > before:
            taken.add(kind)
        if kind not in taken:
            return result
        launches.append((piece.label, Witness()))
        return launches[-1][1].on(result)

    return run
