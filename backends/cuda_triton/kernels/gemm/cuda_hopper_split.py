"""A GEMM for Hopper whose output has too few tiles to fill the card, in CUDA C++.

The blocks of a cluster share one tile's k, and add their sums through each other's shared memory:
one launch, no scratch, and the same bits every time. It computes the transposed product, since
wgmma always takes 64 rows but as few as 8 columns.
"""

import functools

import torch

from autoresearch.backends.cuda_triton import cuda_kernel

SPACE = {
    "block_n": [64, 128],
    "most_m": [128, 64, 256],
    "blocks_a_processor": [1, 2, 4],
    "kilobytes": [100, 200, 64, 40],
    "overlap": [True, False],
}

SOURCE = r"""
#include "parts/hopper.cuh"

constexpr int WARPS = BLOCK_N / 16, THREADS = 32 * WARPS + 32;
constexpr int B_BYTES = BLOCK_N * 128, STAGE_BYTES = B_BYTES + BLOCK_M * 128;
constexpr int PITCH = 4 * (BLOCK_N + 4);

extern "C" __global__ __launch_bounds__(THREADS) void gemm(
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
    const T* bias, T* c, int m, int n, int k) {
  const u32 stages = shared_base();
  const int warp = warp_index(), lane = threadIdx.x % 32;
  const int split = blockIdx.x % SPLITS, tile = blockIdx.x / SPLITS, high = (m - 1) / BLOCK_M + 1;
  const int row = tile % high * BLOCK_M, col = tile / high * BLOCK_N, steps = (k + 63) / 64;
  const int first = steps * split / SPLITS, last = steps * (split + 1) / SPLITS;
  Ring<STAGES> ring(stages + BUFFER_BYTES);
  if (threadIdx.x == 0) ring.init(WARPS), publish_barriers();
  if (threadIdx.x == 32) prefetch(a), prefetch(b);
  __syncthreads();
  await_inputs();

  if (warp == WARPS) {
    if (elected()) for (int step = first; step < last; step++, ring.advance()) {
      const u32 stage = stages + ring.slot * STAGE_BYTES;
      ring.claim(STAGE_BYTES);
      UNROLL for (int i = 0; i < BLOCK_N; i += 64)
        load_box(stage + i * 128, b, ring.full(), LINEAR ? col + i : step * 64,
                 LINEAR ? step * 64 : col + i);
      load_box(stage + B_BYTES, a, ring.full(), row, step * 64);
    }
    __syncwarp();
  } else {
    float sums[BLOCK_M / 2] = {};
    u32 in_use = 0;
    pin(sums);
    for (int step = first; step < last; step++, ring.advance()) {
      const u32 stage = stages + ring.slot * STAGE_BYTES;
      const u64 left = operand(stage + warp / 4 * 8192, 8192), right = operand(stage + B_BYTES);
      ring.await_full();
      mma_begin();
      UNROLL for (int i = 0; i < 4; i++)
        Mma<BLOCK_M>::run<!LINEAR, 0>(
            sums, left + i * (LINEAR ? ALONG_ROW : DOWN_ROWS), right + i * ALONG_ROW, 1);
      mma_commit();
      mma_await<1>();
      if (step > first && lane == 0) arrive(in_use);
      in_use = ring.free();
    }
    mma_await<0>();
    pin(sums);
    PTX("bar.sync 1, %0;" ::"n"(32 * WARPS));  // The sums overwrite the stages.
    UNROLL for (int i = 0; i < BLOCK_M / 2; i++)
      shared_at<float>(stages + (i / 4 * 8 + lane % 4 * 2 + i % 2) * PITCH
                       + 4 * (warp * 16 + lane / 4 + i / 2 % 2 * 8)) = sums[i];
  }
  SPLITS > 1 ? cluster_sync() : __syncthreads();

  constexpr int QUADS = BLOCK_M * BLOCK_N / 4 / SPLITS, TURNS = (QUADS - 1) / THREADS + 1;
  constexpr int AT_ONCE = TURNS * SPLITS <= 16 ? TURNS : 16 / SPLITS;
  for (int turn = 0; turn < TURNS; turn += AT_ONCE) {
    float4 parts[AT_ONCE][SPLITS];
    UNROLL for (int i = 0; i < AT_ONCE; i++) {  // All loads first: another block's memory is far.
      const int quad = split * QUADS + min((turn + i) * THREADS + (int)threadIdx.x, QUADS - 1);
      const u32 place = stages + quad * 4 / BLOCK_N * PITCH + quad * 4 % BLOCK_N * 4;
      UNROLL for (int rank = 0; rank < SPLITS; rank++) {
        float4& p = parts[i][rank];
        if (SPLITS == 1) p = shared_at<float4>(place);
        else PTX("ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [%4];"
                 : "=f"(p.x), "=f"(p.y), "=f"(p.z), "=f"(p.w) : "r"(in_block(place, rank)));
      }
    }
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const int own = (turn + i) * THREADS + threadIdx.x, element = 4 * (split * QUADS + own);
      const int y = row + element / BLOCK_N, x = col + element % BLOCK_N;
      if (own >= QUADS || y >= m || x >= n) continue;
      float4 s = {};
      if (bias) s = {(float)bias[x], (float)bias[x + 1], (float)bias[x + 2], (float)bias[x + 3]};
      for (const float4& p : parts[i]) s.x += p.x, s.y += p.y, s.z += p.z, s.w += p.w;
      *(uint2*)(c + (long long)y * n + x) = {pack(s.x, s.y), pack(s.z, s.w)};
    }
  }
  if (SPLITS > 1) cluster_meet();  // No block may leave while another still reads from it.
}
"""


def supports(case, params):
    return (
        case.device.capability == 90
        and case.dtype != "float32"
        and case.n % 8 == 0
        and case.k % 8 == 0
        and max(case.n, case.k) < 2**30
        and case.m <= 2048
        and params["blocks_a_processor"] * params["kilobytes"] <= 200
    )


@functools.cache
def processors(device):
    return torch.cuda.get_device_properties(device).multi_processor_count


def run(a, b, bias=None, *, layout, block_n, most_m, blocks_a_processor, kilobytes, overlap):
    linear = layout == "linear"
    (m, k), n = a.shape, b.shape[0 if linear else 1]
    c = a.new_empty((m, n))
    block_m = min(most_m, max(8, 1 << (m - 1).bit_length()))
    tiles = -(-m // block_m) * -(-n // block_n)
    room = min(blocks_a_processor * processors(a.device) // tiles, k // 128)
    splits = next(count for count in (8, 4, 2, 1) if count <= max(1, room))
    stage_bytes = 128 * (block_m + block_n)
    stages = max(2, 1024 * kilobytes // stage_bytes)
    buffer_bytes = max(stages * stage_bytes, 4 * block_m * (block_n + 4))
    gemm = cuda_kernel(
        SOURCE, "gemm", T=a.dtype, KIND="f16" if a.dtype == torch.float16 else "bf16",
        BLOCK_M=block_m, BLOCK_N=block_n, SPLITS=splits, STAGES=stages, LINEAR=linear,
        BUFFER_BYTES=buffer_bytes,
    )  # fmt: skip
    gemm(
        tiles * splits, 2 * block_n + 32,
        gemm.tensor_map(a, (block_m, 64)), gemm.tensor_map(b, (64, 64)), bias, c, m, n, k,
        shared=buffer_bytes + 16 * stages, cluster=splits, overlap=overlap,
    )  # fmt: skip
    return c
