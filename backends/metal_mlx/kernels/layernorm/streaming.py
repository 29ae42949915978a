"""Layer normalisation for rows of any length: one pass finds both moments, a second one writes.

A group takes a row, so that the second pass can find it in the cache. A thread measures its
elements from the first of them, so that a large mean does not cancel the variance, and moves its
sums to the row's mean once that is known. It asks for `per_step` elements at a time.
"""

import mlx.core as mx

SPACE = {"threads": [512, 256, 1024, 128], "per_step": [8, 4, 16]}

HEADER = """
#define UNROLL _Pragma("clang loop unroll(full)")

#include "parts/load4.h"

// Only `count` elements exist, and `fill` stands for the rest.
template <typename T, typename Pointer>
METAL_FUNC float4 load_up_to4(Pointer from, int count, float fill) {
    if (count >= 4) return load4<T>(from);
    float4 values = float4(fill);
    UNROLL for (int i = 0; i < 3; i++) {
        if (i < count) values[i] = float(from[i]);
    }
    return values;
}

// Fours that lie `stride` apart. Away from the row's end no branch comes between the loads.
template <int QUADS, typename T, typename Pointer>
METAL_FUNC void load_step(thread float4* values, Pointer from, int stride, int count, float fill) {
    if (count >= (QUADS - 1) * stride + 4) {
        UNROLL for (int i = 0; i < QUADS; i++) values[i] = load4<T>(from + i * stride);
    } else {
        UNROLL for (int i = 0; i < QUADS; i++) {
            values[i] = load_up_to4<T>(from + i * stride, count - i * stride, fill);
        }
    }
}

#include "parts/store_up_to4.h"

METAL_FUNC float sum_of_row(float value, threadgroup float* simd_totals, uint id, uint simds) {
    value = simd_sum(value);
    if (id % 32 == 0) simd_totals[id / 32] = value;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return simd_sum(id % 32 < simds ? simd_totals[id % 32] : 0.0f);
}
"""

SOURCE = """
threadgroup float simd_sums[32];
threadgroup float simd_squares[32];

const uint cols = x_shape[1];
const int stride = 4 * threads_per_threadgroup.x;
const uint id = thread_index_in_threadgroup;
const size_t start = size_t(threadgroup_position_in_grid.y) * cols;
const uint simds = threads_per_threadgroup.x / 32;

const float origin = 4 * id < cols ? float(x[start + 4 * id]) : 0.0f;
int seen = 0;
float sum = 0.0f;
float squares = 0.0f;
for (uint col = 4 * id; col < cols; col += QUADS * stride) {
    float4 values[QUADS];
    load_step<QUADS, T>(values, x + start + col, stride, int(cols - col), origin);
    UNROLL for (int i = 0; i < QUADS; i++) {
        const float4 moved = values[i] - origin;
        seen += clamp(int(cols - col) - i * stride, 0, 4);
        sum += moved.x + moved.y + moved.z + moved.w;
        squares += dot(moved, moved);
    }
}
const float mean = sum_of_row(sum + seen * origin, simd_sums, id, simds) / float(cols);
squares += (mean - origin) * (seen * (mean - origin) - 2.0f * sum);
const float variance = sum_of_row(squares, simd_squares, id, simds) / float(cols);
const float scale = precise::rsqrt(variance + float(eps));

for (uint col = 4 * id; col < cols; col += QUADS * stride) {
    const int count = int(cols - col);
    float4 values[QUADS];
    float4 gains[QUADS];
    float4 offsets[QUADS];
    load_step<QUADS, T>(values, x + start + col, stride, count, 0.0f);
    load_step<QUADS, T>(gains, weight + col, stride, count, 0.0f);
    load_step<QUADS, T>(offsets, bias + col, stride, count, 0.0f);
    UNROLL for (int i = 0; i < QUADS; i++) {
        const float4 results = (values[i] - mean) * scale * gains[i] + offsets[i];
        store_up_to4<T>(y + start + col + i * stride, count - i * stride, results);
    }
}
"""

LAYERNORM = mx.fast.metal_kernel(
    "layernorm_streaming", ["x", "weight", "bias", "eps"], ["y"], SOURCE, header=HEADER
)


def run(x, weight, bias, eps, *, threads, per_step):
    rows, cols = x.shape
    threads = min(threads, 32 * -(-cols // (32 * per_step)))
    return LAYERNORM(
        inputs=[x, weight, bias, eps],
        template=[("T", x.dtype), ("QUADS", per_step // 4)],
        grid=(threads, rows, 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[x.shape],
        output_dtypes=[x.dtype],
    )[0]
