"""The parent's view of this backend. torch and Triton are imported only in child processes."""

import importlib.util
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType

from autoresearch.backend import (
    Arrays,
    Backend,
    Ceilings,
    Compiler,
    Device,
    Profiler,
    Runtime,
    Slot,
    Starter,
)
from autoresearch.errors import UsageError, unknown
from autoresearch.exporting import Format
from autoresearch.model.adapter import Models
from autoresearch.operations import Operations
from autoresearch.task import Task

from . import cards, driver, nsight, occupancy
from .ggml import FOLDER, NAME, TASK, library

# Only for compiling without a card: a card's own limits are read from it.
# Capability is NVIDIA's, and so 0 on AMD's cards.
ARCHITECTURES = {
    "sm75": {"capability": 75, "shared_memory": 65536, "processors": 40},
    "sm80": {"capability": 80, "shared_memory": 166912, "processors": 108},
    "sm86": {"capability": 86, "shared_memory": 101376, "processors": 82},
    "sm89": {"capability": 89, "shared_memory": 101376, "processors": 128},
    "sm90": {"capability": 90, "shared_memory": 232448, "processors": 132},
    "sm100": {"capability": 100, "shared_memory": 232448, "processors": 148},
    "sm120": {"capability": 120, "shared_memory": 101376, "processors": 70},
    "gfx942": {"capability": 0, "shared_memory": 65536, "processors": 304},
}
_UNINTERPRETED = re.compile(r"^(from|import) .*\b(cuda_kernel|gluon|load_inline)\b", re.M)
_HELPERS = {
    "from autoresearch.backends.cuda_triton import cuda_kernel": "helper.py",
    "from torch.utils.cpp_extension import load_inline": "inline.py",
}
_EXTENSION_S = 600.0
"""nvcc can take minutes over torch's headers alone."""


