"""Rotary embedding in one pass: a thread turns four pairs at one position, in several heads.

It loads their cosines and sines once for all `per_thread` heads. The grid's axes are the fours, the
positions and the heads, so no index needs a division.
"""

import mlx.core as mx

SPACE = {"per_thread": [4, 8, 2, 1], "threads": [256, 128, 512]}

HEADER = """
#define UNROLL _Pragma("clang loop unroll(full)")

#include "parts/load4.h"

#include "parts/load_up_to4.h"

#include "parts/store_up_to4.h"
"""

SOURCE = """
const int seq = x_shape[2];
const uint heads = uint(x_shape[0]) * x_shape[1];
const int pair = 4 * thread_position_in_grid.x;
const uint position = thread_position_in_grid.y;
const uint first_head = thread_position_in_grid.z * HEADS;
// A thread's elements are two fours: neighbours, or half a head apart.
constexpr int APART = INTERLEAVED ? 4 : PAIRS;
const int pairs = PAIRS % 4 == 0 ? 4 : PAIRS - pair;
const int low_count = INTERLEAVED ? 2 * pairs : pairs;
const int high_count = INTERLEAVED ? 2 * pairs - 4 : pairs;

const float4 c = load_up_to4<T>(cosines + size_t(position) * PAIRS + pair, pairs);
const float4 s = load_up_to4<T>(sines + size_t(position) * PAIRS + pair, pairs);
const size_t step = size_t(seq) * (2 * PAIRS);
const size_t start = first_head * step + size_t(position) * (2 * PAIRS) + (INTERLEAVED + 1) * pair;

// All the loads come first, with no branch between them. Heads past the end repeat the last one.
float4 lows[HEADS];
float4 highs[HEADS];
UNROLL for (int i = 0; i < HEADS; i++) {
    auto from = x + start + min(uint(i), heads - 1 - first_head) * step;
    lows[i] = load_up_to4<T>(from, low_count);
    highs[i] = load_up_to4<T>(from + APART, high_count);
}
UNROLL for (int i = 0; i < HEADS; i++) {
    const float4 a = INTERLEAVED ? float4(lows[i].xz, highs[i].xz) : lows[i];
    const float4 b = INTERLEAVED ? float4(lows[i].yw, highs[i].yw) : highs[i];
    const float4 first = a * c - b * s;
    const float4 second = a * s + b * c;
    const float4 low = INTERLEAVED ? float4(first.x, second.x, first.y, second.y) : first;
    const float4 high = INTERLEAVED ? float4(first.z, second.z, first.w, second.w) : second;
    if (first_head + i < heads) {
        store_up_to4<T>(y + start + i * step, low_count, low);
        store_up_to4<T>(y + start + i * step + APART, high_count, high);
    }
}
"""

ROPE = mx.fast.metal_kernel(
    "rope_shared_angles", ["x", "cosines", "sines"], ["y"], SOURCE, header=HEADER
)


def run(x, cos, sin, *, interleaved, per_thread, threads):
    batch, heads, seq, head_dim = x.shape
    grid = (-(-head_dim // 8), seq, -(-batch * heads // per_thread))
    width = min(grid[0], threads)
    height = min(seq, threads // width)
    depth = min(grid[2], threads // (width * height))
    return ROPE(
        inputs=[x, cos, sin],
        template=[
            ("T", x.dtype),
            ("PAIRS", head_dim // 2),
            ("HEADS", per_thread),
            ("INTERLEAVED", interleaved),
        ],
        grid=grid,
        threadgroup=(width, height, depth),
        output_shapes=[x.shape],
        output_dtypes=[x.dtype],
    )[0]
