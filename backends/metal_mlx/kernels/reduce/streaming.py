"""The sum or maximum of each row, for any sizes, in one pass over memory.

A row has a power of two of threads, which ask for `per_step` elements at a time. Rows that need a
simdgroup or less go several to a group and meet no barrier. Where rows are long, and fewer than
`groups`, each is split among groups, and a second launch reduces their parts.
"""

import mlx.core as mx

SPACE = {"threads": [256, 128, 512], "per_step": [16, 8, 32], "groups": [256, 1024, 64]}
LEAST_STEPS = 4  # For a part of a row. With fewer, the second launch would cost more than it saves.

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

template <bool MAXIMUM, typename V>
METAL_FUNC V combine(V a, V b) {
    return MAXIMUM ? max(a, b) : a + b;
}

// Over each WIDTH neighbouring lanes, or the whole simdgroup if that is fewer.
template <bool MAXIMUM, int WIDTH>
METAL_FUNC float combine_lanes(float value) {
    if (WIDTH >= 32) return MAXIMUM ? simd_max(value) : simd_sum(value);
    UNROLL for (ushort apart = 1; apart < WIDTH; apart *= 2) {
        value = combine<MAXIMUM>(value, simd_shuffle_xor(value, apart));
    }
    return value;
}
"""

SOURCE = """
constexpr int SIMDS = (WIDTH + 31) / 32;
constexpr uint STEP = 4 * WIDTH * QUADS;
threadgroup float simd_results[SIMDS];

const uint id = thread_index_in_threadgroup;
const uint row = threadgroup_position_in_grid.y * ROWS + id / WIDTH;
// Safe to leave: shuffles stay within a row, and a group that has a barrier has only one row.
if (row >= uint(x_shape[0])) return;
const uint cols = x_shape[1];
const uint split = threadgroup_position_in_grid.x;
const uint splits = threadgroups_per_grid.x;
const float nothing = MAXIMUM ? -INFINITY : 0.0f;

float4 four = float4(nothing);
for (uint col = split * STEP + id % WIDTH * 4; col < cols; col += splits * STEP) {
    float4 values[QUADS];
    load_step<QUADS, T>(values, x + size_t(row) * cols + col, 4 * WIDTH, int(cols - col), nothing);
    UNROLL for (int i = 0; i < QUADS; i++) four = combine<MAXIMUM>(four, values[i]);
}
const float2 two = combine<MAXIMUM>(float2(four.x, four.y), float2(four.z, four.w));
float result = combine_lanes<MAXIMUM, WIDTH>(combine<MAXIMUM>(two.x, two.y));
if (SIMDS > 1) {
    const int lane = thread_index_in_simdgroup;
    if (lane == 0) simd_results[simdgroup_index_in_threadgroup] = result;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    result = combine_lanes<MAXIMUM, 32>(lane < SIMDS ? simd_results[lane] : nothing);
}
if (id % WIDTH == 0) y[size_t(row) * splits + split] = Out(result);
"""

REDUCE = mx.fast.metal_kernel("reduce_streaming", ["x"], ["y"], SOURCE, header=HEADER)


def run(x, *, op, threads, per_step, groups):
    def launch(values, splits):
        rows, cols = values.shape
        width = min(threads, 1 << ((cols - 1) // per_step).bit_length())
        height = threads // width if width <= 32 else 1
        dtype = x.dtype if splits == 1 else mx.float32
        return REDUCE(
            inputs=[values],
            template=[
                ("T", values.dtype),
                ("Out", dtype),
                ("MAXIMUM", op == "max"),
                ("WIDTH", width),
                ("ROWS", height),
                ("QUADS", per_step // 4),
            ],
            grid=(width * height * splits, -(-rows // height), 1),
            threadgroup=(width * height, 1, 1),
            output_shapes=[(rows,) if splits == 1 else (rows, splits)],
            output_dtypes=[dtype],
        )[0]

    splits = min(groups // x.shape[0], x.shape[1] // (LEAST_STEPS * threads * per_step))
    return launch(launch(x, splits) if splits > 1 else x, 1)
