"""The judge's random inputs."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autoresearch.backend import Arrays
from autoresearch.dtypes import BYTES
from autoresearch.task import CHUNK_ELEMENTS, Array

NORMAL = "normal"
DISTRIBUTIONS = (NORMAL, "large", "small", "negative", "outliers")

_OUTLIER = 64.0


@dataclass(frozen=True)
class SecretValues:
    """Every draw has a fresh seed from the operating system, which is stored nowhere."""

    arrays: Arrays
    dtype: str
    distribution: str

    @property
    def xp(self) -> Any:
        return self.arrays.xp

    def array(
        self,
        shape: tuple[int, ...],
        *,
        large: float = 1,
        small: float = 1,
        sink: float = 0,
        dtype: str | None = None,
    ) -> Array:
        def draw(count: int) -> Array:
            values = self._normal(count)
            match self.distribution.split()[-1]:
                case "large":
                    values *= large
                case "small":
                    values *= small
                case "negative":
                    values = -abs(values) - sink
                case "outliers":
                    rare = abs(self._normal(count)) > 2.9
                    values[rare] = self.xp.sign(values[rare]) * _OUTLIER
            return values

        return self._filled(shape, dtype or self.dtype, draw)

    def integers(self, shape: tuple[int, ...], low: int, high: int, dtype: str = "int64") -> Array:
        def draw(count: int) -> Array:
            # The angle of a pair of normal values is uniform.
            pair = (self.xp.astype(self._normal(count), self.xp.float64) for _ in range(2))
            turns = self.xp.atan2(*pair) / math.tau + 0.5
            return low + self.xp.floor(turns * (high - low + 1)) % (high - low + 1)

        return self._filled(shape, dtype, draw)

    def scalar(self, usual: float, low: float, high: float) -> float:
        # A task's own distributions also go through the timed batch, whose scalars are fixed.
        if self.distribution not in DISTRIBUTIONS[1:]:
            return usual
        return math.exp(secrets.SystemRandom().uniform(math.log(low), math.log(high)))

    def stored(self, array: Array, dtype: str) -> Array:
        shape = tuple(array.shape)
        result = self.arrays.typed(self.arrays.raw(math.prod(shape) * BYTES[dtype]), shape, dtype)
        result[...] = array
        return result

    def _filled(self, shape: tuple[int, ...], dtype: str, draw: Callable[[int], Array]) -> Array:
        count = math.prod(shape)
        flat = self.arrays.typed(self.arrays.raw(count * BYTES[dtype]), (count,), dtype)
        for start in range(0, count, CHUNK_ELEMENTS):
            flat[start : start + CHUNK_ELEMENTS] = draw(min(CHUNK_ELEMENTS, count - start))
        return self.xp.reshape(flat, shape)

    def _normal(self, count: int) -> Array:
        return self.arrays.normal(count, secrets.randbits(63))
