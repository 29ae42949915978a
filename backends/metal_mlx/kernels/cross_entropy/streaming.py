"""Cross entropy that reads the logits once, and not at all in a row that is ignored.

A group takes a row, or a part of one where rows are long, and fewer than `groups`. Each thread
keeps a running maximum, and rescales its sum once for every `per_step` elements, whose loads
overlap. The group stores one float: its log-sum-exp less the label's logit. A second launch merges
the parts and takes the mean, in a fixed order.
"""

import mlx.core as mx

SPACE = {"threads": [256, 512, 128, 1024], "per_step": [16, 8, 4], "groups": [256, 1024, 64]}
LEAST_STEPS = 2  # For a part of a row.
MEAN_THREADS = 512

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
"""

SOURCE = """
threadgroup float simd_tops[32];
threadgroup float simd_totals[32];

const uint cols = logits_shape[1];
const size_t row = threadgroup_position_in_grid.y;
const uint split = threadgroup_position_in_grid.x;
const uint splits = threadgroups_per_grid.x;
const uint id = thread_index_in_threadgroup;
const uint lane = thread_index_in_simdgroup;
const uint simds = threads_per_threadgroup.x / 32;
const int stride = 4 * threads_per_threadgroup.x;

// The whole group leaves. If the label is no class and is not -100 either, the mean is NaN.
const int64_t label = targets[row];
if (label < 0 || label >= cols) {
    if (id == 0) parts[row * splits + split] = NAN;
    return;
}
const float picked = id == 0 ? float(logits[row * cols + label]) : 0.0f;

float top = -FLT_MAX;  // Finite, so that nothing but -inf gives zeros and not NaN.
float total = 0.0f;
for (uint col = split * QUADS * stride + 4 * id; col < cols; col += splits * QUADS * stride) {
    float4 values[QUADS];
    load_step<QUADS, T>(values, logits + row * cols + col, stride, int(cols - col));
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
if (id >= 32) return;
const float part_top = lane < simds ? simd_tops[lane] : -FLT_MAX;
const float part_total = lane < simds ? simd_totals[lane] : 0.0f;
top = simd_max(part_top);
total = simd_sum(part_total * fast::exp(part_top - top));
if (id == 0) parts[row * splits + split] = (top - picked) + precise::log(total);
"""

MEAN_SOURCE = """
threadgroup float simd_sums[32];
threadgroup uint simd_counts[32];

const uint rows = parts_shape[0];
const int splits = parts_shape[1];
const uint lane = thread_index_in_simdgroup;
const uint simds = threads_per_threadgroup.x / 32;

float sum = 0.0f;
uint count = 0;
for (uint row = thread_index_in_threadgroup; row < rows; row += threads_per_threadgroup.x) {
    if (targets[row] == -100) continue;
    auto mine = parts + size_t(row) * splits;
    float top = mine[0];
    if (splits > 1) {
        for (int i = 1; i < splits; i++) top = max(top, mine[i]);
        float total = 0.0f;
        for (int i = 0; i < splits; i++) total += fast::exp(mine[i] - top);
        top += precise::log(total);
    }
    sum += top;
    count++;
}

sum = simd_sum(sum);
count = simd_sum(count);
if (lane == 0) {
    simd_sums[simdgroup_index_in_threadgroup] = sum;
    simd_counts[simdgroup_index_in_threadgroup] = count;
}
threadgroup_barrier(mem_flags::mem_threadgroup);
sum = simd_sum(lane < simds ? simd_sums[lane] : 0.0f);
count = simd_sum(lane < simds ? simd_counts[lane] : 0u);
if (thread_index_in_threadgroup == 0) loss[0] = T(sum / float(count));
"""

PARTS = mx.fast.metal_kernel(
    "cross_entropy_parts", ["logits", "targets"], ["parts"], SOURCE, header=HEADER
)
MEAN = mx.fast.metal_kernel("cross_entropy_mean", ["parts", "targets"], ["loss"], MEAN_SOURCE)


def run(logits, targets, *, threads, per_step, groups):
    rows, cols = logits.shape
    threads = min(threads, 32 * -(-cols // (32 * per_step)))
    splits = max(1, min(groups // rows, cols // (LEAST_STEPS * threads * per_step)))
    (parts,) = PARTS(
        inputs=[logits, targets],
        template=[("T", logits.dtype), ("QUADS", per_step // 4)],
        grid=(threads * splits, rows, 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[(rows, splits)],
        output_dtypes=[mx.float32],
    )
    group = (min(MEAN_THREADS, rows + -rows % 32), 1, 1)
    return MEAN(
        inputs=[parts, targets],
        template=[("T", logits.dtype)],
        grid=group,
        threadgroup=group,
        output_shapes=[()],
        output_dtypes=[logits.dtype],
    )[0]
