"""The host's processor, and one core's ceilings."""

import platform
import subprocess
import timeit

import numpy as np
import psutil
import threadpoolctl

from autoresearch.backend import Ceilings, Device

from .helper import c_function

DTYPE = "float32"
_PROBES = r"""
#include <stdint.h>
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define CHAINS 12
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));

/* Independent chains that keep every multiply-add unit busy. Leaves its FLOP count in data[0]. */
void multiply_add(float *data, int64_t steps) {
    vec *in = (vec *)data, sums[CHAINS], factor = in[CHAINS], term = in[CHAINS + 1];
    for (int i = 0; i < CHAINS; i++) sums[i] = in[i];
    for (int64_t step = 0; step < steps; step++)
#pragma GCC unroll 12
        for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + term;
    for (int i = 0; i < CHAINS; i++) in[i + CHAINS + 2] = sums[i];
    data[0] = 2.0f * LANES * CHAINS * steps;
}

#include <unistd.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

/* In the order of _TRAITS. What the system does not tell stays zero. */
void traits(int64_t *values) {
    values[0] = 4 * LANES;
#if defined(__AVX512F__) || defined(__aarch64__)
    values[1] = 32;
#else
    values[1] = 16;
#endif
#if defined(__APPLE__)
    size_t size = sizeof *values;
    sysctlbyname("hw.l1dcachesize", values + 2, &size, 0, 0);
    size = sizeof *values;
    sysctlbyname("hw.l2cachesize", values + 3, &size, 0, 0);
#elif defined(_SC_LEVEL1_DCACHE_SIZE)
    values[2] = sysconf(_SC_LEVEL1_DCACHE_SIZE);
    values[3] = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
}
"""
_TRAITS = ("vector_bytes", "vector_registers", "l1_bytes", "l2_bytes")
# Timed inputs come from the last-level cache at best, so its bandwidth is the ceiling.
_COPY_FLOATS = 1 << 19


def describe(compiler: list[str]) -> Device:
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    # In a user's own process, other packages may have loaded a BLAS beside NumPy's.
    bundled = [pool for pool in pools if "numpy" in pool["filepath"]]
    blas = [
        f"{pool['internal_api']} {pool['version']} ({pool.get('architecture', 'native')})"
        for pool in bundled or pools
    ]
    banner = subprocess.run([*compiler, "--version"], capture_output=True, text=True, check=False)
    traits = np.zeros(len(_TRAITS), np.int64)
    c_function(_PROBES, "traits")(traits)
    return Device(
        name=_processor(),
        timed=True,
        memory_bytes=psutil.virtual_memory().available * 3 // 4,
        dtypes=[DTYPE],
        traits={name: max(0, int(value)) for name, value in zip(_TRAITS, traits, strict=True)},
        versions={
            "python": platform.python_version(),
            "architecture": platform.machine(),
            "numpy": np.__version__,
            "blas": ", ".join(blas) or "the system's",
            "compiler": banner.stdout.partition("\n")[0],
        },
        note=f"Kernels and NumPy ({', '.join(blas) or 'system BLAS'}) both run on one thread.",
    )


def measure_ceilings() -> Ceilings:
    data = np.random.default_rng().uniform(0.25, 0.75, _COPY_FLOATS).astype(np.float32)
    target = np.empty_like(data)
    copy = min(timeit.repeat(lambda: np.copyto(target, data), number=2, repeat=50))
    multiply_add = c_function(_PROBES, "multiply_add")
    arithmetic = min(timeit.repeat(lambda: multiply_add(data, 200_000), number=1, repeat=100))
    return Ceilings(4 * data.nbytes / copy, float(data[0]) / arithmetic)


def _processor() -> str:
    if platform.system() == "Darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    with open("/proc/cpuinfo", encoding="utf-8") as lines:
        names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()
