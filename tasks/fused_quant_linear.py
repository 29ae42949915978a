"""`fused_linear` on weights in MLX's affine formats:
`activation(h @ w.T + bias) * (h @ w_up.T + bias_up) + residual`, where `h = norm(x)`.

Each weight comes as the three arrays of `mx.quantize`, and stands for `scale * code + offset`.
Options switch each part on, and the inputs of a part that is off are left out. `gate` is the
second factor. `norm=rms` is `x / sqrt(mean(x * x) + eps) * norm_weight`, `rms_offset` has
`1 + norm_weight`, and `layer` is layer normalisation, where a row's mean may dwarf its spread.
`gelu` is the exact one. Every step may be rounded to the dtype, and so may a weight.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Self

from autoresearch.task import (
    CHUNK_ELEMENTS,
    Array,
    Expected,
    Operand,
    Option,
    Scalar,
    Sizes,
    Values,
)

from .fused_linear import ACTIVATIONS, FusedLinear
from .normed import NormedProducts, X
from .quant_formats import AFFINE
from .quant_matmul import QuantMatmul

_STORED = ("w", "scales", "offsets")


@dataclass(frozen=True, kw_only=True)
class FusedQuantLinear(NormedProducts):
    name = "fused_quant_linear"
    size_names = ("m", "n", "k")

    n: int
    activation: str = "none"
    gate: bool = False
    residual: bool = False
    format: str = "affine4"
    group_size: int = 64

    def __post_init__(self) -> None:
        self.require_choice("activation", ACTIVATIONS)
        self.require_choice("format", tuple(AFFINE))
        self._product()  # It checks the group's size.
        super().__post_init__()

    @property
    def multiples(self) -> dict[str, str]:
        return {"k": str(self.group_size)}

    @property
    def changed_options(self) -> dict[str, Option]:
        return {"format": self.format, **super().changed_options}

    @property
    def inputs(self) -> tuple[Operand | Scalar, ...]:
        parts = list(zip(_STORED, self._product().inputs[1:], strict=True))
        stored = (
            dataclasses.replace(operand, name=name + end)
            for end in ("", "_up")[: 1 + self.gate]
            for name, operand in parts
        )
        return (X, *stored, *self._dense().inputs[2 + self.gate :])

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return self._dense().outputs

    @property
    def flops(self) -> int:
        return self._dense().flops

    def generate(self, values: Values) -> tuple[Array | float, ...]:
        # As a layer is initialised, so that results stay near 1. Large ones overflow `exp`.
        gain = {"large": 32, "outliers": 1 / 8}.get(values.distribution, 8) / math.sqrt(self.k)
        stored = []
        for _ in range(1 + self.gate):
            _, w, scales, offsets = self._product().generate(values)
            scales *= gain
            offsets *= gain
            stored += [w, scales, offsets]
        others = [self._draw(values, each) for each in self.inputs[1 + len(stored) :]]
        return (self._draw(values, X), *stored, *others)

    def nudged(self, name: str, element: int | float) -> int | float:
        if (part := name.removesuffix("_up")) in _STORED:
            return self._product().nudged(part, element)
        return super().nudged(name, element)

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        dense, step = self._dense(), max(1, CHUNK_ELEMENTS // self.k)
        pieces: list[Expected] = []
        for start in range(0, self.n, step):
            named = {
                each.name: _columns(each, value, slice(start, start + step))
                for each, value in zip(self.inputs, inputs, strict=True)
            }
            for end in ("", "_up")[: 1 + self.gate]:
                stored = (named[name + end] for name in _STORED)
                codes, scales, offsets = self._product().unpacked(xp, *stored)
                weights = xp.astype(codes, xp.float64) * scales[..., None] + offsets[..., None]
                named["w" + end] = xp.reshape(weights, (-1, self.k))
            pieces += dense.reference(xp, *(named[each.name] for each in dense.inputs))
        value = xp.concat([piece.value for piece in pieces], axis=1)
        scale = xp.concat([piece.scale for piece in pieces], axis=1)
        return (Expected(value, scale, pieces[0].roundings),)

    def awkward_sizes(self) -> list[Sizes]:
        group = self.group_size
        shapes = [
            (3, 67, 3 * group),
            (1, 1, group),
            (1, 259, 9 * group),
            (8, 40, 17 * group),
            (2, 19, 16384 + group),
            (1, 70001, group),
            (37, 75, 5 * group),
        ]
        return [dict(zip(self.size_names, shape, strict=True)) for shape in shapes]

    def miniature(self) -> Self:
        return self.resized(self._product().miniature().sizes)

    def _dense(self) -> FusedLinear:
        shared: dict[str, Any] = self.sizes | self.options
        del shared["format"], shared["group_size"]
        return FusedLinear(dtype=self.dtype, **shared)

    def _product(self) -> QuantMatmul:
        sizes: dict[str, Any] = self.sizes
        return QuantMatmul(
            dtype=self.dtype, format=self.format, group_size=self.group_size, **sizes
        )


def _columns(operand: Operand | Scalar, value: Any, some: slice) -> Any:
    """What those columns of the output need of an input."""
    if isinstance(operand, Scalar) or "n" not in operand.axes:
        return value
    return value[(slice(None),) * operand.axes.index("n") + (some,)]
