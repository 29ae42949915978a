"""A transformer's feed-forward layer: `(silu(x @ w_gate.T) * (x @ w_up.T)) @ w_down.T`.

The hidden activations may be rounded to the dtype, before and after the gate.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

from autoresearch.dtypes import DTYPES
from autoresearch.task import (
    CHUNK_ELEMENTS,
    Array,
    Expected,
    Operand,
    Sizes,
    Task,
    Values,
    roundings_of_sum,
)


@dataclass(frozen=True, kw_only=True)
class SwiGluMlp(Task):
    name = "swiglu_mlp"
    size_names = ("m", "dim", "hidden")

    m: int
    dim: int
    hidden: int

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (
            Operand("x", ("m", "dim")),
            Operand("w_gate", ("hidden", "dim")),
            Operand("w_up", ("hidden", "dim")),
            Operand("w_down", ("dim", "hidden")),
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", ("m", "dim")),)

    @property
    def flops(self) -> int:
        return 6 * self.m * self.dim * self.hidden

    def generate(self, values: Values) -> tuple[Array, ...]:
        # Large gates overflow `exp`. Only the wider formats get activations beyond float16.
        scales = (8, 4, 1 / 4 if self.dtype == "float16" else 2**12, 1)
        x, *weights = (
            values.array(self.shape(operand), large=large, small=1 / 2)
            for operand, large in zip(self.inputs, scales, strict=True)
        )
        for weight in weights:  # As a layer is initialised, so that activations stay near 1.
            root = math.sqrt(weight.shape[1])
            # Terms of one sign add up without cancelling, and outliers multiply.
            weight /= root * {"negative": math.sqrt(root), "outliers": 64}.get(
                values.distribution, 1
            )
        return (x, *weights)

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        x, w_gate, w_up, w_down = inputs
        value, squares = xp.zeros_like(x), xp.zeros_like(x)
        step = max(1, CHUNK_ELEMENTS // max(x.shape))
        for start in range(0, self.hidden, step):
            part = slice(start, start + step)
            activations, variances = self._activations(xp, x, w_gate[part], w_up[part])
            down = w_down[:, part].T
            value += activations @ down
            squares += variances @ (down * down)
        scale = xp.maximum(xp.abs(value), xp.sqrt(squares))
        return (Expected(value, scale, roundings_of_sum(self.hidden + 2 * self.dim)),)

    def awkward_sizes(self) -> list[Sizes]:
        shapes = [
            (33, 45, 67),
            (1, 1, 1),
            (1, 130, 257),
            (259, 70, 1),
            (130, 1, 135),
            (17, 19, 16411),
            (5, 4107, 24),
            (530, 272, 1100),
            (70001, 24, 9),
        ]
        return [dict(zip(self.size_names, shape, strict=True)) for shape in shapes]

    def miniature(self) -> Self:
        m = min(self.m, 72)
        dim = min(self.dim, 1035 if m * self.hidden < 256 else 136)
        hidden = min(self.hidden, 2059 if m * dim < 512 else 200)
        return self.resized({"m": m, "dim": dim, "hidden": hidden})

    def _activations(self, xp: Any, x: Array, w_gate: Array, w_up: Array) -> tuple[Array, Array]:
        """Some hidden activations, and the square of the scale of each one's errors."""
        kind = DTYPES[self.dtype]
        gate, up = x @ w_gate.T, x @ w_up.T
        sigmoid = 1 / (1 + xp.exp(-gate))
        silu = gate * sigmoid
        slope = sigmoid + silu * (1 - sigmoid)
        # Where a sum's terms cancel, float32's errors follow their size and not its own.
        share = DTYPES["float32"].epsilon * roundings_of_sum(self.dim) / kind.epsilon
        row_terms = xp.mean(x * x, axis=-1, keepdims=True) * min(1, share) ** 2
        gate_squares = gate * gate + row_terms * xp.sum(w_gate * w_gate, axis=-1)
        up_squares = up * up + row_terms * xp.sum(w_up * w_up, axis=-1)
        floor = kind.least_scale**2
        variances = (silu * silu + floor) * (up_squares + floor) + (slope * up) ** 2 * gate_squares
        return silu * up, variances + floor
