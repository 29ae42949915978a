"""The smallest complete backend: C on one core of the host, against NumPy."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from autoresearch.backend import Arrays, Backend, Ceilings, Compiler, Device, Runtime
from autoresearch.errors import UsageError
from autoresearch.exporting import Format
from autoresearch.task import Task

from . import device
from .helper import c_function

_THREAD_LIMITS = ("OMP_NUM", "OPENBLAS_NUM", "MKL_NUM", "VECLIB_MAXIMUM")


@dataclass(frozen=True)
class CpuC(Backend):
    name = "cpu_c"
    priority = 0
    allowed_imports = ("numpy", "autoresearch.backends.cpu_c.c_function")
    framework_alias = "np"
    framework_module = "numpy"
    asynchronous = False
    copies = ("x.copy()",)

    @property
    def helpers(self) -> Mapping[str, str]:
        source = (self.folder / "helper.py").read_text(encoding="utf-8")
        return {"from autoresearch.backends.cpu_c import c_function": source}

    @property
    def export_formats(self) -> Mapping[str, Format]:
        from autoresearch.packages.formats import Package

        from .export import CFlavour

        return {"package": Package(self, CFlavour())}

    def is_present(self) -> bool:
        return True

    def admit(self, workload: Task) -> None:
        if workload.dtype != device.DTYPE:
            raise UsageError(f"{self.name} has no {workload.dtype}: use task.dtype={device.DTYPE}")

    def environment(self, cache: Path | None) -> dict[str, str]:
        variables = {f"{name}_THREADS": "1" for name in _THREAD_LIMITS}
        # Freed memory stays mapped, so that NumPy pays no page faults which kernels are spared.
        variables |= dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**31))
        return variables | ({"XDG_CACHE_HOME": str(cache)} if cache else {})

    def rivals(self, own_processes: int) -> str | None:
        if min(psutil.cpu_percent(0.2, percpu=True)) < 80:
            return None
        return "other processes are using every core: times may be too long, and intervals wide"

    def self_test(self) -> None:
        c_function("#include <stdint.h>\nvoid probe(void) {}", "probe")

    def describe(self) -> Device:
        compiler = shlex.split(os.environ.get("CC") or "cc")
        try:  # A Mac has a `cc` even without its command-line tools, so only a build tells.
            self.self_test()
        except (OSError, RuntimeError):
            message = f"no working C compiler ({compiler[0]}): install gcc or clang, or set CC"
            raise UsageError(message) from None
        return device.describe(compiler)

    def measure_ceilings(self, dtype: str) -> Ceilings:
        return device.measure_ceilings()

    def arrays(self) -> Arrays:
        from autoresearch.numpy_arrays import NumpyArrays  # Slow to load.

        return NumpyArrays()

    def compiler(self) -> Compiler:
        from .runtime import CCompiler

        return CCompiler()

    def runtime(self) -> Runtime:
        from .runtime import CRuntime

        return CRuntime()

    def export_guard(self, workload: Task, device: Device) -> str:
        return (
            "def _accepts(array, dtype):\n"
            "    typed = isinstance(array, np.ndarray) and array.dtype == dtype\n"
            "    return typed and array.flags.c_contiguous and array.flags.aligned\n"
        )
