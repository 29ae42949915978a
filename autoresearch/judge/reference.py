"""A workload's float64 reference, a chunk at a time, and what it says of a call's results."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

from autoresearch.dtypes import DTYPES
from autoresearch.judge.comparator import Errors, Target
from autoresearch.task import CHUNK_ELEMENTS, Array, Operand, Task

Chunk = tuple[slice | EllipsisType, list[Target]]


@dataclass(frozen=True)
class Reference:
    xp: Any
    memory_bytes: int
    workload: Task
    scalars: Mapping[str, float]

    def chunks(self, inputs: list[Array], *, careful: bool = False) -> Iterator[Chunk]:
        xp, workload = self.xp, self.workload
        reference = workload.careful_reference if careful else workload.reference

        def widened(operand: Operand, array: Array) -> Array:
            return xp.astype(array, xp.float64) if workload.dtype_of(operand) in DTYPES else array

        def targets(arrays: Iterable[Array]) -> list[Target]:
            expected = reference(xp, *workload.arguments(arrays, self.scalars))
            dtypes = map(workload.dtype_of, workload.results)
            return [Target.of(xp, *pair) for pair in zip(expected, dtypes, strict=True)]

        if not (chunked := workload.chunked):
            yield ..., targets(inputs)
            return
        elements = min(CHUNK_ELEMENTS, self.memory_bytes // 1024)
        step = max(1, elements // max(math.prod(workload.shape(o)[1:]) for o in chunked))
        whole = [
            (operand, array if operand in chunked else widened(operand, array))
            for operand, array in zip(workload.array_inputs, inputs, strict=True)
        ]
        for start in range(0, workload.shape(workload.outputs[0])[0], step):
            rows = slice(start, start + step)
            yield rows, targets(widened(o, x[rows]) if o in chunked else x for o, x in whole)

    def complaint(
        self,
        inputs: list[Array],
        outputs: list[Array],
        library: Callable[[], list[Array] | None],
        ready: Iterable[Chunk] = (),
    ) -> str | None:
        """What is wrong with `outputs`. `library` gives the framework's own, if it has any.

        `ready` are the chunks for these inputs, if they were kept.
        """
        workload, (errors,) = self.workload, self._errors([outputs], ready or self.chunks(inputs))
        if all(account.within() for account in errors):
            return None
        # These two can only widen the limits, so they are needed only now.
        answers = [outputs, *filter(None, [library()])]
        errors, *allowances = self._errors(answers, self.chunks(inputs, careful=True))
        for at, (operand, account) in enumerate(zip(workload.results, errors, strict=True)):
            allowance = allowances[0][at] if allowances else None
            if not account.within(allowance):
                return f"`{operand.name}` {account.complaint(workload.shape(operand), allowance)}"
        return None

    def _errors(self, answers: list[list[Array]], chunks: Iterable[Chunk]) -> list[list[Errors]]:
        found = [[Errors() for _ in outputs] for outputs in answers]
        for rows, targets in chunks:
            for accounts, outputs in zip(found, answers, strict=True):
                for account, output, target in zip(accounts, outputs, targets, strict=True):
                    account.add(self.xp, output[rows], target)
        return found
