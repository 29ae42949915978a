"""Product with quantised weights: `x[m,k] @ dequantised(w).T`, in the dtype of `x`.

In GGUF's formats each row of `w` is blocks as the file stores them, and need not be a multiple of
16 bytes. In MLX's affine ones, `w`, `scales` and `biases` are as `mx.quantize` gives them.
Unless `strict=true`, a kernel may use float16 arithmetic, and round `x` to 8 bits in blocks of 32
with a scale each. Activations may be thousands, or in float32 far outside float16's range.
"""

import math
import secrets
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from autoresearch.errors import UsageError
from autoresearch.task import (
    CHUNK_ELEMENTS,
    Array,
    Expected,
    Operand,
    Option,
    Sizes,
    Task,
    Tolerance,
    Values,
    roundings_of_sum,
)

from .quant_formats import AFFINE, GGUF, Unpacked, canonical_format, confirm, fields

# GeForce cards multiply 8-bit integers four times as fast as float16 with float32 sums.
_GGML = Tolerance("ggml", "float16 arithmetic, and activations in 8-bit blocks of 32", headroom=4)
_STRICT = Tolerance("strict", "only rounding to the dtype, with sums in float32")
_COARSEST = 2.0**-6
"""Of a result, what 16-bit arithmetic is granted even where 8 bits happen to be exact."""
_GROUP_SIZES = (32, 64, 128)
_RUN = 32
"""The activations that may share one 8-bit scale."""
_SPIKE = 3000.0
# As in trained models. The K formats' float16 fields are then often subnormal, as they are there.
_LARGEST_WEIGHT = 0.25


class _Sums(NamedTuple):
    """The product, and for each of its elements some roots of sums of squares."""

    value: Array
    terms: Array
    parts: Array
    """Of the terms of a kernel that multiplies by the bare codes, and adds the offsets apart."""
    groups: Array
    """Of what each group's mean weight adds. A running sum wanders this far."""
    noise: Array
    """Of the errors that 8-bit activations bring, however the offsets are added."""


