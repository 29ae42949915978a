"""What workers add to the CUDA C++ helper: the shared cache, and an excuse where it cannot work."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from autoresearch.errors import Rejection
from autoresearch.trial import Status

from . import helper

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


@dataclass(frozen=True)
class _Package:
    """Stands for ours, so that a kernel which imports the helper learns at once if it is no use."""

    capability: int

    @property
    def cuda_kernel(self) -> object:
        if lack := _lack() if self.capability else "an NVIDIA card":
            raise Rejection(Status.NOT_RUN, f"CUDA C++ needs {lack}")
        return helper.cuda_kernel


def imports(capability: int) -> Mapping[str, object]:
    return {"autoresearch.backends.cuda_triton": _Package(capability)}


def _lack() -> str | None:
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import find_nvidia_header_directory

        nvrtc.nvrtcVersion()
    except ImportError:
        return f"the packages cuda-bindings and cuda-pathfinder: {_INSTALL}"
    except RuntimeError:
        return f"the library NVRTC: {_INSTALL}"
    return None if find_nvidia_header_directory("cudart") else f"CUDA's headers: {_INSTALL}"
