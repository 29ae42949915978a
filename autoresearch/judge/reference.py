"""A workload's float64 reference, a chunk at a time, and what it says of a call's results."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

from autoresearch.judge.comparator import Errors, Target
from autoresearch.task import CHUNK_ELEMENTS, Array, Operand, Scalar, Task

Chunk = tuple[slice | EllipsisType, list[Target]]


def chunked_operands(workload: Task) -> list[Operand]:
    first = workload.outputs[0].axes[:1]
    return [o for o in (*workload.array_inputs, *workload.outputs) if o.axes[:1] == first]


def arguments(workload: Task, arrays: Iterable[Array], scalars: Mapping[str, float]) -> list[Any]:
    """All those of a call on `arrays`."""
    each = iter(arrays)
    return [scalars[o.name] if isinstance(o, Scalar) else next(each) for o in workload.inputs]


@dataclass(frozen=True)
class Reference:
    xp: Any
    memory_bytes: int
    workload: Task
    scalars: Mapping[str, float]

    def chunks(self, inputs: list[Array]) -> Iterator[Chunk]:
        xp, workload = self.xp, self.workload

        def widened(operand: Operand, array: Array) -> Array:
            return array if operand.dtype else xp.astype(array, xp.float64)

        def targets(arrays: Iterable[Array]) -> list[Target]:
            expected = workload.reference(xp, *arguments(workload, arrays, self.scalars))
            return [Target.of(xp, output, workload.dtype) for output in expected]

        if not workload.outputs[0].axes:
            yield ..., targets(inputs)
            return
        chunked = chunked_operands(workload)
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
        outputs: list[Array],
        chunks: Callable[[], Iterable[Chunk]],
        library: Callable[[], list[Array]],
    ) -> str | None:
        """What is wrong with `outputs`. `library` gives the framework's own."""
        workload, errors = self.workload, self._errors(outputs, chunks())
        if all(account.within() for account in errors):
            return None
        # The library's own error can only widen the limits, so it is needed only now.
        allowances = self._errors(library(), chunks())
        for operand, account, allowance in zip(workload.results, errors, allowances, strict=True):
            if not account.within(allowance):
                return f"`{operand.name}` {account.complaint(workload.shape(operand), allowance)}"
        return None

    def _errors(self, outputs: list[Array], chunks: Iterable[Chunk]) -> list[Errors]:
        accounts = [Errors() for _ in outputs]
        for rows, targets in chunks:
            for account, output, target in zip(accounts, outputs, targets, strict=True):
                account.add(self.xp, output[rows], target, self.workload.dtype)
        return accounts
