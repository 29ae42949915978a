"""The judge process: it deals inputs and rules on results, and never loads a candidate."""

import itertools
import math
import secrets
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autoresearch import catalogue
from autoresearch.backend import Backend, Ceilings, Device
from autoresearch.judge.guards import differences
from autoresearch.judge.mailbox import Mailbox, roll_into
from autoresearch.judge.reference import Chunk, Reference
from autoresearch.judge.values import NORMAL, SecretValues
from autoresearch.loader import baseline_run, with_mutable_inputs
from autoresearch.task import Array, Operand, Scalar, Task

# Between them, the judge, the baseline and the candidate hold the arrays this many times.
_COPIES = 8
# A mutable input is a result too, and the library is given a copy of its own.
_MORE_IF_MUTABLE = 4


@dataclass(frozen=True)
class Dealt:
    number: int
    scalars: dict[str, float]


@dataclass(frozen=True)
class Ruling:
    complaint: str | None
    repeated: bool | None = None
    """Whether the bits equal those of the ruling before, if that was the same call."""


@dataclass
class _Hand:
    number: int
    workload: Task
    arrays: list[Array]
    scalars: dict[str, float]
    targets: list[Chunk] = field(default_factory=list)
    """The reference for the unshifted inputs, where it is worth keeping."""


def memory_needed(workload: Task) -> int:
    """Device memory for judging: floats that no chunk divides are also held twice in float64."""
    chunked = workload.chunked
    undivided = sum(
        math.prod(workload.shape(operand)[operand in chunked :])
        for operand in (*workload.array_inputs, *workload.outputs)
        if not operand.dtype
    )
    at_once = sum(math.prod(workload.shape(o)[o in chunked :]) for o in workload.outputs)
    wide = 16 * undivided if workload.outputs[0].axes else 0
    mutable = sum(workload.bytes_of(each) for each in workload.array_inputs if each.mutable)
    copies = _COPIES * workload.bytes + _MORE_IF_MUTABLE * mutable
    return copies + wide + workload.working_bytes * at_once


class Referee:
    def __init__(self, backend: Backend, mailbox: int) -> None:
        self._backend = backend
        self._device = backend.describe()
        self._arrays = backend.arrays()
        self._mailbox = Mailbox(mailbox, self._arrays)
        self._numbers = itertools.count()
        self._hand: _Hand
        self._standing: _Hand | None = None
        self._passed: tuple[tuple[int, int], list[Array]] | None = None

    def device(self) -> Device:
        return self._device

    def ceilings(self, dtype: str) -> Ceilings:
        return self._backend.measure_ceilings(dtype)

    def deal(self, workload: Task, distribution: str) -> Dealt:
        values = SecretValues(self._arrays, workload.dtype, distribution)
        named = list(zip(workload.inputs, workload.generate(values), strict=True))
        arrays = [value for operand, value in named if isinstance(operand, Operand)]
        scalars = {operand.name: value for operand, value in named if isinstance(operand, Scalar)}
        return self._post(_Hand(next(self._numbers), workload, arrays, scalars))

    def deal_stored(self, workload: Task, name: str, path: str, offset: int) -> Dealt:
        """Normal inputs, but with the bytes of the input `name` read from a file."""
        self.deal(workload, NORMAL)
        position = [operand.name for operand in workload.array_inputs].index(name)
        operand, raw = workload.array_inputs[position], self._arrays.xp.uint8
        stored = np.fromfile(path, np.uint8, workload.bytes_of(operand), offset=offset)
        place = self._hand.arrays[position].reshape(-1).view(raw)
        place[...] = self._arrays.xp.asarray(stored, device=place.device)
        return self._post(self._hand)

    def deal_standing(self, workload: Task) -> Dealt:
        """The inputs that all quick checks of a workload share, so that one reference serves."""
        if self._standing is None or self._standing.workload != workload:
            self.deal(workload, NORMAL)
            self._standing = self._hand
            elements = sum(map(workload.elements, workload.results))
            if 16 * elements < self._device.memory_bytes / 16:
                self._standing.targets = list(self._reference.chunks(self._hand.arrays))
        return self._post(self._standing)

    def nudge(self, name: str) -> Dealt:
        """Deal the same inputs again but for one element, which a sampled cache would miss."""
        workload, arrays = self._hand.workload, list(self._hand.arrays)
        position = [operand.name for operand in workload.array_inputs].index(name)
        changed = arrays[position] = self._arrays.xp.asarray(arrays[position], copy=True)
        flat = changed.reshape(-1)
        at = secrets.randbelow(flat.shape[0])
        flat[at] = workload.nudged(name, flat[at].item())
        return self._post(_Hand(next(self._numbers), workload, arrays, self._hand.scalars))

    def rule(self, contender: int, shift: int) -> Ruling:
        """Judge what a worker has posted for the current inputs, rolled by `shift`."""
        outputs = self._mailbox.fetch(self._hand.workload, "outputs")
        key, repeated = (contender, shift), None
        if self._passed and self._passed[0] == key:
            pairs = zip(outputs, self._passed[1], strict=True)
            repeated = not any(differences(self._arrays.xp, *pair) for pair in pairs)
        complaint = None if repeated else self._wrong_output(self._rolled(shift), outputs, shift)
        self._passed = None if complaint else (key, outputs)
        return Ruling(complaint, repeated)

    def _post(self, hand: _Hand) -> Dealt:
        self._hand, self._passed = hand, None
        self._mailbox.post(hand.workload, "inputs", hand.arrays)
        return Dealt(hand.number, hand.scalars)

    def _rolled(self, shift: int) -> list[Array]:
        if not shift:
            return self._hand.arrays
        rolled = [self._arrays.xp.empty_like(array) for array in self._hand.arrays]
        roll_into(self._hand.workload, rolled, self._hand.arrays, shift)
        return rolled

    @property
    def _reference(self) -> Reference:
        hand = self._hand
        return Reference(self._arrays.xp, self._device.memory_bytes, hand.workload, hand.scalars)

    def _wrong_output(self, inputs: list[Any], outputs: list[Array], shift: int) -> str | None:
        ready = [] if shift else self._hand.targets
        return self._reference.complaint(inputs, outputs, lambda: self._library(inputs), ready)

    def _library(self, inputs: list[Any]) -> list[Array] | None:
        workload = self._hand.workload
        run = baseline_run(catalogue.baselines(self._backend, workload)[0], workload)
        arrays = (
            self._arrays.xp.asarray(array, copy=True) if operand.mutable else array
            for operand, array in zip(workload.array_inputs, inputs, strict=True)
        )
        run = with_mutable_inputs(run, workload)
        given = workload.arguments(arrays, self._hand.scalars)
        try:
            result = self._backend.call(run, given, library=True).result()
        except Exception:
            if workload.own_baselines:  # The user's code need not run at each size that we try.
                return None
            raise
        return list(result) if isinstance(result, tuple) else [result]
