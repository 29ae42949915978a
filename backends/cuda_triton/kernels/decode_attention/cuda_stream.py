"""Attention for one new token, in CUDA C++ for Hopper and later, where the batch fills the card.

A block has one whole cache. One thread streams it through a ring in shared memory, in contiguous
bulk copies, and each of the other warps takes 16 tokens of every stage. Rows are not swizzled:
with four warps or more, their bank conflicts hide behind the wait for memory.
"""

import math

import torch

from autoresearch.backends.cuda_triton import cuda_kernel

SPACE = {"warps": [8, 12, 4], "stages": [2, 3, 4], "overlap": [True, False]}

SOURCE = r"""
#include "parts/ampere.cuh"

#include "parts/hopper.cuh"

#include "parts/halves.cuh"

#include "parts/decoding.cuh"

constexpr int TOKENS = 16 * WARPS, THREADS = 32 * (WARPS + 1);

struct Shared {
  uint4 stages[STAGES][2][TOKENS][DIM / 8];
  WarpSums sums;
  u64 barriers[2 * STAGES];
};

extern "C" __global__ __launch_bounds__(THREADS) void decode_attention(
    const uint4* q, const T* k_cache, const T* v_cache, const int* lengths, u32* o,
    int kv_heads, int seq, float scale) {
  constexpr int PARTS = (GROUP + HEADS - 1) / HEADS;
  Shared& shared = *shared_memory<Shared>();
  const int warp = warp_index(), lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int member = blockIdx.x % PARTS * HEADS, heads = min(HEADS, GROUP - member);
  const long long cache = blockIdx.x / PARTS, first_head = cache * GROUP + member;
  const T* caches[2] = {k_cache + cache * seq * DIM, v_cache + cache * seq * DIM};
  Ring<STAGES> ring(__cvta_generic_to_shared(shared.barriers));

  if (threadIdx.x == 0) {
    // Memory has work while the kernel ahead ends, and while the length is read.
    UNROLL for (const T* own : caches) prefetch_chunks(own, 2 * DIM * min(2 * TOKENS, seq));
    ring.init(WARPS);
    publish_barriers();
  }
  __syncthreads();
  await_previous();
  const int length = __ldca(lengths + (u32)cache / kv_heads);

  if (warp == WARPS) {
    if (lane == 0)
      for (int corner = 0; corner < length; corner += TOKENS, ring.advance()) {
        const int bytes = 2 * DIM * min(TOKENS, length - corner);
        ring.claim(2 * bytes);
        UNROLL for (int which = 0; which < 2; which++)
          share_bytes<1>(__cvta_generic_to_shared(shared.stages[ring.slot][which]),
                         caches[which] + corner * DIM, bytes, ring.full());
      }
    __syncwarp();
  } else {
    uint4 queries[KEY_CHUNKS] = {};
    UNROLL for (int c = 0; c < KEY_CHUNKS; c++)
      if (g < heads && 4 * c + t < DIM / 8)
        queries[c] = __ldca(q + (first_head + g) * (DIM / 8) + 4 * c + t);
    Running running;
    Tile tile{};
    for (int corner = 16 * warp; corner < length; corner += TOKENS, ring.advance()) {
      const int live = min(16, length - corner);
      ring.await_full();
      // Rows past the length were not copied, and could hold a NaN.
      tile.each([&](uint4& to, int token, int chunk, int which) {
        to = shared.stages[ring.slot][which][16 * warp + min(token, live - 1)][chunk];
      });
      running.add(tile, queries, (1 << live) - 1, scale);
      __syncwarp();
      if (lane == 0) arrive(ring.free());
    }
    running.store(shared.sums, warp);
  }
  release_next();
  __syncthreads();
  for (int item = threadIdx.x; item < heads * PAIRS; item += THREADS)
    o[first_head * PAIRS + item] = shared.sums.of(item).mean();
}
"""
MOST_HEADS = 8


def shared_bytes(group, dim, warps, stages):
    return stages * (64 * warps * dim + 16) + warps * min(group, MOST_HEADS) * (4 * dim + 8)


def supports(case, params):
    group = case.heads // case.kv_heads
    needed = shared_bytes(group, case.head_dim, params["warps"], params["stages"])
    return (
        case.device.capability >= 90
        and case.dtype != "float32"
        and case.head_dim % 8 == 0
        and case.head_dim <= 256
        and case.seq < 1 << 22
        and needed <= case.device.shared_memory
    )


def run(q, k_cache, v_cache, lengths, *, warps, stages, overlap):
    (batch, kv_heads, seq, dim), o = k_cache.shape, torch.empty_like(q)
    group = q.shape[1] // kv_heads
    kernel = cuda_kernel(
        SOURCE, "decode_attention", T=q.dtype, DIM=dim, GROUP=group, HEADS=min(group, MOST_HEADS),
        WARPS=warps, STAGES=stages,
    )  # fmt: skip
    kernel(
        batch * kv_heads * -(-group // MOST_HEADS), 32 * (warps + 1),
        q, k_cache, v_cache, lengths, o, kv_heads, seq, math.log2(math.e) / math.sqrt(dim),
        shared=shared_bytes(group, dim, warps, stages), overlap=overlap,
    )  # fmt: skip
    return o
