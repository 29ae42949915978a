"""The few calls that torch does not make for us, in NVIDIA's driver or in AMD's."""

import contextlib
import ctypes
import importlib.util
import os
import sys
from pathlib import Path

_NVIDIA = "libcuda.so.1"
_ROCM = "libtorch_hip.so"
"""Only a ROCm build of torch has it. Through it, we reach the very HIP that torch has loaded."""


def sees_nvidia_card() -> bool:
    count = ctypes.c_int()
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL(_NVIDIA)
        driver.cuInit(0)
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value > 0


def sees_amd_card() -> bool:
    """Many a laptop has the device file, so torch must also be built for it."""
    if not os.access("/dev/kfd", os.R_OK | os.W_OK):
        return False
    found = importlib.util.find_spec("torch")
    return bool(
        found and found.origin and Path(found.origin).with_name("lib").joinpath(_ROCM).exists()
    )


def pin(address: int, size: int) -> bool:
    place = ctypes.c_void_p(address), ctypes.c_size_t(size)
    return _call("cuMemHostRegister_v2", "hipHostRegister", *place, 0) == 0


def unpin(address: int) -> None:
    _call("cuMemHostUnregister", "hipHostUnregister", ctypes.c_void_p(address))


def count_nodes(graph: int) -> int:
    count = ctypes.c_size_t()
    arguments = ctypes.c_void_p(graph), None, ctypes.byref(count)
    if code := _call("cuGraphGetNodes", "hipGraphGetNodes", *arguments):
        raise RuntimeError(f"counting a graph's nodes failed with code {code}")
    return count.value


def _call(nvidia: str, amd: str, *arguments: object) -> int:
    if not sys.modules["torch"].version.hip:
        return int(ctypes.CDLL(_NVIDIA)[nvidia](*arguments))
    library = ctypes.CDLL(_ROCM)
    if code := int(library[amd](*arguments)):
        library.hipGetLastError()  # Or torch would blame its next launch.
    return code
