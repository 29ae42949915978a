"""A residual connection and the norm after it: with `total = x + residual`, returns
`total / sqrt(mean(total * total) + eps) * weight` and `total`.

The norm may be taken of the sum before or after it is rounded to the dtype.
"""

from dataclasses import dataclass
from typing import Any

from autoresearch.task import Array, Expected, Operand, Scalar, Values

from .rmsnorm import RmsNorm
from .rows import X


@dataclass(frozen=True, kw_only=True)
class AddRmsNorm(RmsNorm):
    name = "add_rmsnorm"

    @property
    def inputs(self) -> tuple[Operand | Scalar, ...]:
        return (X, Operand("residual", X.axes), *super().inputs[1:])

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (*super().outputs, Operand("total", X.axes))

    @property
    def flops(self) -> int:
        return 5 * self.rows * self.cols

    def generate(self, values: Values) -> tuple[Array | float, ...]:
        return (values.array(self.shape(X), large=1000, small=1e-3), *super().generate(values))

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        x, residual, weight, eps = inputs
        total = x + residual
        return (*super().reference(xp, total, weight, eps), Expected(total, xp.abs(total), 1))
