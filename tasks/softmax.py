"""Softmax over the last axis of `x[rows,cols]`. Elements may be `-inf`, but not a whole row."""

from dataclasses import dataclass
from typing import Any

from autoresearch.task import Array, Expected, Operand, Values, roundings_of_sum

from .rows import RowTask, X, mask_tiles


@dataclass(frozen=True, kw_only=True)
class Softmax(RowTask):
    name = "softmax"
    own_distributions = ("masked",)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (X,)

    @property
    def flops(self) -> int:
        return 5 * self.rows * self.cols

    def generate(self, values: Values) -> tuple[Array, ...]:
        x = values.array(self.shape(X), large=60, small=1 / 8, sink=120)
        if values.distribution == "masked":
            mask_tiles(x)
        return (x,)

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        (x,) = inputs
        top = xp.max(x, axis=-1, keepdims=True)
        powers = xp.exp(x - top)
        value = powers / xp.sum(powers, axis=-1, keepdims=True)
        # Rounding an exponent changes the power in proportion to the exponent's size.
        exponents = xp.abs(xp.maximum(x, top - 100)) + xp.abs(top)
        return (Expected(value, value, exponents + roundings_of_sum(self.cols)),)
