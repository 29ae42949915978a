"""MLX's arrays as the memory that a kernel sees, and back."""

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .abi import Role
from .launch import Memory

_FLOATS = (mx.float16, mx.bfloat16, mx.float32)


def _to_numpy(array: mx.array) -> NDArray[np.generic]:
    """A view with the same strides. NumPy has no bfloat16, so that is seen as its bits."""
    array = array.view(mx.uint16) if array.dtype == mx.bfloat16 else array
    mx.eval(array)
    return np.asarray(array)


def input_memories(name: str, array: mx.array, row_contiguous: bool) -> list[Memory]:
    """The input, and the three descriptions of it that a kernel may ask for."""
    data = _to_numpy(array)
    if row_contiguous and not data.flags.c_contiguous:
        data = data.copy()
    return [
        Memory(name, data),
        Memory(f"{name}_shape", np.array(data.shape, np.int32)),
        Memory(f"{name}_strides", np.array(data.strides, np.int64) // data.itemsize),
        Memory(f"{name}_ndim", np.array(data.ndim, np.int32)),
    ]


def may_hold_nan(array: mx.array, memory: Memory) -> bool:
    if array.dtype == mx.bfloat16:
        return bool(np.any(memory.array.view(np.uint16) & 0x7FFF > 0x7F80))
    # A kernel can make any float out of the bits of an integer.
    return array.dtype not in _FLOATS or bool(np.isnan(memory.array).any())


def output_memory(
    name: str, shape: tuple[int, ...], dtype: mx.Dtype, init_value: float | None, seek_poison: bool
) -> Memory:
    element = _to_numpy(mx.array(float(init_value or 0)).astype(dtype))
    float_size = dtype.size if seek_poison and dtype in _FLOATS else 0
    return Memory(name, np.full(shape, element), Role.OUTPUT, init_value is not None, float_size)


def to_mlx(memory: Memory, dtype: mx.Dtype) -> mx.array:
    array = mx.array(memory.array)
    return array.view(dtype) if dtype == mx.bfloat16 else array
