"""A decode step of attention in one launch, in CUDA C++ for Hopper and later.

At small batches the time is latency, so a warp asks for all that it needs at once: its first 16
keys and values, straight into the tensor cores' operands; the mask of up to 32 such tiles, so that
it can skip hidden ones; and a head to norm and rotate. A cluster shares one cache. Its blocks send
their sums into each other's shared memory, and each finishes a part of the result. Before they
wait for the kernel ahead, warps prefetch their first tiles into L2.
"""

import functools
import math

import torch

from autoresearch.backends.cuda_triton import cuda_kernel

SPACE = {"warps": [8, 4, 16], "most_splits": [8, 16], "overlap": [True]}

SOURCE = r"""
#include "parts/ampere.cuh"

#include "parts/hopper.cuh"

#include "parts/halves.cuh"

enum { none, halves, interleaved, rms, rms_offset };

// A block has HEADS query heads of a group. The new key and value follow them in `rows`.
constexpr int THREADS = 32 * WARPS, PAIRS = DIM / 2, ITEMS = HEADS * PAIRS;
constexpr int KEY_CHUNKS = (DIM + 31) / 32, VALUE_CHUNKS = (DIM + 63) / 64;
constexpr int PORTION = (ITEMS + SPLITS - 1) / SPLITS, STRIDE = 16 * WARPS * SPLITS;
constexpr float LOWEST = -1e30f;  // A running maximum of -inf would give NaN.

// Two elements of a head's result over some tokens, weighted by 2 ^ (score - top).
struct alignas(16) Sum { float x, y, top, total; };

struct Shared {
  Sum received[SPLITS][PORTION];
  uint4 rows[HEADS + 2][DIM / 8];
  float2 results[WARPS][ITEMS], weights[WARPS][HEADS];
  u64 barrier;
};

INLINE float power(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <int COUNT, class Part> INLINE Sum merged(Part part) {
  Sum parts[COUNT], sum{0, 0, LOWEST, 0};
  UNROLL for (int i = 0; i < COUNT; i++) parts[i] = part(i), sum.top = max(sum.top, parts[i].top);
  UNROLL for (const Sum& each : parts) {
    const float weight = power(each.top - sum.top);
    sum.x += each.x * weight, sum.y += each.y * weight, sum.total += each.total * weight;
  }
  return sum;
}

INLINE u32 transposed(u32 matrix) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}
INLINE void send(u32 to, Sum sum, u32 barrier) {
  PTX("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];"
      ::"r"(to), "f"(sum.x), "f"(sum.y), "f"(sum.top), "f"(sum.total), "r"(barrier));
}

// Sixteen tokens. Lane 4g + t has keys g and g + 8, and values 2t, 2t + 1, 2t + 8 and 2t + 9.
struct Tile {
  uint4 keys[2][KEY_CHUNKS];
  Eight values[4][VALUE_CHUNKS];

  // Calls `visit(chunk, token, which chunk of its row, whether a value)` for each.
  template <class Visit> INLINE void each(Visit visit) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    UNROLL for (int i = 0; i < 2; i++)
      UNROLL for (int c = 0; c < KEY_CHUNKS; c++)
        if (DIM % 32 == 0 || 4 * c + t < DIM / 8) visit(keys[i][c], g + 8 * i, 4 * c + t, 0);
    UNROLL for (int i = 0; i < 4; i++)
      UNROLL for (int c = 0; c < VALUE_CHUNKS; c++)
        if (DIM % 64 == 0 || 8 * c + g < DIM / 8)
          visit(values[i][c].bits, 2 * t + i % 2 + i / 2 * 8, 8 * c + g, 1);
  }
};

// Two elements of a head that rotate together, and what they meet on the way.
struct Pair { T x[2], weight[2], cos[2], sin[2]; };
INLINE int element(int pair, int i) { return ROPE == halves ? pair + i * PAIRS : 2 * pair + i; }

extern "C" __global__ __launch_bounds__(THREADS) void attention_step(
    const T* q, const T* k, const T* v, T* k_cache, T* v_cache, const long long* position,
    const uint8_t* mask, float scale, const T* cos, const T* sin, const T* q_weight,
    const T* k_weight, float eps, T* o, int kv_heads, int seq) {
  constexpr int PARTS = (GROUP + HEADS - 1) / HEADS;
  Shared& shared = *shared_memory<Shared>();
  const int warp = warp_index(), lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int split = blockIdx.x % SPLITS, member = blockIdx.x / SPLITS % PARTS * HEADS;
  const long long cache = blockIdx.x / (SPLITS * PARTS), batch = (u32)cache / kv_heads;
  const int heads = min(HEADS, GROUP - member), first = 16 * (warp * SPLITS + split);
  uint4* caches[2] = {(uint4*)(k_cache + cache * seq * DIM), (uint4*)(v_cache + cache * seq * DIM)};
  const u32 barrier = __cvta_generic_to_shared(&shared.barrier);
  const int finishes = max(0, min(PORTION, ITEMS - split * PORTION));

  if (first < seq && lane == 0)
    UNROLL for (uint4* own : caches)
      prefetch_chunks(own + first * (DIM / 8), 2 * DIM * min(16, seq - first));
  if (NORM != none && threadIdx.x == 0)
    prefetch_chunks(q_weight, 2 * DIM), prefetch_chunks(k_weight, 2 * DIM);
  if (SPLITS > 1) {
    if (threadIdx.x == 0) {
      barrier_init(barrier, 1);
      expect(barrier, SPLITS * finishes * sizeof(Sum));
      publish_barriers();
    }
    __syncwarp();
    cluster_meet();
  }
  await_previous();
  release_next();

  constexpr int ROUNDS = (HEADS + 2 + WARPS - 1) / WARPS, EACH = (PAIRS + 31) / 32;
  Pair pairs[ROUNDS][EACH];
  UNROLL for (int round = 0; round < ROUNDS; round++) {
    const int row = warp + round * WARPS;
    const T* from = (row == HEADS ? k : v) + cache * DIM;
    if (row < HEADS) from = q + (cache * GROUP + member + min(row, heads - 1)) * DIM;
    UNROLL for (int j = 0; j < EACH; j++)
      UNROLL for (int i = 0; i < 2; i++) {
        const int at = element(min(lane + 32 * j, PAIRS - 1), i);
        Pair& pair = pairs[round][j];
        pair.x[i] = __ldca(from + at);
        if (NORM != none) pair.weight[i] = __ldca((row < HEADS ? q_weight : k_weight) + at);
        if (ROPE != none) pair.cos[i] = __ldca(cos + batch * DIM + at);
        if (ROPE != none) pair.sin[i] = __ldca(sin + batch * DIM + at);
      }
  }
  const int place = __ldca(position);
  mask += batch * seq;
  // A bit for each token of the tile that this lane looks at.
  auto shown_from = [&](int start) {
    const int corner = start + lane * STRIDE;
    u32 bits = 0;
    if (WHOLE_TILES) {
      const Eight flags{corner < seq ? __ldca((const uint4*)(mask + corner)) : uint4{}};
      UNROLL for (int i = 0; i < 4; i++)
        bits |= (flags.pairs[i] & 0x01010101) * 0x01020408 >> 24 << 4 * i;
    } else {
      UNROLL for (int i = 0; i < 16; i++) bits |= (corner + i < seq && mask[corner + i]) << i;
    }
    return bits;
  };
  Tile tile{};
  auto load = [&](int corner) {
    tile.each([&](uint4& to, int token, int chunk, int which) {
      to = __ldcs(caches[which] + min(corner + token, seq - 1) * (DIM / 8) + chunk);
    });
  };
  load(first);
  u32 shown = shown_from(first);

  UNROLL for (int round = 0; round < ROUNDS; round++) {
    const int row = warp + round * WARPS;
    float squares = 0;
    UNROLL for (int j = 0; j < EACH; j++)
      UNROLL for (float x : pairs[round][j].x) squares += lane + 32 * j < PAIRS ? x * x : 0;
    UNROLL for (int i = 1; i < (NORM == none ? 0 : 32); i *= 2)
      squares += __shfl_xor_sync(~0u, squares, i);
    const float shrink = rsqrtf(squares * (1.0f / DIM) + eps);
    UNROLL for (int j = 0; j < EACH; j++) {
      const Pair& pair = pairs[round][j];
      float x[2] = {pair.x[0], pair.x[1]};
      UNROLL for (int i = 0; i < (NORM == none ? 0 : 2); i++)
        x[i] *= shrink * (float(pair.weight[i]) + (NORM == rms_offset));
      UNROLL for (int i = 0; i < 2; i++) {
        float y = x[i];
        if (ROPE != none) y = y * float(pair.cos[i]) + (i ? x[0] : -x[1]) * float(pair.sin[i]);
        if (row < HEADS + 2 && lane + 32 * j < PAIRS)
          ((T*)shared.rows[row])[element(lane + 32 * j, i)] = row > HEADS ? pair.x[i] : T(y);
      }
    }
  }
  __syncthreads();
  uint4 queries[KEY_CHUNKS] = {};
  UNROLL for (int c = 0; c < KEY_CHUNKS; c++)
    if (g < HEADS && 4 * c + t < DIM / 8) queries[c] = shared.rows[g][4 * c + t];

  // Tokens, and then elements, are the rows of the products. A lane's columns are two heads.
  float tops[2] = {LOWEST, LOWEST}, totals[2] = {}, results[VALUE_CHUNKS][4][4] = {};
  for (int start = first; start < seq; start += 32 * STRIDE) {
    if (start != first) shown = shown_from(start);
    for (u32 left = __ballot_sync(~0u, shown); left; left &= left - 1) {
      const int turn = __ffs(left) - 1, corner = start + turn * STRIDE;
      if (corner != first) load(corner);
      if ((u32)(place - corner) < 16)
        tile.each([&](uint4& to, int token, int chunk, int which) {
          if (corner + token == place) to = shared.rows[HEADS + which][chunk];
        });
      const u32 live = __shfl_sync(~0u, shown, turn) >> g;
      float scores[4] = {}, decays[2];
      UNROLL for (int c = 0; c < KEY_CHUNKS; c++)
        mma_halves(scores, tile.keys[0][c], tile.keys[1][c], queries[c]);
      UNROLL for (int h = 0; h < 2; h++) {
        float &upper = scores[h], &lower = scores[2 + h];
        upper = live & 1 ? upper * scale : -INFINITY;
        lower = live & 256 ? lower * scale : -INFINITY;
        float top = max(tops[h], max(upper, lower));
        UNROLL for (int i = 4; i < 32; i *= 2) top = max(top, __shfl_xor_sync(~0u, top, i));
        upper = power(upper - top), lower = power(lower - top), decays[h] = power(tops[h] - top);
        totals[h] = totals[h] * decays[h] + upper + lower, tops[h] = top;
      }
      const uint2 powers{transposed(paired(scores[0], scores[1])),
                         transposed(paired(scores[2], scores[3]))};
      UNROLL for (int c = 0; c < VALUE_CHUNKS; c++)
        UNROLL for (int j = 0; j < 4; j++) {
          auto across_tokens = [&](u32 pick) {
            return uint2{__byte_perm(tile.values[0][c].pairs[j], tile.values[1][c].pairs[j], pick),
                         __byte_perm(tile.values[2][c].pairs[j], tile.values[3][c].pairs[j], pick)};
          };
          UNROLL for (int i = 0; i < 4; i++) results[c][j][i] *= decays[i % 2];
          mma_halves(results[c][j], across_tokens(0x5410), across_tokens(0x7632), powers);
        }
    }
  }

  UNROLL for (int h = 0; h < 2; h++) {
    UNROLL for (int i = 4; i < 32; i *= 2) totals[h] += __shfl_xor_sync(~0u, totals[h], i);
    const int head = 2 * t + h;
    if (head < HEADS && g == 0) shared.weights[warp][head] = {tops[h], totals[h]};
    UNROLL for (int c = 0; c < VALUE_CHUNKS; c++)
      UNROLL for (int j = 0; j < 4; j++)
        if (head < HEADS && 8 * c + g < DIM / 8)
          shared.results[warp][head * PAIRS + 32 * c + 4 * g + j] = {results[c][j][h],
                                                                     results[c][j][2 + h]};
  }
  __syncthreads();
  auto finish = [&](int item, Sum sum) {
    const float share = __fdividef(1, sum.total);
    if (item < heads * PAIRS)
      ((u32*)o)[(cache * GROUP + member) * PAIRS + item] = paired(sum.x * share, sum.y * share);
  };
  for (int item = threadIdx.x; item < ITEMS; item += THREADS) {
    const Sum sum = merged<WARPS>([&](int i) {
      const float2 result = shared.results[i][item], weight = shared.weights[i][item / PAIRS];
      return Sum{result.x, result.y, weight.x, weight.y};
    });
    const u32 to = __cvta_generic_to_shared(&shared.received[split][item % PORTION]);
    if (SPLITS > 1) send(in_block(to, item / PORTION), sum, in_block(barrier, item / PORTION));
    else finish(item, sum);
  }
  // Others may read this row meanwhile, but they use their own copy of it.
  if (split == 0 && member == 0 && threadIdx.x < DIM / 4 && (u32)place < seq) {
    const int which = threadIdx.x / (DIM / 8), chunk = threadIdx.x % (DIM / 8);
    (which ? caches[1] : caches[0])[place * (DIM / 8) + chunk] = shared.rows[HEADS + which][chunk];
  }
  for (int i = threadIdx.x; SPLITS > 1 && i < finishes; i += THREADS) {
    await(barrier, 0);
    finish(split * PORTION + i, merged<SPLITS>([&](int from) { return shared.received[from][i]; }));
  }
}
"""
MOST_HEADS = 8


