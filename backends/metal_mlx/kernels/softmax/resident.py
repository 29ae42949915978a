"""Softmax with whole rows in registers: memory is read once and written once.

A row has a power of two of threads, each holding about `per_thread` elements, and neighbouring
threads load neighbouring fours. Rows that need a simdgroup or less go several to a group and meet
no barrier. In longer ones each simdgroup works against its own maximum, so one barrier is enough.
"""

import mlx.core as mx

SPACE = {"per_thread": [16, 8, 32, 4], "short_row_threads": [128, 256, 64]}
# Registers that hold a row can lower the device's limit on a group from 1024 threads.
MOST_THREADS = 512


def supports(case, params):
    return case.cols <= 32 * MOST_THREADS


HEADER = """
#define UNROLL _Pragma("clang loop unroll(full)")

#include "parts/load4.h"

// Only `count` elements exist, and -inf stands for the rest.
template <typename T, typename Pointer>
METAL_FUNC float4 load_up_to4(Pointer from, int count) {
    if (count >= 4) return load4<T>(from);
    float4 values = float4(-INFINITY);
    UNROLL for (int i = 0; i < 3; i++) {
        if (i < count) values[i] = float(from[i]);
    }
    return values;
}

#include "parts/store_up_to4.h"

#include "parts/sum_of_lanes.h"

template <int WIDTH>
METAL_FUNC float max_of_lanes(float value) {
    if (WIDTH >= 32) return simd_max(value);
    UNROLL for (ushort apart = 1; apart < WIDTH; apart *= 2) {
        value = max(value, simd_shuffle_xor(value, apart));
    }
    return value;
}
"""

SOURCE = """
constexpr int SIMDS = (WIDTH + 31) / 32;
threadgroup float simd_tops[SIMDS];
threadgroup float simd_totals[SIMDS];

const uint id = thread_index_in_threadgroup;
const uint row = threadgroup_position_in_grid.y * ROWS + id / WIDTH;
// Safe to leave: shuffles stay within a row, and a group that has a barrier has only one row.
if (row >= uint(x_shape[0])) return;
const int first = id % WIDTH * 4;
const size_t start = size_t(row) * x_shape[1] + first;
// Only a thread's last four can cross the end of the row, so the other loads need no branch.
const int last_count = x_shape[1] - first - 4 * WIDTH * (QUADS - 1);

float4 values[QUADS];
float4 tops = float4(-FLT_MAX);  // Finite, so that nothing but -inf gives zeros and not NaN.
UNROLL for (int i = 0; i < QUADS; i++) {
    values[i] = load_up_to4<T>(x + start + 4 * WIDTH * i, i + 1 < QUADS ? 4 : last_count);
    tops = max(tops, values[i]);
}
const float top = max_of_lanes<WIDTH>(max(max(tops.x, tops.y), max(tops.z, tops.w)));

float4 sums = float4(0.0f);
UNROLL for (int i = 0; i < QUADS; i++) {
    values[i] = fast::exp(values[i] - top);
    sums += values[i];
}
const float total = sum_of_lanes<WIDTH>(sums.x + sums.y + sums.z + sums.w);

float scale = 1.0f / total;
if (SIMDS > 1) {
    const int lane = thread_index_in_simdgroup;
    if (lane == 0) {
        simd_tops[simdgroup_index_in_threadgroup] = top;
        simd_totals[simdgroup_index_in_threadgroup] = total;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const float part_top = lane < SIMDS ? simd_tops[lane] : -FLT_MAX;
    const float part_total = lane < SIMDS ? simd_totals[lane] : 0.0f;
    const float row_top = simd_max(part_top);
    scale = fast::exp(top - row_top) / simd_sum(part_total * fast::exp(part_top - row_top));
}

UNROLL for (int i = 0; i < QUADS; i++) {
    store_up_to4<T>(y + start + 4 * WIDTH * i, i + 1 < QUADS ? 4 : last_count, values[i] * scale);
}
"""

SOFTMAX = mx.fast.metal_kernel("softmax_resident", ["x"], ["y"], SOURCE, header=HEADER)


def run(x, *, per_thread, short_row_threads):
    rows, cols = x.shape
    width = min(MOST_THREADS, 1 << ((cols - 1) // per_thread).bit_length())
    height = short_row_threads // width if width <= 32 else 1
    quads = -(-cols // (4 * width))
    return SOFTMAX(
        inputs=[x],
        template=[("T", x.dtype), ("WIDTH", width), ("ROWS", height), ("QUADS", quads)],
        grid=(width * height, -(-rows // height), 1),
        threadgroup=(width * height, 1, 1),
        output_shapes=[x.shape],
        output_dtypes=[x.dtype],
    )[0]
