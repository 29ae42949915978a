"""What the fused tasks have in common: a norm before their work, and products of normed rows."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from autoresearch.dtypes import DTYPES
from autoresearch.task import (
    Array,
    Expected,
    Operand,
    Scalar,
    Sizes,
    Task,
    Values,
    roundings_of_sum,
)

from .layernorm import LayerNorm
from .rmsnorm import RmsNorm

RMS_NORMS = ("none", "rms", "rms_offset")
NORMS = (*RMS_NORMS, "layer")
X = Operand("x", ("m", "k"))


def normed(xp: Any, norm: str, dtype: str, x: Array, *parameters: Any) -> tuple[Array, Array]:
    """The norm over the last axis, and the scale of its errors."""
    if norm == "none":
        return x, xp.abs(x)
    weight, *rest = parameters
    task = (LayerNorm if norm == "layer" else RmsNorm)(rows=1, cols=x.shape[-1], dtype=dtype)
    (expected,) = task.reference(xp, x, weight + (norm == "rms_offset"), *rest)
    kind, single = DTYPES[dtype], DTYPES["float32"].epsilon
    cancelled = expected.cancelled * single / (kind.epsilon + single * expected.roundings)
    return expected.value, expected.scale + cancelled + kind.least_scale


@dataclass(frozen=True, kw_only=True)
class NormedProducts(Task, ABC):
    """The products' weights are the inputs whose names begin with `w`."""

    own_distributions = ("shifted",)
    random_limits: ClassVar[Sizes] = {"m": 20, "k": 2000}

    m: int
    k: int
    norm: str = "none"
    bias: bool = False

    def __post_init__(self) -> None:
        self.require_choice("norm", NORMS)
        super().__post_init__()

    @property
    def norm_inputs(self) -> tuple[Operand | Scalar, ...]:
        if self.norm == "none":
            return ()
        bias = [Operand("norm_bias", ("k",))] if self.norm == "layer" else []
        return (Operand("norm_weight", ("k",)), *bias, Scalar("eps"))

    @property
    @abstractmethod
    def inputs(self) -> tuple[Operand | Scalar, ...]: ...

    @property
    def flops(self) -> int:
        return 2 * self.m * sum(self.elements(o) for o in self.array_inputs if o.name[0] == "w")

    def generate(self, values: Values) -> tuple[Array | float, ...]:
        return tuple(self._draw(values, each) for each in self.inputs)

    def variants(self) -> list[Self]:
        return [self.with_option("norm", other) for other in NORMS if other != self.norm]

    def products(
        self, xp: Any, inputs: dict[str, Any], *layers: tuple[Array, Array | None]
    ) -> list[Expected]:
        """The normed `x` through each of `layers`, which are a `weight[n,k]` and its bias."""
        parameters = (inputs[each.name] for each in self.norm_inputs)
        x, x_scale = normed(xp, self.norm, self.dtype, inputs["x"], *parameters)
        found = []
        for weight, bias in layers:
            value, squares = x @ weight.T, (x_scale * x_scale) @ (weight * weight).T
            # The product may be rounded before the bias cancels it.
            scale = xp.maximum(xp.abs(value), xp.sqrt(squares))
            if bias is not None:
                value, scale = value + bias, scale + xp.abs(bias)
            found.append(Expected(value, scale, roundings_of_sum(2 * self.k)))
        return found

    def _draw(self, values: Values, operand: Operand | Scalar) -> Array:
        if isinstance(operand, Scalar):
            return values.scalar(1e-5, 2e-5, 1e-3)
        shape = self.shape(operand)
        if operand == X and self.norm == "none":
            # The wider formats get values that would not survive a detour through float16.
            return values.array(shape, large=4 if self.dtype == "float16" else 2**18, small=1 / 2)
        if operand == X:
            # Large values overflow float16 when squared; beside small ones, eps decides the result.
            x = values.array(shape, large=1000, small=1e-3)
            x += 1000 * (values.distribution == "shifted")
            return x
        if operand.name[0] != "w":
            return values.array(shape, large=4, small=1 / 2)
        # As a layer is initialised, so that results stay near 1. Large ones overflow `exp`.
        weight = values.array(shape, large=8)
        weight /= math.sqrt(self.k) * (64 if values.distribution == "outliers" else 1)
        return weight
