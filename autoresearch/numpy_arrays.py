"""NumPy as the engine's `Arrays`, for any backend whose device shares the host's memory."""

import array_api_compat.numpy
import numpy as np

from autoresearch.backend import Layout
from autoresearch.task import Array


class NumpyArrays:
    xp = array_api_compat.numpy

    def __init__(self) -> None:
        np.seterr(all="ignore")

    def raw(self, size: int) -> Array:
        return np.empty(size, np.uint8)

    @staticmethod
    def typed(raw: Array, shape: tuple[int, ...], dtype: str) -> Array:
        if dtype == "bfloat16":
            import ml_dtypes  # Only now: it takes longer to load than the rest of a worker.

            return raw.view(ml_dtypes.bfloat16).reshape(shape)
        return raw.view(dtype).reshape(shape)

    def host(self, memory: memoryview) -> Array:
        return np.frombuffer(memory, np.uint8)

    def normal(self, count: int, seed: int) -> Array:
        return np.random.default_rng(seed).standard_normal(count, np.float32)

    def layout(self, value: object) -> Layout | None:
        if type(value) is not np.ndarray:
            return None
        return Layout(value.shape, value.dtype.name, value.ctypes.data)

    def wait(self) -> None:
        pass
