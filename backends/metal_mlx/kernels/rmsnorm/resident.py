"""RMS normalisation with whole rows in registers: memory is read once and written once.

A row has a power of two of threads, each holding about `per_thread` elements, and neighbouring
threads load neighbouring fours. Rows that need a simdgroup or less go several to a group and meet
no barrier. Longer ones meet one, after which every simdgroup adds up the parts for itself.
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

#include "parts/load_up_to4.h"

#include "parts/store_up_to4.h"

#include "parts/sum_of_lanes.h"
"""

SOURCE = """
constexpr int SIMDS = (WIDTH + 31) / 32;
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
float squares = 0.0f;
UNROLL for (int i = 0; i < QUADS; i++) {
    values[i] = load_up_to4<T>(x + start + 4 * WIDTH * i, i + 1 < QUADS ? 4 : last_count);
    squares += dot(values[i], values[i]);
}
squares = sum_of_lanes<WIDTH>(squares);
if (SIMDS > 1) {
    const int lane = thread_index_in_simdgroup;
    if (lane == 0) simd_totals[simdgroup_index_in_threadgroup] = squares;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    squares = simd_sum(lane < SIMDS ? simd_totals[lane] : 0.0f);
}
const float scale = precise::rsqrt(squares / float(x_shape[1]) + float(eps));

UNROLL for (int i = 0; i < QUADS; i++) {
    const int count = i + 1 < QUADS ? 4 : last_count;
    const float4 gains = load_up_to4<T>(weight + first + 4 * WIDTH * i, count);
    store_up_to4<T>(y + start + 4 * WIDTH * i, count, values[i] * scale * gains);
}
"""

RMSNORM = mx.fast.metal_kernel(
    "rmsnorm_resident", ["x", "weight", "eps"], ["y"], SOURCE, header=HEADER
)


def run(x, weight, eps, *, per_thread, short_row_threads):
    rows, cols = x.shape
    width = min(MOST_THREADS, 1 << ((cols - 1) // per_thread).bit_length())
    height = short_row_threads // width if width <= 32 else 1
    quads = -(-cols // (4 * width))
    return RMSNORM(
        inputs=[x, weight, eps],
        template=[("T", x.dtype), ("WIDTH", width), ("ROWS", height), ("QUADS", quads)],
        grid=(width * height, -(-rows // height), 1),
        threadgroup=(width * height, 1, 1),
        output_shapes=[x.shape],
        output_dtypes=[x.dtype],
    )[0]
