"""A residual sum and its RMS normalisation, for rows of any length, in two passes.

The first adds, stores the sum and adds up its squares. In the second, each thread reads back what
it stored itself, which needs no barrier and may still be in the cache. A group takes a row, and a
thread asks for `per_step` elements at a time, whose loads overlap.
"""

import mlx.core as mx

SPACE = {"threads": [512, 256, 1024, 128], "per_step": [8, 4, 16]}

HEADER = """
#define UNROLL _Pragma("clang loop unroll(full)")

#include "parts/load4.h"

#include "parts/load_up_to4.h"

#include "parts/load_fours.h"

#include "parts/store_up_to4.h"
"""

SOURCE = """
threadgroup float simd_totals[32];

const uint cols = x_shape[1];
const int stride = 4 * threads_per_threadgroup.x;
const uint first = 4 * thread_index_in_threadgroup;
const size_t start = size_t(threadgroup_position_in_grid.y) * cols;
const uint lane = thread_index_in_simdgroup;
const uint simds = threads_per_threadgroup.x / 32;

float squares = 0.0f;
for (uint col = first; col < cols; col += QUADS * stride) {
    const int count = int(cols - col);
    float4 values[QUADS];
    float4 added[QUADS];
    load_step<QUADS, T>(values, x + start + col, stride, count);
    load_step<QUADS, T>(added, residual + start + col, stride, count);
    UNROLL for (int i = 0; i < QUADS; i++) {
        const float4 sum = values[i] + added[i];
        squares += dot(sum, sum);
        store_up_to4<T>(sums + start + col + i * stride, count - i * stride, sum);
    }
}

squares = simd_sum(squares);
if (lane == 0) simd_totals[simdgroup_index_in_threadgroup] = squares;
threadgroup_barrier(mem_flags::mem_threadgroup);
squares = simd_sum(lane < simds ? simd_totals[lane] : 0.0f);
const float scale = precise::rsqrt(squares / float(cols) + float(eps));

for (uint col = first; col < cols; col += QUADS * stride) {
    const int count = int(cols - col);
    float4 values[QUADS];
    float4 gains[QUADS];
    load_step<QUADS, T>(values, sums + start + col, stride, count);
    load_step<QUADS, T>(gains, weight + col, stride, count);
    UNROLL for (int i = 0; i < QUADS; i++) {
        const float4 results = values[i] * scale * gains[i];
        store_up_to4<T>(y + start + col + i * stride, count - i * stride, results);
    }
}
"""

ADD_RMSNORM = mx.fast.metal_kernel(
    "add_rmsnorm_streaming",
    ["x", "residual", "weight", "eps"],
    ["y", "sums"],
    SOURCE,
    header=HEADER,
)


def run(x, residual, weight, eps, *, threads, per_step):
    rows, cols = x.shape
    threads = min(threads, 32 * -(-cols // (32 * per_step)))
    y, sums = ADD_RMSNORM(
        inputs=[x, residual, weight, eps],
        template=[("T", x.dtype), ("QUADS", per_step // 4)],
        grid=(threads, rows, 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[x.shape, x.shape],
        output_dtypes=[x.dtype, x.dtype],
    )
    return y, sums