def shared_bytes(group, dim, warps, splits):
    heads = min(group, MOST_HEADS)
    received = 16 * splits * -(-heads * dim // (2 * splits))
    return received + 2 * (heads + 2) * dim + warps * heads * (4 * dim + 8) + 16


def supports(case, params):
    group, warps = case.heads // case.kv_heads, params["warps"]
    return (
        case.device.capability >= 90
        and case.dtype != "float32"
        and case.head_dim % 8 == 0
        and case.head_dim <= (256 if warps <= 8 else 128)
        and case.seq < 1 << 24
        and shared_bytes(group, case.head_dim, warps, 16) <= case.device.shared_memory
        and (case.device.capability == 90 or params["most_splits"] <= 8)
    )


@functools.cache
def processors(device):
    return torch.cuda.get_device_properties(device).multi_processor_count


def run(
    q, k, v, k_cache, v_cache, position, mask, scale, *rest, rope, norm, warps, most_splits, overlap
):
    (batch, kv_heads, seq, dim), o = k_cache.shape, torch.empty_like(q)
    angles = (None, None) if rope == "none" else rest[:2]
    norms = (None, None, 0.0) if norm == "none" else rest[-3:]
    group = q.shape[1] // kv_heads
    clusters, splits = batch * kv_heads * -(-group // MOST_HEADS), 1
    while splits < most_splits and 16 * warps * splits < seq:
        if clusters * splits > processors(q.device) // (1 if warps <= 4 or dim <= 64 else 2):
            break
        splits *= 2
    kernel = cuda_kernel(
        SOURCE, "attention_step", T=q.dtype, DIM=dim, GROUP=group, HEADS=min(group, MOST_HEADS),
        WARPS=warps, SPLITS=splits, WHOLE_TILES=seq % 16 == 0,
        ROPE="halves" if rope == "half" else rope, NORM=norm,
    )  # fmt: skip
    kernel(
        clusters * splits, 32 * warps, q, k, v, k_cache, v_cache, position, mask,
        scale * math.log2(math.e), *angles, *norms, o, kv_heads, seq,
        shared=shared_bytes(group, dim, warps, splits), cluster=splits, overlap=overlap,
    )  # fmt: skip
    return o