@dataclass(frozen=True, kw_only=True)
class QuantMatmul(Task):
    name = "quant_matmul"
    size_names = ("m", "n", "k")
    random_limits: ClassVar[Sizes] = {"m": 80, "k": 3000}
    own_distributions = ("spiked", "one block")
    judge_options = ("strict",)

    m: int
    n: int
    k: int
    format: str = "q4_k"
    strict: bool = False
    group_size: int = 64

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", canonical_format(self.format))
        if self.format in GGUF and self.group_size != QuantMatmul.group_size:
            raise UsageError(f"task.group_size is for {' and '.join(AFFINE)}, not {self.format}")
        if self.group_size not in _GROUP_SIZES:
            raise UsageError(f"task.group_size={self.group_size} must be one of {_GROUP_SIZES}")
        super().__post_init__()

    @property
    def block(self) -> int:
        return GGUF[self.format].weights if self.format in GGUF else self.group_size

    @property
    def bits(self) -> int:
        return GGUF[self.format].bits if self.format in GGUF else AFFINE[self.format]

    @property
    def multiples(self) -> dict[str, str]:
        return {"k": str(self.block)}

    @property
    def changed_options(self) -> dict[str, Option]:
        return {"format": self.format, **super().changed_options}

    @property
    def tolerance(self) -> Tolerance:
        return _STRICT if self.strict else _GGML

    @property
    def ceiling_dtype(self) -> str:
        return "float16" if self.dtype == "float32" else self.dtype

    @property
    def inputs(self) -> tuple[Operand, ...]:
        x, blocks = Operand("x", ("m", "k")), f"k // {self.block}"
        if self.format in GGUF:
            return x, Operand("w", ("n", f"{blocks} * {GGUF[self.format].bytes}"), "uint8")
        w = Operand("w", ("n", f"k // {32 // self.bits}"), "uint32")
        return x, w, Operand("scales", ("n", blocks)), Operand("biases", ("n", blocks))

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", ("m", "n")),)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def generate(self, values: Values) -> tuple[Array, ...]:
        xp, count = values.xp, self.bytes_of(self.inputs[1])
        words = values.integers((-(-count // 4),), -(2**31), 2**31 - 1, "int32")
        w, x = xp.reshape(words.view(xp.uint8)[:count], (self.n, -1)), self._activations(values)
        shape = (self.n, self.k // self.block)
        if self.format in AFFINE:
            scales, biases = (_factors(values, shape, most) for most in (2**self.bits - 1, 1))
            return x, w.view(xp.uint32), xp.astype(scales, x.dtype), xp.astype(biases, x.dtype)
        blocks = xp.reshape(w, (*shape, -1))
        for start, most in GGUF[self.format].halves.items():
            halves = xp.astype(_factors(values, (*shape, 1), most), xp.float16)
            blocks[..., start : start + 2] = halves.view(xp.uint8)
        return x, w

    def _activations(self, values: Values) -> Array:
        large = 2**8 if self.dtype == "float16" else 2**18
        x = values.array((self.m, self.k), large=large, small=1 / large)
        if values.distribution in self.own_distributions:
            xp, runs = values.xp, self.k // _RUN
            # Half are in the last run, where a loop that stops early shows.
            chosen = xp.clip(values.integers((self.m, 1), 0, 2 * runs - 1), 0, runs - 1)
            inside = xp.arange(self.k, device=x.device) // _RUN == chosen
            if values.distribution == "spiked":
                x[inside] = _SPIKE
            else:
                x[~inside] = 0
        return x

    def nudged(self, name: str, element: int | float) -> int | float:
        if name == "w":  # In a float16 field this is the sign or a low bit, never the exponent.
            return int(element) ^ 128
        return super().nudged(name, element) if name == "x" else -2 * element

    def unpacked(self, xp: Any, w: Array, *affine: Array) -> Unpacked:
        """For some rows: codes[rows,groups,length], scales[rows,groups] and offsets."""
        if self.format in GGUF:
            layout = GGUF[self.format]
            codes, scales, offsets = layout.unpack(xp, xp.reshape(w, (-1, layout.bytes)))
        else:
            codes, (scales, offsets) = fields(xp, w.view(xp.uint8), self.bits, axis=-1), affine
        scales, offsets = (xp.reshape(each, (w.shape[0], -1)) for each in (scales, offsets))
        return xp.reshape(codes, (*scales.shape, -1)), scales, offsets

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        x, *stored = inputs
        step = max(1, CHUNK_ELEMENTS // self.k)
        pieces = [
            self._sums(xp, x, *(array[start : start + step] for array in stored))
            for start in range(0, self.n, step)
        ]
        sums = _Sums(*(xp.concat(each, axis=1) for each in zip(*pieces, strict=True)))
        scale, roundings = xp.maximum(xp.abs(sums.value), sums.terms), roundings_of_sum(self.k)
        coarse = _COARSEST * xp.maximum(scale, sums.groups)
        luck = _shared_luck(xp, x)
        granted = 0.0 if self.strict else xp.maximum(_deviations(luck) * sums.noise, coarse)
        cancelled = roundings * sums.parts
        return (Expected(sums.value, scale, roundings, cancelled, granted, bias=_bias(xp, luck)),)

    def _sums(self, xp: Any, x: Array, *stored: Array) -> _Sums:
        """For some rows of weights."""
        codes, scales, offsets = self.unpacked(xp, *stored)
        weights = xp.astype(codes, xp.float64)
        weights *= scales[..., None]
        weights += offsets[..., None]
        weights = xp.reshape(weights, (-1, self.k))
        if self.format in GGUF:
            row = secrets.randbelow(weights.shape[0])
            confirm(self.format, stored[0][row], weights[row])
        value = x @ weights.T
        weights *= weights
        # The mean square, over all codes, of `scale * code` or of the weight if that is more.
        span = scales * 2**self.bits
        squares = span * span / 3 + xp.clip(offsets * (span + offsets), 0, None)
        errors = _steps(xp, x)[..., None] ** 2 / 12

        def by_group(values: Array) -> Array:
            return xp.sum(xp.reshape(values, (len(x), scales.shape[1], -1)), axis=2)

        return _Sums(
            value,
            terms=xp.sqrt((x * x) @ weights.T),
            parts=xp.sqrt(by_group(x * x) @ squares.T),
            groups=xp.sqrt(by_group(x) ** 2 @ ((offsets + span / 2) ** 2).T),
            noise=xp.sqrt(by_group(xp.broadcast_to(errors, (*errors.shape[:2], _RUN))) @ squares.T),
        )

    def awkward_sizes(self) -> list[Sizes]:
        block = self.block
        shapes = [
            (3, 67, 3 * block),
            (1, 1, block),
            (1, 259, 576),
            (8, 131, 9 * block),
            (2, 19, 28672 + block),
            (1, 151936, 256),
            (37, 75, 5 * block),
            (530, 270, 1280),
            (70001, 9, block),
        ]
        return [self.valid(dict(zip(self.size_names, shape, strict=True))) for shape in shapes]

    def miniature(self) -> Self:
        # Kernels for a few tokens take a few rows a program, and the others tiles.
        m, n = min(self.m, 72), min(self.n, 35 if self.m <= 8 else 72)
        k = min(self.k, (4096 if m * n < 64 else 512) + self.block)
        return self.resized({"m": m, "n": n, "k": k})


def _factors(values: Values, shape: tuple[int, ...], most: int) -> Array:
    """Of both signs and over three octaves, for integers up to `most` to multiply."""
    xp, steps = values.xp, 1 << 16
    drawn = (xp.astype(values.integers(shape, -steps, steps - 1), xp.float64) + 0.5) / steps
    return xp.sign(drawn) * 0.125 ** xp.abs(drawn) * (_LARGEST_WEIGHT / most)


def _steps(xp: Any, x: Array) -> Array:
    """The gap between 8-bit values, in each run of each row."""
    return xp.max(xp.abs(xp.reshape(x, (x.shape[0], -1, _RUN))), axis=-1) / 127


def _shared_luck(xp: Any, x: Array) -> Array:
    """For each row of `x`, one over the root of how many runs decide it.

    All its outputs share those runs' errors, so averaging over outputs does not help.
    """
    squares = _steps(xp, x) ** 2
    total = xp.clip(xp.sum(squares, axis=1, keepdims=True), math.ulp(0), None)
    return xp.sqrt(xp.sum((squares / total) ** 2, axis=1, keepdims=True))


def _deviations(luck: Array) -> Array:
    """How many standard deviations of 8-bit noise make a unit.

    In a long row about two, which is ggml's normalised squared error of 5e-4.
    """
    return 1.75 + 3.25 * luck


def _bias(xp: Any, luck: Array) -> float:
    """For `Expected.bias`. The errors of 64 runs or more, in all rows, cancel well enough.

    Through the weights' offsets, those of one run scale every output alike, by 0.5% (RMS).
    """
    overall = math.sqrt(float(xp.sum(luck * luck))) / luck.shape[0]
    return 0.015 * max(0.0, overall - 1 / math.sqrt(64))
