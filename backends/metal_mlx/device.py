"""The GPU as MLX describes it, and its ceilings, measured on it."""

import importlib.metadata
import math
import platform
import re
import secrets
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from autoresearch.backend import Ceilings, Device
from autoresearch.dtypes import DTYPES
from autoresearch.errors import UsageError

from .gpu import Gpu
from .timing import Timer

# Before it, two kernels of one name could run each other's code.
_OLDEST_MLX = (0, 32, 1)
# No workload that fits in this has more elements than an axis of MLX can count.
_MOST_MEMORY = 30 << 30
# MLX would keep nearly all of memory for reuse, in each of our processes. A sample needs half this.
_CACHE_SHARE_OF_MEMORY = 1 / 8
_M1 = 13
_COPIES, _PRODUCTS = 4, 2


def device_info() -> Mapping[str, Any]:
    try:
        return mx.device_info(mx.gpu)
    except RuntimeError as error:
        raise UsageError(f"MLX cannot open the GPU, so use backend=cpu_c: {error}") from None


def usable_memory(*limits: int) -> int:
    return min(*limits, _MOST_MEMORY)


def limit_cache(gpu: Gpu) -> None:
    mx.set_cache_limit(int(gpu.memory_bytes * _CACHE_SHARE_OF_MEMORY))


def describe(info: Mapping[str, Any], gpu: Gpu) -> Device:
    generation = re.fullmatch(r"applegpu_g(\d+)\w", info["architecture"])
    virtual = "this GPU is a virtual one: it can check kernels, but its times mean little"
    return Device(
        name=info["device_name"],
        timed=True,
        memory_bytes=gpu.memory_bytes,
        dtypes=list(DTYPES),
        traits=_traits(int(generation[1]) if generation else 0),
        versions=_versions() | {"gpu": info["architecture"]},
        note=(
            "Times are of independent calls, which the GPU overlaps. That flatters a kernel too "
            "small to fill it, so time such a winner in your own model too. MLX's float32 products "
            "are held to full precision, which from the M5 on is slower than its default."
        ),
        warnings=[virtual] if "Paravirtual" in info["device_name"] else [],
    )


def describe_emulated(gpu: Gpu, versions: Mapping[str, str]) -> Device:
    return Device(
        name="no GPU (Metal emulator)",
        timed=False,
        memory_bytes=gpu.memory_bytes,
        dtypes=list(DTYPES),
        traits=_traits(_M1),
        versions=_versions() | dict(versions),
        note="No Apple GPU: kernels are checked in an emulator at small sizes. Nothing is timed.",
    )


def self_test(gpu: Gpu) -> None:
    """Apple's compiler is another process with a cache of its own, and a new text needs both."""
    number = secrets.randbits(31)
    kernel = gpu.metal_kernel(
        name="probe", input_names=["x"], output_names=["y"], source=f"y[0] = x[0] + {number}u;"
    )
    (y,) = kernel(
        inputs=[mx.array([1], mx.uint32)],
        output_shapes=[(1,)],
        output_dtypes=[mx.uint32],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
    )
    if y.item() != number + 1:
        raise RuntimeError("the GPU did not run a kernel of one line")


def measure_ceilings(gpu: Gpu, dtype: str) -> Ceilings:
    """Timed as kernels are, in batches of independent calls, which the GPU overlaps."""
    assert gpu.clock is not None
    timer = Timer(gpu.clock, gpu.memory_bytes)
    # A kernel may always convert to float32, which on an M1 is faster than bfloat16.
    rate = max(_matrix_rate(timer, gpu, getattr(mx, name)) for name in {dtype, "float32"})
    ceilings = Ceilings(_bandwidth(timer, gpu), rate)
    del timer
    mx.clear_cache()
    return ceilings


def _bandwidth(timer: Timer, gpu: Gpu) -> float:
    size = min(1 << 28, gpu.memory_bytes // 64)
    sources = [mx.full((size // 4096, 1024), 1.0 + place) for place in range(_COPIES)]
    mx.eval(sources)
    moved = sum(source.nbytes for source in sources)
    copy = timer.best_seconds(lambda: [source + 1 for source in sources])
    read = timer.best_seconds(lambda: [source.sum(axis=1) for source in sources])
    return max(2 * moved / copy, moved / read)


def _matrix_rate(timer: Timer, gpu: Gpu, dtype: mx.Dtype) -> float:
    size = min(4096, 64 * max(1, math.isqrt(gpu.memory_bytes >> 22)))
    a, b = (mx.random.normal((size, size)).astype(dtype) for _ in range(2))
    mx.eval(a, b)
    seconds = timer.best_seconds(lambda: [a @ b.T for _ in range(_PRODUCTS)])
    return _PRODUCTS * 2 * size**3 / seconds


def _traits(generation: int) -> dict[str, int]:
    """Every Apple GPU has these limits, which MLX does not report."""
    return {"generation": generation, "threadgroup_memory": 32768, "max_threads": 1024}


def _versions() -> dict[str, str]:
    version = importlib.metadata.version("mlx")
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < _OLDEST_MLX:
        raise UsageError(f"mlx {version} is too old for metal_mlx: pip install --upgrade mlx")
    return {"python": platform.python_version(), "mlx": version, "numpy": np.__version__}
