"""ggml's product on torch's tensors, in the order of torch's stream.

ggml launches on a stream of its own, and events tie that to ours. While we capture a batch, they
draw it into the capture, so our graph holds the chain of kernels that ggml's own graph would.
"""

import ctypes
import functools
import os
from pathlib import Path

import torch

from ..helper import cuda_call
from . import FOLDER, OFF
from .library import Library

_CAPTURING = 1


class _Bridge:
    def __init__(self, folder: Path) -> None:
        # ggml cannot capture inside our capture, and an export of ours is no part of the baseline.
        os.environ.update({"GGML_CUDA_DISABLE_GRAPHS": "1", OFF: "1"})
        self.library = Library(folder)
        self._event = self.library.event
        self._capture: int | None = None

    def multiply(self, x: torch.Tensor, w: torch.Tensor, format: str) -> torch.Tensor:
        (m, k), n = x.shape, w.shape[0]
        y = x.new_empty((m, n))
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        earlier, self._capture = self._capture, _capture_of(stream)
        # A batch holds only these calls. With nothing between them, their launches may overlap.
        if self._capture is None or self._capture != earlier:
            cuda_call("cuEventRecord", self._event, stream)
            self.library.wait()
        self.library.multiply(format, (m, n, k), x.data_ptr(), w.data_ptr(), y.data_ptr())
        self.library.record()
        cuda_call("cuStreamWaitEvent", stream, self._event, 0)
        return y


def _capture_of(stream: ctypes.c_void_p) -> int | None:
    status, number = ctypes.c_int(), ctypes.c_uint64()
    wanted = ctypes.byref(status), ctypes.byref(number), None, None, None
    cuda_call("cuStreamGetCaptureInfo_v2", stream, *wanted)
    return number.value if status.value == _CAPTURING else None


def is_configured() -> bool:
    return FOLDER in os.environ


@functools.cache
def bridge() -> _Bridge:
    return _Bridge(Path(os.environ[FOLDER]))
