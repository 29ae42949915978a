"""What the tasks that work on each row of `x[rows,cols]` have in common."""

from abc import ABC
from dataclasses import dataclass
from typing import Self

from autoresearch.task import Operand, Sizes, Task

X = Operand("x", ("rows", "cols"))


@dataclass(frozen=True, kw_only=True)
class RowTask(Task, ABC):
    size_names = ("rows", "cols")

    rows: int
    cols: int

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", X.axes),)

    def awkward_sizes(self) -> list[Sizes]:
        shapes = [(33, 781), (1, 1), (5, 7), (1, 4097), (7, 50257), (4, 393216), (151936, 24)]
        return [{"rows": rows, "cols": cols} for rows, cols in shapes]

    def miniature(self) -> Self:
        return self.resized({"rows": min(self.rows, 33, max(2, 2**17 // self.cols))})
