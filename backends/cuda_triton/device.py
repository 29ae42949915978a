"""The card's limits, read from it, and its ceilings, measured on it."""

import importlib
import platform
from collections.abc import Callable
from typing import Any

import psutil
import torch

from autoresearch.backend import Ceilings, Device
from autoresearch.dtypes import DTYPES, TF32

from . import driver

_COPY_BYTES = 1 << 29
_MATRIX_SIZES = (2048, 4096)


def describe_card(busy: str | None) -> Device:
    card: Any = torch.cuda.get_device_properties(0)
    if torch.version.hip:
        # torch says 9.4 for an MI300, which would admit kernels for Hopper.
        capability, shared = 0, getattr(card, "shared_memory_per_block", 65536)
        versions = {"rocm": torch.version.hip, "architecture": card.gcnArchName.partition(":")[0]}
    else:
        capability, shared = 10 * card.major + card.minor, card.shared_memory_per_block_optin
        versions = {"cuda": str(torch.version.cuda)}
    return Device(
        name=card.name,
        timed=True,
        memory_bytes=torch.cuda.mem_get_info()[0],
        dtypes=_dtypes(capability),
        traits={
            "capability": capability,
            "shared_memory": shared,
            "processors": card.multi_processor_count,
        },
        versions=_versions() | versions,
        warnings=[busy] if busy else [],
    )


def describe_absent(arch: str, traits: dict[str, int]) -> Device:
    hidden = "there is an NVIDIA card, but this torch cannot use it: install a CUDA build of torch"
    nvidia = traits["capability"] > 0
    return Device(
        name=f"no GPU ({arch})",
        timed=False,
        memory_bytes=psutil.virtual_memory().total,
        dtypes=_dtypes(traits["capability"]),
        traits=traits,
        versions=_versions() | ({} if nvidia else {"architecture": arch}),
        note=(
            f"No {'NVIDIA' if nvidia else 'AMD'} card: kernels are checked in Triton's interpreter "
            f"at small sizes and compiled for {arch}. Nothing is timed."
        ),
        warnings=[hidden] if driver.sees_nvidia_card() else [],
    )


def measure_ceilings(dtype: str) -> Ceilings:
    size = min(_COPY_BYTES, torch.cuda.mem_get_info()[0] // 8)
    source = torch.randn(size // 4, device="cuda")
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / _best_seconds(lambda: target.copy_(source))
    rate = _tf32_rate() if dtype == TF32 else _matrix_rate(dtype)
    if dtype == "float32":
        # Three TF32 products make one of float32 accuracy, and may beat the plain units.
        rate = max(rate, _tf32_rate() / 3)
    source = target = torch.empty(0)
    torch.cuda.empty_cache()
    return Ceilings(bandwidth, rate)


def _tf32_rate() -> float:
    torch.set_float32_matmul_precision("high")
    try:
        return _matrix_rate("float32")
    finally:
        torch.set_float32_matmul_precision("highest")


def _matrix_rate(dtype: str) -> float:
    def rate(size: int) -> float:
        a = torch.randn(2 * size, size, device="cuda", dtype=getattr(torch, dtype))
        b = torch.randn(2 * size, size, device="cuda", dtype=a.dtype)
        return 8 * size**3 / _best_seconds(lambda: a @ b.T)

    return max(map(rate, _MATRIX_SIZES))


def _best_seconds(work: Callable[[], object], repeats: int = 12) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    work()
    events[0].record()
    for event in events[1:]:
        work()
        event.record()
    torch.cuda.synchronize()
    return float(min(map(torch.cuda.Event.elapsed_time, events, events[1:]))) / 1e3


def _dtypes(capability: int) -> list[str]:
    return [dtype for dtype in DTYPES if dtype != "bfloat16" or not 0 < capability < 80]


def _versions() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": importlib.import_module("triton").__version__,
    }
