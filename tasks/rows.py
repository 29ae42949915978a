"""What the tasks that work on each row of `x[rows,cols]` have in common."""

import math
from abc import ABC
from dataclasses import dataclass
from typing import Self

from autoresearch.task import Array, Operand, Sizes, Task, Values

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


def mask_tiles(x: Array) -> None:
    """Put whole tiles of -inf in each row, as attention masks do, but never a whole row."""
    middle = x.shape[1] // 2
    x[0::3, :-1] = -math.inf
    x[1::3, :middle] = -math.inf
    x[2::3, middle + 1 :] = -math.inf


def telling_places(values: Values, count: int, length: int) -> Array:
    """Indices into an axis: mostly random, but often the last or the first, which get lost."""
    places = values.integers((count,), 0, length - 1)
    places[0::4] = length - 1
    places[2::8] = 0
    return places
