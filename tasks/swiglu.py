"""The gate of a SwiGLU layer, element by element: `silu(gate) * up`."""

from dataclasses import dataclass
from typing import Any

from autoresearch.dtypes import DTYPES
from autoresearch.task import Array, Expected, Operand, Values

from .rows import RowTask, X


@dataclass(frozen=True, kw_only=True)
class SwiGlu(RowTask):
    name = "swiglu"

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (Operand("gate", X.axes), Operand("up", X.axes))

    @property
    def flops(self) -> int:
        return 5 * self.rows * self.cols

    def generate(self, values: Values) -> tuple[Array, ...]:
        # Large gates overflow `exp`, on either side.
        gate = values.array(self.shape(X), large=60, small=1 / 64, sink=4)
        return gate, values.array(self.shape(X), large=8)

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        gate, up = inputs
        silu = gate / (1 + xp.exp(-gate))
        # A kernel may round before it multiplies, as the frameworks do.
        scale = (xp.abs(silu) + DTYPES[self.dtype].least_scale) * xp.abs(up)
        # Rounding an exponent changes the power in proportion to the exponent's size.
        return (Expected(silu * up, scale, 4 + xp.abs(gate)),)
