"""The parent's view of this backend. MLX and the emulator are imported only in child processes."""

import functools
import importlib.util
import os
import platform
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from autoresearch.backend import (
    Arrays,
    Backend,
    Call,
    Ceilings,
    Compiler,
    Device,
    Inputs,
    Run,
    Runtime,
)
from autoresearch.errors import UsageError
from autoresearch.exporting import Format
from autoresearch.operations import Operations
from autoresearch.task import Task
from autoresearch.trial import Status

from .gpu import Gpu

if TYPE_CHECKING:
    from autoresearch.model.adapter import Models

_CACHE = "AUTORESEARCH_METAL_CACHE"


@dataclass(frozen=True)
class MetalMlx(Backend):
    name = "metal_mlx"
    priority = 1
    allowed_imports = ("mlx.core",)
    framework_alias = "mx"
    framework_module = "mlx.core"
    compiled_baseline = ("mx.compile", "mx.compile({})")
    sample_seconds = 0.01  # One `mx.eval` costs about 0.25 ms.

    @property
    def export_formats(self) -> Mapping[str, Format]:
        from autoresearch.packages.formats import KernelsRepository, Package

        from .export.flavour import MlxFlavour

        flavour = MlxFlavour()
        return {"package": Package(self, flavour), "kernels": KernelsRepository(self, flavour)}

    def is_present(self) -> bool:
        return sys.platform == "darwin" and platform.machine() == "arm64"

    def environment(self, cache: Path | None) -> dict[str, str]:
        # From the M5 on, MLX would multiply float32 at less than float32's precision.
        variables = {"MLX_ENABLE_TF32": "0", "OPENBLAS_NUM_THREADS": "1"}
        return variables | ({_CACHE: str(cache)} if cache else {})

    def describe(self) -> Device:
        gpu = self._gpu_as_it_is()
        from . import device

        if self.is_present():
            return device.describe(self.device_info(), gpu)
        from .emulator import Emulator

        return device.describe_emulated(gpu, Emulator.versions())

    def self_test(self) -> None:
        if self.is_present():
            from .device import self_test

            self_test(self.gpu())

    def measure_ceilings(self, dtype: str) -> Ceilings:
        from .device import measure_ceilings

        return measure_ceilings(self.gpu(), dtype)

    def arrays(self) -> Arrays:
        from autoresearch.numpy_arrays import NumpyArrays  # Slow to load.

        return NumpyArrays()

    def compiler(self) -> Compiler:
        gpu = self.gpu()
        from .runtime import MetalCompiler

        return MetalCompiler(gpu)

    def runtime(self) -> Runtime:
        gpu = self.gpu()
        from .runtime import MetalRuntime

        return MetalRuntime(gpu)

    def models(self) -> "Models":
        gpu = self._gpu_as_it_is()
        from .model.models import MlxModels

        if self.is_present():
            return MlxModels(self, gpu, self.device_info()["max_recommended_working_set_size"])
        return MlxModels(self, gpu, psutil.virtual_memory().total)

    def operations(self) -> Operations:
        self._require_packages()
        from .custom.reading import MlxOperations

        return MlxOperations()

    def call(self, run: Run, inputs: Inputs, *, library: bool) -> Call:
        from .runtime import call

        return call(run, inputs, library=library)

    def export_guard(self, workload: Task, device: Device) -> str:
        return (
            "def _accepts(array, dtype):\n"
            "    typed = isinstance(array, mx.array) and array.dtype == dtype\n"
            "    return typed and mx.metal.is_available()\n"
        )

    def device_info(self) -> Mapping[str, Any]:
        from .device import device_info

        return device_info()

    def gpu(self) -> Gpu:
        """Where launches go. Raises `UsageError` if something must be installed."""
        gpu = self._gpu_as_it_is()
        from .device import limit_cache

        limit_cache(gpu)
        return gpu

    def apple_gpu(self) -> Gpu:
        import mlx.core as mx

        from .device import usable_memory

        info = self.device_info()
        # The rest of the machine lives in the same memory.
        memory = usable_memory(info["max_recommended_working_set_size"], info["memory_size"] // 2)
        return Gpu(mx.fast.metal_kernel, memory)

    def emulated_gpu(self) -> Gpu:
        from .device import usable_memory
        from .emulator import CannotEmulate, Emulator, KernelFault

        emulator = Emulator(Path(os.environ.get(_CACHE) or _own_cache().name))
        return Gpu(
            emulator.metal_kernel,
            usable_memory(psutil.virtual_memory().total),
            build_only=emulator.build_only,
            clock=None,
            checks_memory=True,
            errors={KernelFault: Status.WRONG, CannotEmulate: Status.NOT_RUN},
        )

    def _gpu_as_it_is(self) -> Gpu:
        """For what `apply` calls in the user's own process, whose cache is not ours to limit."""
        self._require_packages()
        return self.apple_gpu() if self.is_present() else self.emulated_gpu()

    def _require_packages(self) -> None:
        if self.is_present():
            if importlib.util.find_spec("mlx") is None:
                raise UsageError("metal_mlx needs mlx, and so macOS 14 or later: pip install mlx")
        elif platform.system() == "Darwin":
            raise UsageError(
                "metal_mlx needs Apple Silicon and an arm64 Python, and this Python is built for "
                f"{platform.machine()}: install an arm64 one, or use backend=cpu_c"
            )
        else:
            from .emulator import missing

            if problem := missing():
                raise UsageError(problem)
        try:
            importlib.import_module("mlx.core")
        except (ImportError, RuntimeError) as error:
            raise UsageError(
                f"mlx does not load: reinstall it, or use backend=cpu_c: {error}"
            ) from None


@functools.cache
def _own_cache() -> tempfile.TemporaryDirectory[str]:
    """For a process that is given none. It lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="autoresearch-")
