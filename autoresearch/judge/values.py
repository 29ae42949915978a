"""The judge's random inputs."""

import math
import secrets
from dataclasses import dataclass

from autoresearch.backend import Arrays
from autoresearch.dtypes import DTYPES
from autoresearch.task import Array

NORMAL = "normal"
DISTRIBUTIONS = (NORMAL, "large", "small", "negative", "outliers")

_CHUNK = 1 << 24
_OUTLIER = 64.0


@dataclass(frozen=True)
class SecretValues:
    """Every draw has a fresh seed from the operating system, which is stored nowhere."""

    arrays: Arrays
    dtype: str
    distribution: str

    def array(
        self, shape: tuple[int, ...], *, large: float = 1, small: float = 1, sink: float = 0
    ) -> Array:
        count = math.prod(shape)
        raw = self.arrays.raw(count * DTYPES[self.dtype].bytes)
        flat = self.arrays.typed(raw, (count,), self.dtype)
        for start in range(0, count, _CHUNK):
            values = self._normal(min(_CHUNK, count - start))
            match self.distribution:
                case "large":
                    values *= large
                case "small":
                    values *= small
                case "negative":
                    values = -abs(values) - sink
                case "outliers":
                    rare = abs(self._normal(values.shape[0])) > 2.9
                    values[rare] = self.arrays.xp.sign(values[rare]) * _OUTLIER
            flat[start : start + _CHUNK] = values
        return self.arrays.xp.reshape(flat, shape)

    def scalar(self, usual: float, low: float, high: float) -> float:
        if self.distribution == NORMAL:
            return usual
        return math.exp(secrets.SystemRandom().uniform(math.log(low), math.log(high)))

    def _normal(self, count: int) -> Array:
        return self.arrays.normal(count, secrets.randbits(63))
