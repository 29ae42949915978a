"""The MLP as two persistent GEMMs for Hopper, in CUDA C++.

In the first, half of each tile's columns come from `w_gate` and half from `w_up`, so neither
product reaches memory. The activation is applied as a tile is stored, which happens under the next
tile's wgmma. Blocks pair up in clusters and read the weights from L2 once.
"""

import functools

import torch

from autoresearch.backends.cuda_triton import cuda_kernel

SPACE = {
    "up_n": [256, 128],
    "down_n": [256, 128, 192, 64],
    "up_group": [8, 4, 16],
    "down_group": [4, 8, 2],
    "cluster": [2, 1],
    "even_waves": [True, False],
    "overlap": [True, False],
}
BLOCK_M = 128

SOURCE = r"""
#include "parts/hopper.cuh"
#include "parts/hopper_gemm.cuh"
"""


def supports(case, params):
    return (
        case.device.capability == 90
        and case.dtype != "float32"
        and case.dim % 8 == 0
        and case.hidden % 8 == 0
        and max(case.m, case.dim, case.hidden) < 2**30
    )


@functools.cache
def card(device):
    return torch.cuda.get_device_properties(device)


def cdiv(size, step):
    return -(-size // step)


def product(a, weights, block_n, group, cluster, even_waves, overlap):
    (m, k), n = a.shape, weights[0].shape[0]
    c = a.new_empty((m, n))
    stage_bytes, other_bytes = 128 * (BLOCK_M + block_n), BLOCK_M * (block_n + 8) + 256
    stages = (card(a.device).shared_memory_per_block_optin - other_bytes) // stage_bytes
    b_rows = 32 if block_n // 64 % cluster else 64
    gemm = cuda_kernel(
        SOURCE, "gemm", T=a.dtype, KIND="f16" if a.dtype == torch.float16 else "bf16",
        BLOCK_M=BLOCK_M, BLOCK_N=block_n, B_ROWS=b_rows, STAGES=stages,
        CLUSTER_M=cluster, CLUSTER_N=1, GROUP=group,
        LINEAR=True, BIASED=False, ALIGNED=True, GATED=len(weights) == 2,
    )  # fmt: skip
    tiles = cdiv(m, BLOCK_M * cluster) * cdiv(n, block_n // len(weights))
    clusters = min(tiles, card(a.device).multi_processor_count // cluster)
    if even_waves:
        clusters = cdiv(tiles, cdiv(tiles, clusters))
    maps = [gemm.tensor_map(weight, (b_rows, 64)) for weight in weights]
    gemm(
        clusters * cluster, 2 * BLOCK_M + 128,
        gemm.tensor_map(a, (BLOCK_M, 64)), maps[0], maps[-1], None, c, m, n, k,
        shared=stages * stage_bytes + other_bytes, cluster=cluster, overlap=overlap,
    )  # fmt: skip
    return c


def run(x, w_gate, w_up, w_down, *, up_n, down_n, up_group, down_group, **common):
    hidden = product(x, [w_gate, w_up], up_n, up_group, **common)
    return product(hidden, [w_down], down_n, down_group, **common)
