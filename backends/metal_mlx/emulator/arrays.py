"""MLX's arrays as the memory that a kernel sees, and back."""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .abi import Role
from .errors import CannotEmulate
from .launch import Memory

_FLOATS = (mx.float16, mx.bfloat16, mx.float32)


def _to_numpy(array: mx.array) -> NDArray[Any]:
    """A view with the same strides. NumPy has no bfloat16, so that is seen as its bits."""
    array = array.view(mx.uint16) if array.dtype == mx.bfloat16 else array
    try:
        mx.eval(array)
    except ValueError as error:
        if "function transformations" not in str(error):
            raise
        raise CannotEmulate("it launches at once, which mx.compile and mx.vmap forbid") from None
    return np.asarray(array)


def _descriptions(name: str, data: NDArray[Any]) -> list[Memory]:
    return [
        Memory(f"{name}_shape", np.array(data.shape, np.int32)),
        Memory(f"{name}_strides", np.array(data.strides, np.int64) // data.itemsize),
        Memory(f"{name}_ndim", np.array(data.ndim, np.int32)),
    ]


def _may_look_like_poison(data: NDArray[Any], dtype: mx.Dtype) -> bool:
    """Whether a right kernel could get from `data` the NaN that marks an unset variable."""
    if dtype == mx.bfloat16:
        return bool(np.any(data & 0x7FFF > 0x7F80))
    if dtype in (*_FLOATS, mx.complex64):
        return bool(np.isnan(data).any())
    # Floats may be packed into integers, at any byte.
    octets = data.ravel().view(np.uint8)
    return bool(np.any((octets[:-1] == 0xFF) & (octets[1:] & 0x7F == 0x7F)))


def memories(
    inputs: dict[str, Any],
    outputs: dict[str, tuple[tuple[int, ...], mx.Dtype]],
    row_contiguous: bool,
    init_value: float | None,
) -> dict[str, Memory]:
    """Everything that the kernel's signature may name, by that name."""
    found, descriptions = [], []
    seek_poison = True
    for name, value in inputs.items():
        array = value if isinstance(value, mx.array) else mx.array(value)
        data = _to_numpy(array)
        if row_contiguous and not data.flags.c_contiguous:
            data = data.copy()
        found.append(Memory(name, data))
        descriptions += _descriptions(name, data)
        seek_poison = seek_poison and not _may_look_like_poison(data, array.dtype)
    for name, (shape, dtype) in outputs.items():
        element = _to_numpy(mx.array(float(init_value or 0)).astype(dtype))
        watched = seek_poison and dtype in _FLOATS and not _may_look_like_poison(element, dtype)
        data = np.full(shape, element)
        found.append(Memory(name, data, Role.OUTPUT, init_value is not None, dtype.size * watched))
    # An input may itself be called `x_shape`, if `x` is a scalar.
    return {memory.name: memory for memory in descriptions + found}


def to_mlx(memory: Memory, dtype: mx.Dtype) -> mx.array:
    array = mx.array(memory.array)
    return array.view(dtype) if dtype == mx.bfloat16 else array
