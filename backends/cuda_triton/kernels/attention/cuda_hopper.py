"""Persistent flash attention for Hopper, in CUDA C++.

Two threads feed rings of keys and values through the copy engine (TMA). Two warpgroups each hold 64
queries in registers. Each step starts this block's scores and the last block's weighted values
together, and takes the softmax while the latter run; with `take_turns`, one warpgroup's softmax
also runs under the other's products. Steps carry on across tiles, so the pipeline never drains.

Keys go from the diagonal backwards, so only a tile's first step is masked. Causal tiles differ in
length: `paired` gives a block a long and a short one of the same head, which keeps that head in L2;
otherwise all go longest first. The running maximum moves only when it is `slack` doublings behind,
which spares most rescalings of the output.
"""

import functools
import math

import torch

from autoresearch.backends.cuda_triton import cuda_kernel

SPACE = {
    "stages": [2, 3, 4],
    "take_turns": [False, True],
    "paired": [True, False],
    "slack": [6, 0],
    "overlap": [True, False],
}

SOURCE = r"""
#include "parts/hopper.cuh"

constexpr int SLAB_BYTES = 128 * 128, TILE_BYTES = WIDTH / 64 * SLAB_BYTES;
constexpr int OUT_PITCH = 2 * WIDTH + 16, OUT_BYTES = 8 * OUT_PITCH;  // Eight rows a warp.

// This block's tiles, each 128 queries of one head.
struct Work {
  int heads, tiles, round = -1, head = 0, tile = 0;
  INLINE bool next() {
    const int block = blockIdx.x, blocks = gridDim.x;
    round++;
    if (CAUSAL && PAIRED) {
      if (round % 2 && 2 * tile != tiles - 1) return tile = tiles - 1 - tile, true;
      round += round % 2;
      const int pair = round / 2 * blocks + block, pairs = (tiles + 1) / 2;
      head = pair / pairs, tile = tiles - 1 - pair % pairs;
      return head < heads;
    }
    const int item = round * blocks + (round % 2 ? blocks - 1 - block : block);
    head = CAUSAL ? item % heads : item / tiles;
    tile = CAUSAL ? tiles - 1 - item / heads : item % tiles;
    return item < heads * tiles;
  }
  INLINE int last_block() const { return CAUSAL ? tile : tiles - 1; }
};

template <int SIZE>
INLINE void feed(Ring<SIZE>& ring, u32 buffers, const TensorMap& map, int head, int block) {
  ring.claim(TILE_BYTES);
  UNROLL for (int i = 0; i < WIDTH / 64; i++)
    load_box(buffers + ring.slot * TILE_BYTES + i * SLAB_BYTES, map, ring.full(),
             head, block * 128, i * 64);
  ring.advance();
}

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

extern "C" __global__ __launch_bounds__(384, 1) void attention(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
    const __grid_constant__ TensorMap v, T* o, int heads, int group, int seq, float scale) {
  const u32 q_buffer = shared_base(), k_buffers = q_buffer + TILE_BYTES;
  const u32 v_buffers = k_buffers + STAGES * TILE_BYTES, staging = v_buffers + STAGES * TILE_BYTES;
  const int warp = warp_index(), lane = threadIdx.x % 32;
  Ring<1> q_ring(staging + 8 * OUT_BYTES);
  Ring<STAGES> k_ring(q_ring.barriers + 16), v_ring(k_ring.barriers + 16 * STAGES);
  Work work{heads, (seq + 127) / 128};
  if (threadIdx.x == 0) q_ring.init(8), k_ring.init(8), v_ring.init(8), publish_barriers();
  if (threadIdx.x == 32) prefetch(q), prefetch(k), prefetch(v);
  __syncthreads();
  await_inputs();

  if (warp >= 8) {
    give_registers<40>();
    if (warp == 8 && elected())
      while (work.next()) {
        feed(q_ring, q_buffer, q, work.head, work.tile);
        for (int j = work.last_block(); j >= 0; j--)
          feed(k_ring, k_buffers, k, work.head / group, j);
      }
    if (warp == 9 && elected())
      while (work.next())
        for (int j = work.last_block(); j >= 0; j--)
          feed(v_ring, v_buffers, v, work.head / group, j);
    return;
  }

  take_registers<232>();
  // A thread has parts of two rows, eight apart: element i belongs to row i / 2 % 2.
  u32 queries[WIDTH / 4], weights[32];
  float scores[64], out[WIDTH / 2], top[2] = {}, total[2], shrink[2];
  bool moved;

  auto release = [&](auto& ring) {
    if (lane == 0) arrive(ring.free());
    ring.advance();
  };
  auto await_turn = [&] { if (TAKE_TURNS) PTX("bar.sync %0, 256;" ::"r"(1 + warp / 4)); };
  auto pass_turn = [&] { if (TAKE_TURNS) PTX("bar.arrive %0, 256;" ::"r"(2 - warp / 4)); };
  auto load_queries = [&] {
    q_ring.await_full();
    UNROLL for (int i = 0; i < WIDTH / 16; i++) {
      const int chunk = (i % 4 * 2 + lane / 16) ^ lane % 8;
      u32* r = queries + 4 * i;
      PTX("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
          : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
          : "r"(q_buffer + i / 4 * SLAB_BYTES + (warp * 16 + lane % 16) * 128 + chunk * 16));
    }
  };
  auto start_scores = [&] {
    const u64 keys = operand(k_buffers + k_ring.slot * TILE_BYTES);
    k_ring.await_full();
    await_turn();
    mma_begin();
    UNROLL for (int i = 0; i < WIDTH / 16; i++)
      Mma<128>::run<0>(
          scores, queries + 4 * i, keys + i / 4 * (SLAB_BYTES >> 4) + i % 4 * ALONG_ROW, i);
    mma_commit();
  };
  auto start_values = [&] {
    const u64 values = operand(v_buffers + v_ring.slot * TILE_BYTES, SLAB_BYTES);
    v_ring.await_full();
    mma_begin();
    UNROLL for (int i = 0; i < 8; i++)
      Mma<WIDTH>::run<1>(out, weights + 4 * i, values + i * DOWN_ROWS, 1);
    mma_commit();
  };
  auto finish_values = [&] {
    // This passes at once, but its branch stops ptxas from lifting the wait over the softmax.
    v_ring.await_full();
    mma_await<0>(), pin(out), pin(weights), release(v_ring);
  };
  auto softmax = [&](bool first) {
    pin(scores);
    release(k_ring);
    if (first) release(q_ring);
    float peak[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const int last = CAUSAL ? warp * 16 + lane / 4 + 8 * r : (seq - 1) % 128;
      // The shuffle stops ptxas from keeping the results of 64 comparisons in registers.
      const int limit = first ? __shfl_sync(~0u, last - lane % 4 * 2, lane) : 0;
      float part[4];
      UNROLL for (int j = 0; j < 32; j++) {
        float& score = scores[j / 2 * 4 + 2 * r + j % 2];
        if (first && j / 2 * 8 + j % 2 > limit) score = __int_as_float(0xff800000);
        part[j % 4] = j < 4 ? score : fmaxf(part[j % 4], score);
      }
      peak[r] = fmaxf(fmaxf(part[0], part[1]), fmaxf(part[2], part[3]));
      peak[r] = fmaxf(peak[r], __shfl_xor_sync(~0u, peak[r], 1));
      peak[r] = fmaxf(peak[r], __shfl_xor_sync(~0u, peak[r], 2)) * scale;
    }
    moved = first || !SLACK || __any_sync(~0u, fmaxf(peak[0] - top[0], peak[1] - top[1]) > SLACK);
    UNROLL for (int r = 0; r < 2; r++) {
      const float new_top = first ? peak[r] : moved ? fmaxf(top[r], peak[r]) : top[r];
      shrink[r] = first ? 0 : power_of_two(top[r] - new_top);
      total[r] = first ? 0 : total[r] * shrink[r];
      top[r] = new_top;
    }
    UNROLL for (int i = 0; i < 64; i++) {
      scores[i] = power_of_two(fmaf(scores[i], scale, -top[i / 2 % 2]));
      total[i / 2 % 2] += scores[i];
    }
    pin(scores);
  };
  auto round_weights = [&] {
    UNROLL for (int i = 0; i < 32; i++) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
    pin(weights), pin(out);
  };
  auto store = [&](int head, int tile, float first_total, float second_total) {
    constexpr int LANES = WIDTH / 8;  // For one row.
    const int row = tile * 128 + warp * 16 + lane / LANES, col = lane % LANES * 8;
    const u32 own = staging + warp * OUT_BYTES, from = own + lane / LANES * OUT_PITCH + 2 * col;
    T* to = o + (long long)(head * seq + row) * HEAD_DIM + col;
    UNROLL for (int r = 0; r < 2; r++) {
      float sum = r ? second_total : first_total;
      sum += __shfl_xor_sync(~0u, sum, 1);
      const float inverse = __fdividef(1, sum + __shfl_xor_sync(~0u, sum, 2));
      UNROLL for (int i = 0; i < WIDTH / 32; i++) {
        u32 pairs[4];
        UNROLL for (int j = 0; j < 4; j++)
          pairs[j] = pack(out[16 * i + 4 * j + 2 * r] * inverse,
                          out[16 * i + 4 * j + 2 * r + 1] * inverse);
        store_matrices(own + lane % 8 * OUT_PITCH + lane / 8 * 16 + i * 64, pairs);
      }
      __syncwarp();
      UNROLL for (int i = 0; i < 8; i += 32 / LANES) {
        const uint4 value = shared_at<uint4>(from + i * OUT_PITCH);
        if (row + 8 * r + i < seq && col < HEAD_DIM) *(uint4*)(to + (8 * r + i) * HEAD_DIM) = value;
      }
      __syncwarp();
    }
  };

  if (warp >= 4) pass_turn();
  work.next();
  load_queries(), start_scores(), pass_turn();
  mma_await<0>(), softmax(true);
  while (true) {
    UNROLL for (int i = 0; i < WIDTH / 2; i++) out[i] = 0;
    round_weights();
    _Pragma("unroll 1") for (int left = work.last_block(); left > 0; left--) {
      start_scores(), start_values(), pass_turn();
      mma_await<1>(), softmax(false);
      finish_values();
      if (moved) { UNROLL for (int i = 0; i < WIDTH / 2; i++) out[i] *= shrink[i / 2 % 2]; }
      round_weights();
    }
    const int head = work.head, tile = work.tile;
    const float first_total = total[0], second_total = total[1];
    if (!work.next()) {
      start_values(), finish_values(), store(head, tile, first_total, second_total);
      if (warp < 4) await_turn();  // Takes the other warpgroup's last signal.
      return;
    }
    load_queries(), start_scores(), start_values(), pass_turn();
    mma_await<1>(), softmax(true);
    finish_values(), store(head, tile, first_total, second_total);
  }
}
"""


