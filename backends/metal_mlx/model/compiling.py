"""MLX's one switch for `mx.compile`, which cannot be read."""

import contextlib
import os
from collections.abc import Iterator

import mlx.core as mx

from ..gpu import Gpu


@contextlib.contextmanager
def uncompiled(gpu: Gpu) -> Iterator[None]:
    """For a child process. Without a GPU it stays off: on the CPU it needs a C++ compiler."""
    mx.disable_compile()
    try:
        yield
    finally:
        if gpu.clock and "MLX_DISABLE_COMPILE" not in os.environ:
            mx.enable_compile()
