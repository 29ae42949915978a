"""The few calls that torch does not make for us, in NVIDIA's driver or in AMD's."""

import contextlib
import ctypes
import importlib.util
import os
import sys
import uuid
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


def nvidia_cards() -> dict[str, str]:
    """The model of each card that CUDA shows this process, by UUID and in CUDA's order."""
    cards = {}
    count, card = ctypes.c_int(), ctypes.c_int()
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL(_NVIDIA)
        driver.cuInit(0)
        driver.cuDeviceGetCount(ctypes.byref(count))
        for ordinal in range(count.value):
            if not (
                driver.cuDeviceGet(ctypes.byref(card), ordinal)
                or driver.cuDeviceGetName(name, len(name), card)
                or driver.cuDeviceGetUuid_v2(identity, card)  # For a MIG instance, its own.
            ):
                cards[str(uuid.UUID(bytes=identity.raw))] = name.value.decode(errors="replace")
    return cards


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
