"""Tries wrong answers on a task, to learn whether the judge could tell them from right ones."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from autoresearch.backend import Arrays, Backend, Run
from autoresearch.custom.definition import EAGER, Flaw
from autoresearch.custom.tasks import CustomTask
from autoresearch.dtypes import DTYPES
from autoresearch.judge.comparator import Errors, Target
from autoresearch.judge.values import DISTRIBUTIONS, NORMAL, SecretValues
from autoresearch.kernel import Kernel
from autoresearch.loader import baseline_run, with_mutable_inputs
from autoresearch.task import Array, Operand

_MOST_UNDEFINED = 0.5
_TRIES = 3
_FEW_ELEMENTS, _TRIES_FOR_FEW = 64, 12


def ignoring(name: str) -> Flaw:
    mend = "leave it out, or give other examples"
    return Flaw("ignored", f"`{name}` makes no difference that the judge can see: {mend}")


class Trial:
    """A workload that is small enough for the host."""

    def __init__(self, workload: CustomTask, arrays: Arrays) -> None:
        self.workload, self._arrays, self._xp = workload, arrays, arrays.xp
        self._backend: Backend = workload.backend
        # A count or an index may well come out the same twice.
        few = min(map(workload.elements, workload.results)) < _FEW_ELEMENTS
        self._tries = _TRIES_FOR_FEW if few else _TRIES

    def draw(self, distribution: str = NORMAL) -> list[Any]:
        values = SecretValues(self._arrays, self.workload.dtype, distribution)
        return list(self.workload.generate(values))

    def call(self, run: Run, inputs: Sequence[Any]) -> list[Array]:
        copies = [
            self._xp.asarray(x, copy=True) if isinstance(operand, Operand) else x
            for operand, x in zip(self.workload.inputs, inputs, strict=True)
        ]
        run = with_mutable_inputs(run, self.workload)
        result = self._backend.call(run, copies, library=True).result()
        return list(result) if isinstance(result, tuple) else [result]

    def same(self, first: list[Array], second: list[Array]) -> bool:
        xp = self._xp
        return all(
            a.shape == b.shape and bool(xp.all((a == b) | ((a != a) & (b != b))))
            for a, b in zip(first, second, strict=True)
        )

    def targets(self, inputs: Sequence[Any], *, careful: bool = False) -> list[Target]:
        workload, xp = self.workload, self._xp
        wide = [
            xp.astype(x, xp.float64)
            if isinstance(o, Operand) and workload.chunked and workload.dtype_of(o) in DTYPES
            else x
            for o, x in zip(workload.inputs, inputs, strict=True)
        ]
        expected = (workload.careful_reference if careful else workload.reference)(xp, *wide)
        dtypes = map(workload.dtype_of, workload.results)
        return [Target.of(xp, *pair) for pair in zip(expected, dtypes, strict=True)]

    def undefined_share(self, targets: list[Target]) -> float:
        xp = self._xp
        masks = [xp.isnan(t.value) if t.undefined is None else t.undefined for t in targets]
        return max(int(xp.count_nonzero(mask)) / math.prod(mask.shape) for mask in masks)

    def subnormal_share(self, targets: list[Target]) -> float:
        xp, shares = self._xp, [0.0]
        for operand, target in zip(self.workload.results, targets, strict=True):
            if kind := DTYPES.get(self.workload.dtype_of(operand)):
                faint = (xp.abs(target.value) < kind.least_scale) & (target.value != 0)
                shares.append(int(xp.count_nonzero(faint)) / math.prod(faint.shape))
        return max(shares)

    def flaws(self) -> Iterator[Flaw]:
        inputs = self.draw()
        first = self.call(self._eager(), inputs)
        if not all(self.same(first, self.call(self._eager(), inputs)) for _ in range(2)):
            yield Flaw(
                "random",
                "it gives other results for the same inputs: call `.eval()` on a module with "
                "dropout, and make random values inputs, or a module's parameters",
            )
            return
        targets = self.targets(inputs, careful=True)
        if (share := self.undefined_share(targets)) > _MOST_UNDEFINED:
            yield Flaw(
                "undefined",
                f"{share:.0%} of an output is NaN, overflows {self.workload.dtype} or hangs on a "
                "rounding or a repeated index, for inputs like the examples: scale them, or use a "
                "wider task.dtype",
            )
            return
        for operand, errors in zip(
            self.workload.results, self._errors(first, targets), strict=True
        ):
            if not errors.within(errors):
                complaint = errors.complaint(self.workload.shape(operand), errors)
                yield Flaw(
                    "disagrees",
                    f"the baseline disagrees with the float64 reference: `{operand.name}` "
                    + complaint.partition(". ")[0],
                )
                return
        yield from self._blind_spots()

    def ignored(self, operands: Sequence[Operand]) -> list[Flaw]:
        return [ignoring(operand.name) for operand in operands if self._ignores(operand)]

    def _ignores(self, operand: Operand) -> bool:
        """Whether the answer for other values of that input passes, in every distribution."""
        position, own = self.workload.inputs.index(operand), self.workload.own_distributions
        for distribution in (NORMAL,) * self._tries + DISTRIBUTIONS + own:
            inputs, other = self.draw(distribution), self.draw(distribution)
            answer = self._values([*inputs[:position], other[position], *inputs[position + 1 :]])
            if not all(each.within() for each in self._errors(answer, self.targets(inputs))):
                return False
        return True

    def _blind_spots(self) -> Iterator[Flaw]:
        workload, xp = self.workload, self._xp
        stale, halved = set(workload.outputs), set(workload.outputs)
        zeros = set(workload.outputs)
        for _ in range(self._tries):
            targets = self.targets(self.draw())
            answers = [
                (stale, self._values(self.draw())),
                (halved, [target.value * 0.9 for target in targets]),
                (zeros, [xp.zeros_like(target.value) for target in targets]),
            ]
            for fooled, answer in answers:
                judged = zip(workload.results, self._errors(answer, targets), strict=True)
                fooled -= {operand for operand, errors in judged if not errors.within()}
            if not (stale or halved):
                return
        for operand in workload.outputs:
            if operand in stale and (operand not in halved or self._is_zero(operand)):
                yield Flaw(
                    "constant",
                    f"`{operand.name}` hardly depends on the inputs, so one answer would always "
                    "pass: look for a step that cancels or saturates, or give other examples",
                )
            elif operand in halved:
                yield Flaw(
                    "tiny",
                    f"`{operand.name}` is so small beside what rounding does to it that "
                    f"{'zeros' if operand in zeros else 'an error of 10%'} would pass: scale the "
                    "examples, use a wider task.dtype, or look for terms that cancel",
                )

    def _is_zero(self, operand: Operand) -> bool:
        value = self._values(self.draw())[self.workload.results.index(operand)]
        return not self._xp.any(value != 0)

    def _values(self, inputs: Sequence[Any]) -> list[Array]:
        return [target.value for target in self.targets(inputs)]

    def _eager(self) -> Run:
        """Loaded anew, since the file itself may draw random values."""
        return baseline_run(Kernel.parse(EAGER, self.workload.own_baselines[0]), self.workload)

    def _errors(self, answer: list[Array], targets: list[Target]) -> list[Errors]:
        accounts = [Errors() for _ in targets]
        for account, got, target in zip(accounts, answer, targets, strict=True):
            account.add(self._xp, got, target)
        return accounts
