"""The judge process: it deals inputs and rules on results, and never loads a candidate."""

import itertools
import math
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from autoresearch import catalogue
from autoresearch.backend import Backend, Ceilings, Device
from autoresearch.judge.comparator import Errors, Target
from autoresearch.judge.loader import Loaded
from autoresearch.judge.mailbox import Mailbox, array_inputs, roll_into
from autoresearch.judge.values import NORMAL, SecretValues
from autoresearch.kernel import Candidate
from autoresearch.task import Array, Operand, Task

# Between them, the judge, the baseline and the candidate hold the arrays this many times.
_COPIES = 8
_CHUNK_ELEMENTS = 1 << 24
_Chunk = tuple[slice, list[Target]]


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
    inputs: list[Array | float]
    targets: list[_Chunk] = field(default_factory=list)
    """The reference for the unshifted inputs, where it is worth keeping."""


def memory_needed(workload: Task) -> int:
    """Device memory for judging: inputs that no chunk divides are also held twice in float64."""
    whole = [operand for operand in workload.inputs if operand not in _chunked(workload)]
    return _COPIES * workload.bytes + 16 * sum(map(workload.elements, whole))


def _chunked(workload: Task) -> list[Operand]:
    first = workload.outputs[0].axes[:1]
    return [operand for operand in workload.inputs + workload.outputs if operand.axes[:1] == first]


class Referee:
    def __init__(self, backend: Backend, mailbox: int) -> None:
        self._backend = backend
        self._device = backend.describe()
        self._arrays = backend.arrays()
        self._mailbox = Mailbox(mailbox, self._arrays)
        self._numbers = itertools.count()
        self._hand: _Hand
        self._standing: _Hand | None = None
        self._previous: tuple[tuple[int, int], list[Array]] | None = None

    def device(self) -> Device:
        return self._device

    def ceilings(self, dtype: str) -> Ceilings:
        return self._backend.measure_ceilings(dtype)

    def deal(self, workload: Task, distribution: str) -> Dealt:
        values = SecretValues(self._arrays, workload.dtype, distribution)
        return self._post(_Hand(next(self._numbers), workload, list(workload.generate(values))))

    def deal_standing(self, workload: Task) -> Dealt:
        """The inputs that all quick checks of a workload share, so that one reference serves."""
        if self._standing is None or self._standing.workload != workload:
            self.deal(workload, NORMAL)
            self._standing = self._hand
            elements = sum(map(workload.elements, workload.outputs))
            if 16 * elements < self._device.memory_bytes / 16:
                self._standing.targets = list(self._targets(self._hand.inputs))
        return self._post(self._standing)

    def nudge(self, name: str) -> Dealt:
        """Deal the same inputs again but for one element, which a sampled cache would miss."""
        workload, inputs = self._hand.workload, list(self._hand.inputs)
        position = [operand.name for operand in workload.inputs].index(name)
        changed = inputs[position] = self._arrays.xp.asarray(inputs[position], copy=True)
        flat = changed.reshape(-1)
        flat[secrets.randbelow(flat.shape[0])] += 16
        return self._post(_Hand(next(self._numbers), workload, inputs))

    def rule(self, contender: int, shift: int) -> Ruling:
        """Judge what a worker has posted for the current inputs, rolled by `shift`."""
        workload = self._hand.workload
        inputs = self._rolled(shift)
        outputs = self._mailbox.fetch(workload, "outputs")
        complaint = self._changed_input(inputs) or self._wrong_output(inputs, outputs, shift)
        key = (contender, shift)
        repeated = None
        if self._previous and self._previous[0] == key:
            repeated = not any(map(self._differences, outputs, self._previous[1]))
        self._previous = key, outputs
        return Ruling(complaint, repeated)

    def _post(self, hand: _Hand) -> Dealt:
        self._hand, self._previous = hand, None
        named = list(zip(hand.workload.inputs, hand.inputs, strict=True))
        self._mailbox.post(hand.workload, "inputs", [v for operand, v in named if operand.axes])
        return Dealt(hand.number, {operand.name: v for operand, v in named if not operand.axes})

    def _rolled(self, shift: int) -> list[Any]:
        inputs = list(self._hand.inputs)
        places = [place for place, operand in enumerate(self._hand.workload.inputs) if operand.axes]
        for position, place in enumerate(places if shift else []):
            inputs[place] = self._arrays.xp.empty_like(inputs[place])
            roll_into(inputs[place], self._hand.inputs[place], shift, position)
        return inputs

    def _differences(self, first: Array, second: Array) -> int:
        return int(self._arrays.xp.count_nonzero(first != second))

    def _changed_input(self, inputs: list[Any]) -> str | None:
        workload = self._hand.workload
        given = [v for operand, v in zip(workload.inputs, inputs, strict=True) if operand.axes]
        echo = self._mailbox.fetch(workload, "echo")
        for operand, before, after in zip(array_inputs(workload), given, echo, strict=True):
            if count := self._differences(before, after):
                return f"it changed {count} elements of its input `{operand.name}`"
        return None

    def _wrong_output(self, inputs: list[Any], outputs: list[Array], shift: int) -> str | None:
        workload = self._hand.workload

        def targets() -> Iterable[_Chunk]:
            return (shift == 0 and self._hand.targets) or self._targets(inputs)

        errors = self._errors(outputs, targets())
        if all(account.within() for account in errors):
            return None
        # The library's own error can only widen the limits, so it is needed only now.
        library = self._errors(self._library(inputs), targets())
        for operand, account, allowance in zip(workload.outputs, errors, library, strict=True):
            if not account.within(allowance):
                return f"`{operand.name}` {account.complaint(workload.shape(operand), allowance)}"
        return None

    def _errors(self, outputs: list[Array], chunks: Iterable[_Chunk]) -> list[Errors]:
        accounts = [Errors() for _ in outputs]
        for rows, targets in chunks:
            for account, output, target in zip(accounts, outputs, targets, strict=True):
                account.add(self._arrays.xp, output[rows], target, self._hand.workload.dtype)
        return accounts

    def _targets(self, inputs: list[Any]) -> Iterator[_Chunk]:
        xp, workload = self._arrays.xp, self._hand.workload
        axis = workload.outputs[0].axes[0]
        chunked = _chunked(workload)
        elements = min(_CHUNK_ELEMENTS, self._device.memory_bytes // 1024)
        step = max(1, elements // max(math.prod(workload.shape(o)[1:]) for o in chunked))
        whole = [
            xp.astype(value, xp.float64) if operand.axes and operand not in chunked else value
            for operand, value in zip(workload.inputs, inputs, strict=True)
        ]
        for start in range(0, workload.sizes[axis], step):
            rows = slice(start, start + step)
            part = [
                xp.astype(value[rows], xp.float64) if operand in chunked else value
                for operand, value in zip(workload.inputs, whole, strict=True)
            ]
            expected = workload.reference(xp, *part)
            yield rows, [Target.of(xp, output, workload.dtype) for output in expected]

    def _library(self, inputs: list[Any]) -> list[Array]:
        workload = self._hand.workload
        framework = catalogue.baselines(self._backend, workload)[0]
        run = Loaded(framework, {}).bind(Candidate(framework, {}), workload)
        result = self._backend.call(run, inputs, library=True).result()
        return list(result) if isinstance(result, tuple) else [result]
