"""Softmax for rows of any length: one pass finds the maximum and the sum, a second one writes.

A group takes a row, so that the second pass can find it in the cache. Each thread keeps a running
maximum of its own, and rescales its sum once for every `per_step` elements, whose loads overlap.
Sizes are read at run time, so one compile serves them all.
"""

import mlx.core as mx

SPACE = {"threads": [512, 256, 1024, 128], "per_step": [8, 4, 16]}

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

#include "parts/load_fours.h"

#include "parts/store_up_to4.h"
"""

SOURCE = """
threadgroup float simd_tops[32];
threadgroup float simd_totals[32];

const uint cols = x_shape[1];
const int stride = 4 * threads_per_threadgroup.x;
const uint first = 4 * thread_index_in_threadgroup;
const size_t start = size_t(threadgroup_position_in_grid.y) * cols;
const uint lane = thread_index_in_simdgroup;
const uint simds = threads_per_threadgroup.x / 32;

float top = -FLT_MAX;  // Finite, so that nothing but -inf gives zeros and not NaN.
float total = 0.0f;
for (uint col = first; col < cols; col += QUADS * stride) {
    float4 values[QUADS];
    load_step<QUADS, T>(values, x + start + col, stride, int(cols - col));
    float4 tops = float4(top);
    UNROLL for (int i = 0; i < QUADS; i++) tops = max(tops, values[i]);
    const float higher = max(max(tops.x, tops.y), max(tops.z, tops.w));
    float4 sums = float4(0.0f);
    UNROLL for (int i = 0; i < QUADS; i++) sums += fast::exp(values[i] - higher);
    total = total * fast::exp(top - higher) + (sums.x + sums.y + sums.z + sums.w);
    top = higher;
}

const float simd_top = simd_max(top);
const float simd_total = simd_sum(total * fast::exp(top - simd_top));
if (lane == 0) {
    simd_tops[simdgroup_index_in_threadgroup] = simd_top;
    simd_totals[simdgroup_index_in_threadgroup] = simd_total;
}
threadgroup_barrier(mem_flags::mem_threadgroup);
const float part_top = lane < simds ? simd_tops[lane] : -FLT_MAX;
const float part_total = lane < simds ? simd_totals[lane] : 0.0f;
const float row_top = simd_max(part_top);
const float scale = 1.0f / simd_sum(part_total * fast::exp(part_top - row_top));

for (uint col = first; col < cols; col += QUADS * stride) {
    const int count = int(cols - col);
    float4 values[QUADS];
    load_step<QUADS, T>(values, x + start + col, stride, count);
    UNROLL for (int i = 0; i < QUADS; i++) {
        const float4 results = fast::exp(values[i] - row_top) * scale;
        store_up_to4<T>(y + start + col + i * stride, count - i * stride, results);
    }
}
"""

SOFTMAX = mx.fast.metal_kernel("softmax_streaming", ["x"], ["y"], SOURCE, header=HEADER)


def run(x, *, threads, per_step):
    rows, cols = x.shape
    threads = min(threads, 32 * -(-cols // (32 * per_step)))
    return SOFTMAX(
        inputs=[x],
        template=[("T", x.dtype), ("QUADS", per_step // 4)],
        grid=(threads, rows, 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[x.shape],
        output_dtypes=[x.dtype],
    )[0]
