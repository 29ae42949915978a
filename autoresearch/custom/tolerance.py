"""The tolerance of an operation that nobody has analysed: how far rounding moves its result.

The float64 reference is computed again with random errors wherever a kernel may round. An
element may be off by what that does to it, or to its row and column.
"""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autoresearch.backend import Arrays
from autoresearch.custom.definition import Plain
from autoresearch.dtypes import BYTES, DTYPES
from autoresearch.operations import Jitter
from autoresearch.task import Array, Expected

_PAIRS = 8
_REACH = 4.0
"""Careful trials make errors this many times too large, to find every threshold within reach."""
_TYPICAL = 1.5
"""Normal errors are about this many times their geometric mean."""
_FEWEST_POOLED = 16

Evaluate = Callable[[Jitter | None], list[Array]]


@dataclass
class _Noise:
    arrays: Arrays
    seed: int
    gain: float

    def __call__(self, array: Array, relative: float, absolute: float = 0.0) -> Array:
        xp = self.arrays.xp
        self.seed += 1
        drawn = xp.reshape(self.arrays.normal(math.prod(array.shape), self.seed), array.shape)
        noise = xp.astype(drawn, xp.float64) * self.gain
        moved = array * (1 + noise * relative)
        return moved + noise * absolute * xp.sign(array) if absolute else moved


def expected(
    arrays: Arrays, evaluate: Evaluate, plain: Plain, *, careful: bool
) -> tuple[Expected, ...]:
    """One trial serves most results. Being `careful` also finds each element near a threshold."""
    outputs = [
        _Output(arrays.xp, value, output.dtype, chosen=plain.chooses)
        for value, output in zip(evaluate(None), plain.outputs, strict=True)
    ]
    for output, moved in zip(outputs, evaluate(_Noise(arrays, _seed(), 1)), strict=True):
        output.add(moved)
    for seed in (_seed() for _ in range(_PAIRS if careful else 0)):
        opposite = (evaluate(_Noise(arrays, seed, gain)) for gain in (_REACH, -_REACH))
        for output, up, down in zip(outputs, *opposite, strict=True):
            output.add_pair(up, down)
    return tuple(output.expected() for output in outputs)


def _seed() -> int:
    return secrets.randbits(62)


class _Output:
    def __init__(self, xp: Any, value: Array, dtype: str, *, chosen: bool) -> None:
        self._xp, self._whole = xp, dtype not in DTYPES
        self._is_index = self._whole and chosen and BYTES[dtype] > 2
        """Other integers are counts or quantised values, which rounding moves only so far."""
        self._shape = tuple(value.shape)
        self._value = self._as_rows(value)
        self._size = xp.where(xp.isfinite(self._value), xp.abs(self._value), 0.0)
        self._undefined = xp.isnan(self._value)
        self._worst = xp.zeros_like(self._value)
        self._typical = self._worst
        self._bias = 0.0

    def add(self, moved: Array) -> None:
        """The first trial, which serves alone for most results."""
        xp, error = self._xp, self._error(moved)
        self._worst = xp.abs(error)
        if not self._whole:
            relative = xp.where(self._size > 0, self._worst / self._size, 0.0)
            self._typical = xp.maximum(_pooled(xp, self._worst), _pooled(xp, relative) * self._size)
        self._add_bias(error)

    def add_pair(self, up: Array, down: Array) -> None:
        """What is opposite in the two grew with the errors. The rest is a jump: all counts."""
        xp, up, down = self._xp, self._error(up), self._error(down)
        smooth = (up - down) / (2 * _REACH)
        jump = xp.maximum(xp.abs(up), xp.abs(down)) if self._whole else xp.abs(up + down)
        self._worst = xp.maximum(self._worst, xp.maximum(xp.abs(smooth), jump))
        self._add_bias(smooth)

    def _error(self, moved: Array) -> Array:
        xp, moved = self._xp, self._as_rows(moved)
        error = xp.where(moved == self._value, 0.0, moved - self._value)
        # An index that rounding changes could be any; so could a value after an overflow.
        self._undefined |= error != 0 if self._is_index else ~xp.isfinite(error)
        return xp.where(self._undefined, 0.0, error)

    def _add_bias(self, error: Array) -> None:
        xp = self._xp
        # An error in something that all elements share, such as a divisor, scales them together.
        counts = (self._size > 0) & (self._typical > 0)
        weight = xp.where(counts, self._value / self._typical**2, 0.0)
        if signal := float(xp.sum(xp.abs(weight) * self._size)):
            self._bias = max(self._bias, abs(float(xp.sum(weight * error))) / signal)

    def expected(self) -> Expected:
        xp = self._xp
        value = xp.where(self._undefined, 0.0, self._value)
        granted = xp.maximum(self._typical, self._worst / 2)
        value, size, granted, undefined = (
            xp.reshape(each, self._shape) for each in (value, self._size, granted, self._undefined)
        )
        return Expected(value, size, 2.0, granted=granted, undefined=undefined, bias=self._bias)

    def _as_rows(self, array: Array) -> Array:
        xp = self._xp
        return xp.reshape(xp.astype(array, xp.float64), (-1, *(self._shape[-1:] or (1,))))


def _pooled(xp: Any, errors: Array) -> Array:
    """The typical error of each element's row and column, which a few huge ones do not sway."""
    moved = xp.astype(errors > 0, xp.float64)
    if not (count := float(xp.sum(moved))):
        return errors
    logs = xp.log(errors + (1 - moved))
    overall = float(xp.sum(logs)) / count
    pooled = xp.full_like(errors[:1, :1], overall)
    for axis in (0, 1):
        counts = xp.sum(moved, axis=axis, keepdims=True)
        own = xp.sum(logs, axis=axis, keepdims=True) / counts - overall
        pooled = pooled + xp.where(counts >= _FEWEST_POOLED, own, 0.0)
    # Where only a few jump, as at a threshold, the rest are owed nearly nothing.
    return xp.exp(pooled) * (_TYPICAL * count / math.prod(errors.shape))
