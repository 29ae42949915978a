"""Poison and guard bands for a launch's outputs, on a GPU, where MLX allocates them itself."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from autoresearch.judge.guards import GUARD_BYTES, out_of_bounds

from .arrays import bytes_of
from .recipe import Launch

# Exact in every type, and not NaN, which is what a kernel computes from beyond its inputs.
_MARK = 113.0
_ROW = 4096  # Outputs grow to rows of this length, since one axis counts only to 2**31.


def guarded(launch: Launch, inputs: list[mx.array]) -> Sequence[mx.array]:
    """Launch twice, since one value fills all of an output. Both run the code that is timed."""
    _check_bounds(launch, inputs)
    if launch.init_value is not None:
        return launch(inputs)
    floats = any(mx.issubdtype(dtype, mx.floating) for dtype in launch.dtypes)
    return launch(inputs, init_value=math.nan if floats else _MARK)


def _check_bounds(launch: Launch, inputs: list[mx.array]) -> None:
    """A kernel is not told the shapes of its outputs, so it cannot see that they have grown."""
    grown, sizes = [], []
    for shape, dtype in zip(launch.shapes, launch.dtypes, strict=True):
        sizes.append(math.prod(shape) * dtype.size)
        rows = math.ceil((sizes[-1] + GUARD_BYTES) / (_ROW * dtype.size))
        grown.append((rows, _ROW))
    own = launch.init_value
    mark = _MARK if own is None or math.isnan(own) else own
    outputs = launch(inputs, output_shapes=grown, init_value=mark)
    for output, size in zip(outputs, sizes, strict=True):
        band = bytes_of(output)[size:].reshape(-1, output.itemsize)
        painted = bytes_of(mx.array([mark], output.dtype))
        if count := int(np.count_nonzero((band != painted).any(axis=1))):
            raise out_of_bounds(count * output.itemsize, "past the end", "its output")
