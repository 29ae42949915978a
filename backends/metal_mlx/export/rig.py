"""Runs an export's checks on an Apple GPU. An export from the emulator also carries that."""

import tempfile
from pathlib import Path

import mlx.core as mx

from autoresearch.backend import Device, Runtime
from autoresearch.errors import UsageError

from ..gpu import Gpu
from ..runtime import MetalRuntime

_BUILDS = tempfile.TemporaryDirectory()


def open_rig(device: Device) -> tuple[Runtime, bool]:
    if mx.metal.is_available():
        return MetalRuntime(Gpu(mx.fast.metal_kernel, device.memory_bytes)), True
    if device.timed:
        raise UsageError("these kernels need an Apple GPU")
    from ..emulator import Emulator, missing

    if missing():
        raise UsageError("these kernels need an Apple GPU, or Linux with mlx[cpu] and ziglang")
    metal_kernel = Emulator(Path(_BUILDS.name)).metal_kernel
    vars(mx.fast).update(metal_kernel=metal_kernel)
    vars(mx.metal).update(is_available=lambda: True)
    return MetalRuntime(Gpu(metal_kernel, device.memory_bytes, clock=None)), False
