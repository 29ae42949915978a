"""What can be shown of the quantised CUDA C++ kernels without a card."""

import itertools
import random
import re
import shutil
import subprocess
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from autoresearch import catalogue
from autoresearch.backends.cuda_triton.backend import ARCHITECTURES, CudaTriton
from autoresearch.cli import config
from autoresearch.kernel import Candidate
from autoresearch.loader import Loaded
from autoresearch.search.tuner import configurations
from autoresearch.tasks.quant_formats import GGUF

from .task_models import drawn

BACKEND = CudaTriton()
HOST = """
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#define INLINE inline
#define ALIGNED 0
typedef uint32_t u32;
typedef uint16_t __half;
struct uint2 { u32 x, y; };
struct uint4 { u32 x, y, z, w; };
__half __ushort_as_half(uint16_t bits) { return bits; }
float __half2float(__half bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
  return bits >> 15 ? -size : size;
}
float __int_as_float(u32 bits) { float value; memcpy(&value, &bits, 4); return value; }
u32 __funnelshift_rc(u32 low, u32 high, u32 by) { return (uint64_t(high) << 32 | low) >> by; }
u32 __byte_perm(u32 low, u32 high, u32 picks) {
  u32 word = 0;
  for (int i = 0; i < 4; i++)
    word |= ((uint64_t(high) << 32 | low) >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
  return word;
}
"""
# Units from standard input, at each skew in turn, become weights on standard output.
MAIN = """
int main() {
  alignas(16) uint8_t room[UNIT_BYTES + 32] = {};
  for (int skew = 0; fread(room + skew, UNIT_BYTES, 1, stdin); skew = (skew + BLOCK_BYTES) % 16) {
    const Unit unit(Bytes{room, skew});
    for (int i = 0; i < 256; i++) {
      const int group = i / 32, half = i / 16 % 2;
      const uint2 codes = unit.codes(group, i / 4 % 4);
      const int8_t code = (half ? codes.y : codes.x) >> i % 4 * 8;
      float weight = unit.scale(group, half % SCALES) * code / STEP;
      if (OFFSETS) weight = code < 0 ? NAN : weight + unit.offset(group);
      fwrite(&weight, 4, 1, stdout);
    }
  }
}
"""


def workload(format, **sizes):
    return config.default_task("quant_matmul", BACKEND.name, format=format, **sizes)


def cuda_kernels(case):
    kernels = catalogue.shipped_kernels(BACKEND, case.name, case)
    return [kernel for kernel in kernels if BACKEND.needs_device(kernel.source)]


def sampled(count):
    chosen = random.Random(0).sample(sorted(GGUF), count)
    return [pytest.param(name, marks=[] if name in chosen else [pytest.mark.slow]) for name in GGUF]


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("format", sampled(3))
def test_the_decoder_gives_the_gguf_packages_weights(tmp_path, format):
    case = workload(format, m=1, n=16, k=512, dtype="float32")
    source = cuda_kernels(case)[0].source
    decoder = re.search(r"// A unit is .*?constexpr bool OFFSETS.*?\n", source, re.DOTALL)[0]
    (tmp_path / "decode.cc").write_text(HOST + decoder + MAIN)
    flags = ["-std=c++17", "-w", "-fno-strict-aliasing"]
    subprocess.run(["c++", *flags, "decode.cc", "-o", "decode"], cwd=tmp_path, check=True)

    _, (_, w) = drawn(case, "normal")
    done = subprocess.run([tmp_path / "decode"], input=w.tobytes(), capture_output=True, check=True)
    expected = gguf.dequantize(w, gguf.GGMLQuantizationType[format.upper()])
    np.testing.assert_array_equal(np.frombuffer(done.stdout, np.float32), expected.ravel())


@pytest.mark.triton
@pytest.mark.parametrize("card", ["sm86", "sm90"])
@pytest.mark.parametrize("format", sampled(1))
def test_every_launch_that_is_offered_fits_the_card(monkeypatch, format, card):
    torch = pytest.importorskip("torch")
    traits, launches = ARCHITECTURES[card], []
    properties = SimpleNamespace(
        multi_processor_count=traits["processors"],
        shared_memory_per_block_optin=traits["shared_memory"],
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    capability = divmod(traits["capability"], 10)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)

    def cuda_kernel(source, name, **macros):
        return lambda grid, threads, *_, shared=0, **__: launches.append((grid, threads, shared))

    imports = {"autoresearch.backends.cuda_triton": SimpleNamespace(cuda_kernel=cuda_kernel)}
    device, usual = SimpleNamespace(traits=traits), workload(format)
    shapes = [usual.sizes, {"m": 8, "n": 14336, "k": 4096}, *usual.awkward_sizes()]
    for kernel in cuda_kernels(usual):
        loaded = Loaded(kernel, imports)
        for sizes, params in itertools.product(shapes, configurations(kernel, seed=0)[:30]):
            case = usual.resized(sizes)
            if loaded.supports(case, params, device):
                inputs = [torch.empty(case.shape(each), device="meta") for each in case.inputs]
                loaded.bind(Candidate(kernel, params), case)(*inputs)
    assert len(launches) > 300
    for grid, threads, shared in launches:
        assert min(np.atleast_1d(grid)) > 0
        assert threads <= 512
        assert shared <= traits["shared_memory"]
