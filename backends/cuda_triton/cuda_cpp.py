"""What workers add to the CUDA C++ helper: the shared cache, and an excuse where it cannot work."""

import hashlib
import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import msgspec

from autoresearch.errors import Rejection
from autoresearch.trial import Status

from . import helper

_PACKAGE = "autoresearch.backends.cuda_triton"
_INSTALL = "install a CUDA build of torch, or autoresearch[nvrtc]"


def share_builds() -> None:
    """Keep builds beside Triton's, so that the worker that times a kernel need not compile it."""
    if not (folder := os.environ.get("TRITON_CACHE_DIR")):
        return
    build = helper.compile_cuda

    def cached(source: str, macros: dict[str, object], capability: int) -> helper.CudaBinary:
        digest = hashlib.sha256(repr((source, macros, capability)).encode()).hexdigest()
        path = Path(folder, f"{digest}.nvrtc")
        try:
            return msgspec.msgpack.decode(path.read_bytes(), type=helper.CudaBinary)
        except FileNotFoundError:
            binary = build(source, macros, capability)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(msgspec.msgpack.encode(binary))
        draft.replace(path)
        return binary

    helper.compile_cuda = cached


class _Unusable:
    """Stands for the package, so that a kernel which imports the helper learns why it cannot."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    @property
    def cuda_kernel(self) -> NoReturn:
        raise Rejection(Status.NOT_RUN, f"CUDA C++ needs {self._reason}")


def imports(capability: int) -> Mapping[str, object]:
    reason = _lack() if capability else "an NVIDIA card"
    return {_PACKAGE: _Unusable(reason)} if reason else {}


def _lack() -> str | None:
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        return f"the package cuda-bindings: {_INSTALL}"
    from cuda.bindings import nvrtc
    from cuda.pathfinder import find_nvidia_header_directory

    try:
        nvrtc.nvrtcVersion()
    except RuntimeError:
        return f"the library NVRTC: {_INSTALL}"
    return None if find_nvidia_header_directory("cudart") else f"CUDA's headers: {_INSTALL}"
