"""A persistent GEMM for Hopper in CUDA C++, for any sizes.

One thread feeds a ring of tiles through the copy engine (TMA), and each warpgroup sums 64 rows with
wgmma. The card is limited by power, so blocks pair up in clusters and read a shared operand from L2
once. A finished tile is stored during the next one's first steps, so the tensor cores never wait
for it. The copy engine needs rows that are multiples of 16 bytes: other inputs are copied to padded
scratch first, and other outputs are shifted into aligned stores.
"""

import functools

import torch

from autoresearch.backends.cuda_triton import cuda_kernel

SPACE = {
    "tile": ["auto", "128x256", "128x192", "128x128", "128x64", "64x256", "64x128", "64x64"],
    "shared_operand": ["b", "neither", "a"],
    "group": [8, 4, 16],
    "even_waves": [True, False],
    "overlap": [True, False],
}
TILES = [(m, n) for m in (128, 64) for n in (256, 192, 128, 64)]

SOURCE = r"""
#include "parts/hopper.cuh"
#include "parts/hopper_gemm.cuh"

extern "C" __global__ void pad(const T* from, uint4* to, long long rows, int cols, int parts) {
  const long long part = blockIdx.x * 256ll + threadIdx.x, row = part / parts;
  const int col = (part - row * parts) * 8;
  await_inputs();
  if (row >= rows || col >= cols) return;
  const T* first = from + row * cols + col;
  const int shift = (u64)first / 2 % 8;
  const uint4* aligned = (const uint4*)(first - shift);
  to[part] = shifted(aligned[0], aligned[shift + min(8, cols - col) > 8], shift);
}
"""


def supports(case, params):
    return (
        case.device.capability == 90
        and case.dtype != "float32"
        and max(case.m, case.n, case.k) < 2**30
    )


@functools.cache
def card(device):
    return torch.cuda.get_device_properties(device)


def cdiv(size, step):
    return -(-size // step)


def padded(matrix, macros, overlap):
    rows, cols = matrix.shape
    if cols % 8 == 0:
        return matrix
    scratch = matrix.new_empty((rows, 64 * cdiv(cols, 64)))
    parts = scratch.shape[1] // 8
    pad = cuda_kernel(SOURCE, "pad", **macros)
    pad(cdiv(rows * parts, 256), 256, matrix, scratch, rows, cols, parts, overlap=overlap)
    return scratch[:, :cols]


@functools.lru_cache(1024)
def tile_for(tile, m, n, processors):
    def cost(height, width):  # Waves, each of which multiplies a tile and loads its edges.
        waves = cdiv(cdiv(m, height) * cdiv(n, width), processors)
        return waves * (height * width + 48 * (height + width))

    if tile == "auto":
        return min(TILES, key=lambda sides: cost(*sides))
    return tuple(map(int, tile.split("x")))


def run(a, b, bias=None, *, layout, tile, shared_operand, group, even_waves, overlap):
    linear = layout == "linear"
    (m, k), n = a.shape, b.shape[0 if linear else 1]
    c = a.new_empty((m, n))
    processors = card(a.device).multi_processor_count
    block_m, block_n = tile_for(tile, m, n, processors)
    cluster_m, cluster_n = 1 + (shared_operand == "b"), 1 + (shared_operand == "a")
    stage_bytes, other_bytes = 128 * (block_m + block_n), block_m * (block_n + 8) + 256
    stages = min(16, (card(a.device).shared_memory_per_block_optin - other_bytes) // stage_bytes)
    b_rows = 32 if block_n // 64 % cluster_m else 64
    macros = {
        "T": a.dtype, "KIND": "f16" if a.dtype == torch.float16 else "bf16",
        "BLOCK_M": block_m, "BLOCK_N": block_n, "B_ROWS": b_rows, "STAGES": stages,
        "CLUSTER_M": cluster_m, "CLUSTER_N": cluster_n, "GROUP": group,
        "LINEAR": linear, "BIASED": bias is not None, "ALIGNED": n % 8 == 0, "GATED": False,
    }  # fmt: skip
    cluster = cluster_m * cluster_n
    tiles = cdiv(m, block_m * cluster_m) * cdiv(n, block_n * cluster_n)
    clusters = min(tiles, processors // cluster)
    if even_waves:
        clusters = cdiv(tiles, cdiv(tiles, clusters))
    a, b = padded(a, macros, overlap), padded(b, macros, overlap)
    gemm = cuda_kernel(SOURCE, "gemm", **macros)
    left, right = gemm.tensor_map(a, (block_m // cluster_n, 64)), gemm.tensor_map(b, (b_rows, 64))
    gemm(
        clusters * cluster, 2 * block_m + 128, left, right, right, bias, c, m, n, k,
        shared=stages * stage_bytes + other_bytes, cluster=cluster, overlap=overlap,
    )  # fmt: skip
    return c
