"""RMS normalisation of each row: `x / sqrt(mean(x * x) + eps) * weight`."""

from dataclasses import dataclass
from typing import Any

from autoresearch.dtypes import DTYPES
from autoresearch.task import Array, Expected, Operand, Scalar, Values, roundings_of_sum

from .rows import RowTask, X


@dataclass(frozen=True, kw_only=True)
class RmsNorm(RowTask):
    name = "rmsnorm"

    @property
    def inputs(self) -> tuple[Operand | Scalar, ...]:
        return (X, Operand("weight", ("cols",)), Scalar("eps"))

    @property
    def flops(self) -> int:
        return 4 * self.rows * self.cols

    def generate(self, values: Values) -> tuple[Array | float, ...]:
        # Large values overflow float16 when squared; beside small ones, eps decides the result.
        x = values.array(self.shape(X), large=1000, small=1e-3)
        return x, values.array((self.cols,), large=4), values.scalar(1e-6, 2e-5, 1e-3)

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        x, weight, eps = inputs
        value = x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + eps) * weight
        # A kernel may round before it applies the weight, as Transformers' RMSNorm does.
        scale = xp.maximum(xp.abs(value), xp.abs(weight) * DTYPES[self.dtype].least_scale)
        return (Expected(value, scale, roundings_of_sum(self.cols)),)