def shared_bytes(width, stages):
    return 256 * width * (1 + 2 * stages) + 64 * (2 * width + 16) + 256


def supports(case, params):
    width = 64 if case.head_dim <= 64 else 128
    return (
        case.device.capability == 90
        and case.dtype != "float32"
        and case.head_dim <= 128
        and case.head_dim % 8 == 0
        and case.batch * case.heads * case.seq < 2**30
        and shared_bytes(width, params["stages"]) <= case.device.shared_memory
        and (case.causal or params["paired"])
    )


@functools.cache
def processors(device):
    return torch.cuda.get_device_properties(device).multi_processor_count


def run(q, k, v, *, causal, stages, take_turns, paired, slack, overlap):
    batch, heads, seq, head_dim = q.shape
    o = torch.empty_like(q)
    width, tiles = 64 if head_dim <= 64 else 128, -(-seq // 128)
    attention = cuda_kernel(
        SOURCE, "attention", T=q.dtype, KIND="f16" if q.dtype == torch.float16 else "bf16",
        WIDTH=width, CAUSAL=causal, STAGES=stages, TAKE_TURNS=take_turns, PAIRED=paired,
        SLACK=slack, HEAD_DIM=head_dim,
    )  # fmt: skip
    items = batch * heads * (-(-tiles // 2) if causal and paired else tiles)
    attention(
        min(items, processors(q.device)), 384,
        *(attention.tensor_map(x.view(-1, seq, head_dim), (1, 128, 64)) for x in (q, k, v)),
        o, batch * heads, heads // k.shape[1], seq, math.log2(math.e) / head_dim**0.5,
        shared=shared_bytes(width, stages), overlap=overlap,
    )  # fmt: skip
    return o
