"""A chart's axis: where a value lies on it, and its ticks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

_MOST_TICKS = 6
_TINY = 1e-12


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    logarithmic: bool = False
    suffix: str = ""

    @classmethod
    def around(cls, values: Iterable[float], *, logarithmic: bool, suffix: str = "") -> Self:
        """With a margin at each end."""
        known = [max(value, _TINY) for value in values] or [1.0]
        low, high = min(known), max(known)
        if logarithmic:
            margin = max(1.25, (high / low) ** 0.06)
            return cls(low / margin, high * margin, True, suffix)
        margin = max(0.08 * (high - low), 0.01 * high)
        return cls(max(0, low - margin), high + margin, False, suffix)

    def place(self, value: float) -> float:
        """In percent of the axis, and never off it."""
        scale = math.log if self.logarithmic else float
        low, high = scale(self.low), scale(self.high)
        return round(100 * (scale(min(max(value, self.low), self.high)) - low) / (high - low), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The place and the text of each."""
        values = self._powers() if self.logarithmic else []
        values = values if len(values) > 1 else self._multiples()
        return [(self.place(value), f"{value:,g}{self.suffix}") for value in values]

    def _multiples(self) -> list[float]:
        least = (self.high - self.low) / (_MOST_TICKS - 0.5)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [count * step for count in counts]

    def _powers(self) -> list[float]:
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for digits in ((1, 2, 5), (1, 3), (1,)):
            every = (digit * 10.0**power for power in powers for digit in digits)
            if len(values := [v for v in every if self.low <= v <= self.high]) <= _MOST_TICKS:
                break
        return values[:: math.ceil(len(values) / _MOST_TICKS) or 1]