@dataclass(frozen=True)
class CudaTriton(Backend):
    name = "cuda_triton"
    priority = 2
    framework_alias = framework_module = "torch"
    compiled_baseline = ("torch.compile", "torch.compile({}, dynamic=False)")
    without_device = MappingProxyType({"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""})
    mixes_library = True
    generator = "torch.compile"
    copies = ("x.clone()", "-x")  # The driver's copy is not always as fast as a kernel's.
    allowed_imports = ("torch", "triton", "autoresearch.backends.cuda_triton.cuda_kernel")
    refused_names = (
        *(f"torch.{name}" for name in ("backends", "compile", "compiler", "distributed", "export")),
        *(f"torch.{name}" for name in ("fx", "hub", "jit", "library", "load", "overrides", "save")),
        *(f"torch.{name}" for name in ("from_file", "package", "profiler", "utils")),
        *(f"torch.cuda.{name}" for name in ("CUDAGraph", "cudart", "graph", "graphs")),
        "torch.set_float32_matmul_precision",
        *(f"triton.{name}" for name in ("backends", "knobs", "testing")),
        *(f"triton.runtime.{name}" for name in ("build", "cache", "interpreter")),
    )

    arch: str = "sm90"
    ggml: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "arch", self.arch.strip().lower().replace("_", ""))
        if self.arch not in ARCHITECTURES:
            raise unknown("backend.arch", self.arch, ARCHITECTURES)

    @property
    def helpers(self) -> Mapping[str, str]:
        return {
            line: (self.folder / file).read_text(encoding="utf-8")
            for line, file in _HELPERS.items()
        }

    @property
    def export_formats(self) -> Mapping[str, Format]:
        from autoresearch.kernelbench.export import KernelBenchExport
        from autoresearch.packages.formats import KernelsRepository, Package

        from .export.flavour import TorchFlavour
        from .ggml.export import GgmlExport

        return {
            "package": Package(self, TorchFlavour()),
            "kernels": KernelsRepository(self, TorchFlavour()),
            "kernelbench": KernelBenchExport(self),
            "ggml": GgmlExport(self),
        }

    def is_present(self) -> bool:
        return driver.sees_nvidia_card() or driver.sees_amd_card()

    def admit(self, workload: Task) -> None:
        if self.ggml and workload.name == TASK and workload.dtype != "float32":
            raise UsageError(
                "ggml's activations are float32: with backend.ggml, add task.dtype=fp32"
            )

    def needs_device(self, source: str) -> bool:
        return bool(_UNINTERPRETED.search(source))

    def extra_compile_seconds(self, source: str) -> float:
        return _EXTENSION_S * min(4, source.count("load_inline("))

    def environment(self, cache: Path | None) -> dict[str, str]:
        # A pool of compile processes would outlive its use, for the sake of one baseline.
        variables = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        if cache:
            variables |= {"TRITON_CACHE_DIR": str(cache), "TRITON_STORE_BINARY_ONLY": "1"}
        if self.ggml:
            variables[FOLDER] = self.ggml
        return variables | {"TRITON_INTERPRET": "0"}

    def slots(self) -> list[Slot]:
        return cards.visible() or super().slots()  # AMD's cards count as one.

    def is_busy(self, slot: Slot) -> bool:
        return occupancy.has_processes(slot.name)

    def device_name(self, place: str) -> str:
        import torch

        return torch.cuda.get_device_name(place) if place.startswith("cuda") else place

    def rivals(self, own_processes: int) -> str | None:
        return occupancy.other_processes(own_processes)

    def describe(self) -> Device:
        busy = occupancy.busy_warning()  # Before we put any load on the card ourselves.
        has_card = self._has_card()
        from . import device

        if not has_card:
            if self.ggml:
                library.find(Path(self.ggml))
            return device.describe_absent(self.arch, ARCHITECTURES[self.arch])
        card = device.describe_card(busy)
        if not self.ggml:
            return card
        from .ggml.baseline import bridge

        return replace(card, versions=card.versions | {NAME: bridge().library.version})

    def measure_ceilings(self, dtype: str) -> Ceilings:
        from .device import measure_ceilings

        return measure_ceilings(dtype)

    def arrays(self) -> Arrays:
        from .arrays import TorchArrays

        return TorchArrays("cuda" if self._has_card() else "cpu")

    def compiler(self) -> Compiler:
        os.environ.update(self.without_device)
        self._has_card()
        from .compiler import CardCompiler

        return CardCompiler()

    def runtime(self) -> Runtime:
        if self._has_card():
            from .runtime import CardRuntime

            return CardRuntime()
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.
        from .interpreter import InterpreterRuntime

        gfx = self.arch if self.arch.startswith("gfx") else None
        return InterpreterRuntime(ARCHITECTURES[self.arch], gfx)

    def models(self) -> Models:
        self._has_card()
        from .model.models import TorchModels

        return TorchModels(self.runtime)

    def operations(self) -> Operations:
        self._has_card()
        from .custom.reading import TorchOperations

        return TorchOperations()

    def starter(self, device: Device) -> Starter:
        os.environ.update(self.without_device)
        self._has_card()
        from .inductor.starter import InductorStarter

        return InductorStarter(device)

    def profiler(self) -> Profiler | None:
        program = nsight.find()
        return nsight.Nsight(program) if program else None

    def export_guard(self, workload: Task, device: Device) -> str:
        if gfx := device.versions.get("architecture"):
            card = _AMD_CARD.format(gfx)
        else:
            card = _NVIDIA_CARD.format(divmod(device.traits["capability"], 10))
        return _GUARD.format(card=card)

    def _has_card(self) -> bool:
        for module in ("torch", "triton"):
            if importlib.util.find_spec(module) is None:
                raise UsageError(f"cuda_triton needs {module}: install it, or use backend=cpu_c")
        import torch

        return torch.cuda.is_available()


_NVIDIA_CARD = "return not torch.version.hip and torch.cuda.get_device_capability(index) == {}"
_AMD_CARD = """card = torch.cuda.get_device_properties(index)
    return bool(torch.version.hip) and card.gcnArchName.startswith({!r})"""
_GUARD = """
@functools.cache
def _is_tuned_card(index):
    {card}


def _accepts(array, dtype):
    return (
        isinstance(array, torch.Tensor)
        and array.is_cuda
        and array.dtype == dtype
        and array.is_contiguous()
        and array.data_ptr() % 16 == 0
        and not (array.requires_grad and torch.is_grad_enabled())
        and array.get_device() == torch.cuda.current_device()
        and _is_tuned_card(array.get_device())
    )
"""
