"""A linear layer with all that a decoder puts around it:
`activation(h @ w.T + bias) * (h @ w_up.T + bias_up) + residual`, where `h = norm(x)`.

Options switch each part on, and the inputs of a part that is off are left out. `gate` is the
second factor. `norm=rms` is `x / sqrt(mean(x * x) + eps) * norm_weight`, `rms_offset` has
`1 + norm_weight`, and `layer` is layer normalisation, where a row's mean may dwarf its spread.
`gelu` is the exact one. With `layout=plain` the weights are `[k,n]`. Every step may be rounded to
the dtype.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

from autoresearch.dtypes import DTYPES
from autoresearch.task import Array, Expected, Operand, Scalar, Sizes

from .normed import NormedProducts, X

ACTIVATIONS = ("none", "silu", "gelu", "gelu_tanh", "relu")
_LAYOUTS = ("linear", "plain")


@dataclass(frozen=True, kw_only=True)
class FusedLinear(NormedProducts):
    name = "fused_linear"
    size_names = ("m", "n", "k")

    n: int
    activation: str = "none"
    gate: bool = False
    residual: bool = False
    layout: str = "linear"

    def __post_init__(self) -> None:
        self.require_choice("activation", ACTIVATIONS)
        self.require_choice("layout", _LAYOUTS)
        super().__post_init__()

    @property
    def inputs(self) -> tuple[Operand | Scalar, ...]:
        axes = ("n", "k") if self.layout == "linear" else ("k", "n")
        return (
            X,
            *(Operand("w" + end, axes) for end in self._endings),
            *(Operand("bias" + end, ("n",)) for end in self._endings if self.bias),
            *([Operand("residual", ("m", "n"))] if self.residual else []),
            *self.norm_inputs,
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", ("m", "n")),)

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        named = {each.name: value for each, value in zip(self.inputs, inputs, strict=True)}
        turned = self.layout == "plain"
        layers = [
            (named["w" + end].T if turned else named["w" + end], named.get("bias" + end))
            for end in self._endings
        ]
        first, *second = self.products(xp, named, *layers)
        # No activation is much steeper than 1, so each passes on its argument's errors.
        value, scale = _activated(xp, self.activation, first.value), first.scale
        kind = DTYPES[self.dtype]
        for up in second:
            # Where both factors are near zero, the product of their errors remains.
            slip = 4 * (kind.epsilon + DTYPES["float32"].epsilon * up.roundings) * up.scale
            own = (scale + kind.least_scale) * (xp.abs(up.value) + slip)
            value, scale = value * up.value, xp.hypot(own, value * (up.scale + kind.least_scale))
        if self.residual:
            value, scale = value + named["residual"], scale + xp.abs(named["residual"])
        return (Expected(value, scale, first.roundings),)

    def awkward_sizes(self) -> list[Sizes]:
        shapes = [
            (3, 67, 45),
            (1, 1, 1),
            (1, 257, 136),
            (16, 40, 1056),
            (9, 19, 16424),
            (1, 70001, 24),
            (130, 135, 70),
        ]
        return [dict(zip(self.size_names, shape, strict=True)) for shape in shapes]

    def variants(self) -> list[Self]:
        other = next(layout for layout in _LAYOUTS if layout != self.layout)
        return [*super().variants(), self.with_option("layout", other)]

    def miniature(self) -> Self:
        n = min(self.n, 72)
        k = min(self.k, 2072 if n < 24 else 1056 if n < 48 else 264)
        return self.resized({"m": min(self.m, 17), "n": n, "k": k})

    @property
    def _endings(self) -> tuple[str, ...]:
        return ("", "_up") if self.gate else ("",)


def _activated(xp: Any, activation: str, x: Array) -> Array:
    match activation:
        case "silu":
            return x / (1 + xp.exp(-x))
        case "gelu":
            return x * (1 + _erf(xp, x / math.sqrt(2))) / 2
        case "gelu_tanh":
            return x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        case "relu":
            return xp.where(x < 0, 0.0, x)
    return x


def _erf(xp: Any, x: Array) -> Array:
    """The Array API has none. This series has terms of one sign, and past 6 the answer is 1."""
    x = xp.clip(x, -6, 6)
    total, twice_squared = 1.0, 2 * x * x
    for odd in range(201, 1, -2):
        total = 1 + total * twice_squared / odd
    return total * x * xp.exp(-x * x) * (2 / math.sqrt(math.pi))
