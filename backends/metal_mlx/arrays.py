"""The engine's arrays are NumPy's. In unified memory, they and MLX's can be the same bytes."""

from typing import Any

import mlx.core as mx
import numpy as np

from autoresearch.backend import Inputs
from autoresearch.judge.guards import POISON
from autoresearch.numpy_arrays import NumpyArrays
from autoresearch.task import Array


class UnifiedArrays(NumpyArrays):
    """Allocates through MLX, so that new values reach the GPU with no upload."""

    def raw(self, size: int) -> Array:
        # An axis of MLX counts to 2**31, so words reach further than bytes. Pairs hold an int64.
        return bytes_of(mx.zeros((size // 8 * 2 + 2,), mx.uint32))[:size]


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def dtype_named(name: str) -> mx.Dtype:
    return mx.bool_ if name == "bool" else getattr(mx, name)


def bytes_of(array: mx.array) -> Array:
    """A writable view of a contiguous array, which this evaluates."""
    mx.eval(array)  # The buffer protocol would too, but an error there ends the process.
    return np.frombuffer(_buffer(array), np.uint8)


def poison(array: mx.array) -> None:
    if _buffer(array).c_contiguous:  # A launch's outputs always are.
        bytes_of(array)[...] = POISON


def to_numpy(array: mx.array) -> Array:
    mx.eval(array)
    if not _buffer(array).c_contiguous:
        array = mx.contiguous(array)
    return NumpyArrays.typed(bytes_of(array), tuple(array.shape), dtype_name(array.dtype))


def to_mlx(inputs: Inputs) -> list[Any]:
    """Evaluated views of those arrays that MLX allocated, and copies of the others."""
    converted = [_to_mlx(value) if isinstance(value, np.ndarray) else value for value in inputs]
    mx.eval(converted)
    return converted


def _to_mlx(array: Array) -> mx.array:
    dtype = dtype_named(array.dtype.name)
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not (isinstance(owner, memoryview) and isinstance(owner.obj, mx.array)):
        return mx.array(np.ascontiguousarray(array).view(f"u{array.itemsize}")).view(dtype)
    start = (array.ctypes.data - bytes_of(owner.obj).ctypes.data) // array.itemsize
    # None of these copies. Nor can MLX write a result over the view, while its owner lives.
    return owner.obj.view(dtype)[start : start + array.size].reshape(array.shape)


def _buffer(array: Any) -> memoryview:
    return memoryview(array)
