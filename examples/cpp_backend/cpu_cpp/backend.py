"""The parent's side. autoresearch/backend.py states the duty of each method."""

import shutil
from dataclasses import dataclass

from autoresearch.backend import Backend
from autoresearch.backends.cpu_c import device
from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.backends.cpu_c.runtime import CCompiler, CRuntime
from autoresearch.errors import UsageError
from autoresearch.numpy_arrays import NumpyArrays
from autoresearch.packages.flavour import Flavour

from .runtime import CPP


class CppFlavour(Flavour):
    rig = "cpu_cpp.runtime"
    framework = "numpy"


@dataclass(frozen=True)  # Any fields would be keys of the YAML: backend.KEY=VALUE.
class CpuCpp(Backend):
    name = "cpu_cpp"
    priority = -1  # Never the default.
    allowed_imports = ("numpy", "cpu_cpp.cpp_function")
    framework_module, framework_alias = "numpy", "np"
    asynchronous = False

    @property
    def helpers(self):
        return {"from cpu_cpp import cpp_function": (self.folder / "helper.py").read_text()}

    @property
    def export_formats(self):
        from autoresearch.packages.formats import Package

        return {"package": Package(self, CppFlavour())}

    def is_present(self):
        return True

    def slots(self):
        return CpuC().slots()  # It is the same processor, so the two take turns.

    def environment(self, cache):
        return CpuC().environment(cache)  # One thread for NumPy, and a folder for builds.

    def describe(self):
        if not (shutil.which("c++") and shutil.which("cc")):
            raise UsageError("cpu_cpp needs cc and c++: install g++ or clang")
        return device.describe(["c++"])

    def measure_ceilings(self, dtype):
        return device.measure_ceilings()

    def arrays(self):
        return NumpyArrays()

    def compiler(self):
        return CCompiler(CPP)

    def runtime(self):
        return CRuntime(CPP)

    def export_guard(self, workload, device):
        return CpuC().export_guard(workload, device)
