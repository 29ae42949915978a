"""A persistent GEMM for Hopper and later, whose tiles are moved by the copy engine (TMA).

Each program walks over many tiles in one flattened loop, so the next tile's loads run under this
tile's epilogue. Storing the result in halves frees shared memory for a deeper pipeline. With
`even_waves`, only as many programs start as keep every wave full, which leaves their power to the
others. The copy engine clips ragged edges itself, but needs rows that are multiples of 16 bytes.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

SPACE = {
    "block_m": [128, 256, 64],
    "block_n": [256, 128, 64],
    "block_k": [64, 128, 32],
    "group": [8, 16, 4, 32, 2],
    "warps": [8, 4],
    "stages": [3, 4, 5, 6],
    "halves": [True, False],
    "even_waves": [False, True],
}


def supports(case, params):
    m, n, k = params["block_m"], params["block_n"], params["block_k"]
    shared_bytes = 2 * (m + n) * k * params["stages"] + m * n * (1 if params["halves"] else 2)
    return (
        case.device.capability >= 90
        and case.dtype != "float32"
        and case.n % 8 == 0
        and case.k % 8 == 0
        and shared_bytes <= case.device.shared_memory
        and 32 <= m * n // (32 * params["warps"]) <= 128
    )


@triton.jit
def corner(tile, m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP: tl.constexpr):
    tiles_n = tl.cdiv(n, BLOCK_N)
    first = tile // (GROUP * tiles_n) * GROUP
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - first, GROUP)
    place = tile % (GROUP * tiles_n)
    return (first + place % height) * BLOCK_M, place // height * BLOCK_N


@triton.jit
def gemm(
    a, b, bias, c, m, n, k,
    LINEAR: tl.constexpr, HALVES: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    programs = tl.num_programs(0)
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    # The epilogue counts tiles for itself: sharing the loads' counter would tie the two together.
    finished = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), tiles, programs, flatten=True):
        row, col = corner(tile, m, n, BLOCK_M, BLOCK_N, GROUP)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(k, BLOCK_K)):
            left = a.load([row, step * BLOCK_K])
            right = b.load([col, step * BLOCK_K]).T if LINEAR else b.load([step * BLOCK_K, col])
            total = tl.dot(left, right, total)
        finished += programs
        out_row, out_col = corner(finished, m, n, BLOCK_M, BLOCK_N, GROUP)
        if bias is not None:
            cols = out_col + tl.arange(0, BLOCK_N)[None, :]
            total += tl.load(bias + cols, cols < n).to(tl.float32)
        if HALVES:
            low, high = total.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
            c.store([out_row, out_col], low.to(c.dtype))
            c.store([out_row, out_col + BLOCK_N // 2], high.to(c.dtype))
        else:
            c.store([out_row, out_col], total.to(c.dtype))


@functools.cache
def processors(device):
    return torch.cuda.get_device_properties(device).multi_processor_count


def run(
    a, b, bias=None, *, layout, block_m, block_n, block_k, group, warps, stages, halves, even_waves
):
    linear = layout == "linear"
    (m, k), n = a.shape, b.shape[0 if linear else 1]
    c = a.new_empty((m, n))
    tiles = triton.cdiv(m, block_m) * triton.cdiv(n, block_n)
    programs = min(tiles, processors(a.device))
    if even_waves:
        programs = triton.cdiv(tiles, triton.cdiv(tiles, programs))
    gemm[(programs,)](
        TensorDescriptor.from_tensor(a, [block_m, block_k]),
        TensorDescriptor.from_tensor(b, [block_n, block_k] if linear else [block_k, block_n]),
        bias,
        TensorDescriptor.from_tensor(c, [block_m, block_n // 2 if halves else block_n]),
        m, n, k, linear, halves, group, block_m, block_n, block_k,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return c
