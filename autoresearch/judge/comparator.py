"""The numerical verdict: an output against its float64 reference, element by element.

Errors are counted in units: what one rounding to the dtype may cost at that element's own scale,
plus what float32 arithmetic may add in any order. A correctly rounded result is within half a unit.
"""

import math
from dataclasses import dataclass
from typing import Any

from autoresearch.dtypes import DTYPES
from autoresearch.task import Array, Expected

WORST_FLOOR = 4.0
OVERALL_FLOOR = 1.0
WORST_MULTIPLE = 3.0
OVERALL_MULTIPLE = 2.0
# An error this large is a fault in the library, and is no licence for a kernel.
_LIBRARY_FAULT = 64.0
_MOST_BIAS = 0.01
"""Coarse arithmetic may make larger errors than this, but they do not all lean one way."""
_OF_A_WHOLE = 1e-3
"""The unit of an integer, so that no allowance admits one that is off by one."""


@dataclass(frozen=True)
class Target:
    """Some rows of an output, as they should be."""

    value: Array
    unit: Array
    largest: float
    coarse: bool = False
    written: Array | None = None
    undefined: Array | None = None
    bias: float = 0.0

    @classmethod
    def of(cls, xp: Any, expected: Expected, dtype: str) -> "Target":
        masks = expected.written, expected.undefined
        if dtype not in DTYPES:
            value = xp.astype(expected.value, xp.float64)
            unit = xp.full_like(value, _OF_A_WHOLE) + expected.granted
            return cls(value, unit, math.inf, False, *masks)
        kind, single = DTYPES[dtype], DTYPES["float32"].epsilon
        relative = kind.epsilon + single * expected.roundings
        value = _saturated(xp, expected.value, kind.largest)
        absolute = single * expected.cancelled + expected.granted + kind.negligible
        coarse = not isinstance(expected.granted, float)
        unit = expected.scale * relative + absolute
        return cls(value, unit, kind.largest, coarse, *masks, expected.bias)


@dataclass
class Errors:
    """A running account of one output's errors, in units, over its chunks."""

    count: int = 0
    kept: int = 0
    """Of a mutable input's elements, those that a call must leave alone."""
    spoilt: int = 0
    spoilt_at: int = 0
    squares: float = 0.0
    worst: float = 0.0
    worst_at: int = 0
    worst_got: float = 0.0
    worst_wanted: float = 0.0
    beyond_floor: int = 0
    not_numbers: int = 0
    leaning: float = 0.0
    signal: float = 0.0
    """Sums, in units, of error times value and of value squared. Their ratio is the bias."""
    leeway: float = 0.0
    """The part of `leaning` that honest rounding may explain."""
    whole: bool = False

    def add(self, xp: Any, got: Array, target: Target) -> None:
        got = xp.reshape(xp.astype(got, xp.float64), (-1,))
        wanted = xp.reshape(target.value, (-1,))
        unit = xp.reshape(target.unit, (-1,))
        if target.undefined is not None:
            got = xp.where(xp.reshape(target.undefined, (-1,)), wanted, got)
        self.whole = target.largest == math.inf
        units = _saturated(xp, got, target.largest) - wanted
        units /= unit
        if target.written is not None:
            kept = ~xp.reshape(xp.broadcast_to(target.written, target.value.shape), (-1,))
            self._add_kept(xp, kept, got != wanted)
            units = xp.where(kept, 0.0, units)
        if target.coarse:
            self.leaning += float(xp.sum(units * (wanted / unit)))
            self.signal += (signal := float(xp.sum((wanted / unit) ** 2)))
            self.leeway += WORST_MULTIPLE * target.bias * signal
        units = xp.abs(units)
        worst = float(xp.max(units))
        if math.isnan(worst):
            differs = xp.isnan(got) != xp.isnan(wanted)
            self.not_numbers += int(xp.count_nonzero(differs))
            units[xp.isnan(units)] = 0.0
            units[differs] = math.inf
            worst = float(xp.max(units))
        if worst > self.worst:
            at = int(xp.argmax(units))
            self.worst, self.worst_at = worst, self.count + at
            self.worst_got, self.worst_wanted = float(got[at]), float(wanted[at])
        if worst > WORST_FLOOR:
            self.beyond_floor += int(xp.count_nonzero(units > WORST_FLOOR))
        self.squares += float(xp.sum(units * units))
        self.count += got.shape[0]

    @property
    def overall(self) -> float:
        return math.sqrt(self.squares / (self.count - self.kept))

    @property
    def biased(self) -> bool:
        """Beyond what the luck of a few elements explains."""
        luck = 5 * math.sqrt(self.signal)
        return abs(self.leaning) > _MOST_BIAS * self.signal + self.leeway + luck

    def within(self, library: "Errors | None" = None) -> bool:
        worst, overall = self._limits(library)
        close = self.worst <= worst and self.overall <= overall
        return close and not self.biased and not self.spoilt

    def complaint(self, shape: tuple[int, ...], library: "Errors | None") -> str:
        """Why errors that are not `within` the limits fail."""
        worst, overall = self._limits(library)
        if self.spoilt:
            first = list(_unravel(self.spoilt_at, shape))
            return f"changed in {self.spoilt} elements that it must keep, the first at {first}"
        where = list(_unravel(self.worst_at, shape)) or "it"
        example = f"{where} is {self.worst_got:.6g} and should be {self.worst_wanted:.6g}"
        if self.not_numbers:
            return (
                f"has NaN in {self.not_numbers} of {self.count} elements: {example}. Fresh memory "
                "and all that lies around the inputs is NaN, so look for elements never written, "
                "added to before being set, or read out of bounds; or for an overflow"
            )
        if self.whole:
            return f"is wrong in {self.beyond_floor} of {self.count} elements: {example}"
        if self.worst > worst:
            return (
                f"is off in {self.beyond_floor} of {self.count} elements: {example}, an error of "
                f"{self.worst:.3g} roundings where {worst:.3g} are allowed"
            )
        if self.biased:
            return f"is scaled by {1 + self.leaning / self.signal:.3f} throughout: {example}"
        return (
            f"is slightly off throughout, by {self.overall:.3g} roundings (RMS) where "
            f"{overall:.3g} are allowed: {example}. Look for a wrong factor, or for sums kept in "
            "too few bits"
        )

    def _add_kept(self, xp: Any, kept: Array, changed: Array) -> None:
        self.kept += int(xp.count_nonzero(kept))
        (spoilt,) = xp.nonzero(kept & changed)
        if spoilt.shape[0] and not self.spoilt:
            self.spoilt_at = self.count + int(spoilt[0])
        self.spoilt += spoilt.shape[0]

    def _limits(self, library: "Errors | None") -> tuple[float, float]:
        # The RMS of a few elements is little better than their maximum.
        overall = OVERALL_FLOOR * (1 + 3 / math.sqrt(self.count - self.kept))
        if library is None or library.worst > _LIBRARY_FAULT:
            return WORST_FLOOR, overall
        return (
            max(WORST_FLOOR, WORST_MULTIPLE * library.worst),
            max(overall, OVERALL_MULTIPLE * library.overall),
        )


def _saturated(xp: Any, values: Array, largest: float) -> Array:
    """Infinity and the largest finite number are neighbours: either is right at an overflow."""
    if float(xp.max(values)) <= largest and float(xp.min(values)) >= -largest:
        return values
    return xp.clip(values, -largest, largest)


def _unravel(index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
