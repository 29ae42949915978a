"""Layer normalisation of each row: `(x - mean) / sqrt(variance + eps) * weight + bias`.

A row's mean may be far larger than its spread, which `mean(x * x) - mean ** 2` does not survive.
"""

from dataclasses import dataclass
from typing import Any

from autoresearch.dtypes import DTYPES
from autoresearch.task import Array, Expected, Operand, Scalar, Values, roundings_of_sum

from .rows import RowTask, X


@dataclass(frozen=True, kw_only=True)
class LayerNorm(RowTask):
    name = "layernorm"
    own_distributions = ("shifted",)

    @property
    def inputs(self) -> tuple[Operand | Scalar, ...]:
        return (X, Operand("weight", ("cols",)), Operand("bias", ("cols",)), Scalar("eps"))

    @property
    def flops(self) -> int:
        return 7 * self.rows * self.cols

    def generate(self, values: Values) -> tuple[Array | float, ...]:
        # Large values overflow float16 when squared; beside small ones, eps decides the result.
        x = values.array(self.shape(X), large=1000, small=1e-3)
        if values.distribution == "shifted":
            x += 1000
        weight, bias = (values.array((self.cols,), large=4, small=small) for small in (1, 1 / 16))
        return x, weight, bias, values.scalar(1e-5, 2e-5, 1e-3)

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        x, weight, bias, eps = inputs
        centred = x - xp.mean(x, axis=-1, keepdims=True)
        spread = xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + eps)
        normed = centred / spread
        # A kernel may round before it applies the weight, and again before the bias.
        scale = (xp.abs(normed) + DTYPES[self.dtype].least_scale) * xp.abs(weight) + xp.abs(bias)
        roundings = roundings_of_sum(self.cols)
        mean_error = roundings * xp.mean(xp.abs(x), axis=-1, keepdims=True) / spread
        return (Expected(normed * weight + bias, scale, roundings, mean_error * xp.abs(weight)),)
