"""A first kernel for capped_softmax.py: a threadgroup a row, which it reads twice."""

import mlx.core as mx

SPACE = {"threads": [256, 128, 512, 64]}

SOURCE = """
threadgroup float tops[32], sums[32];
const uint cols = logits_shape[1], id = thread_position_in_grid.x, lane = id % 32;
const size_t row = thread_position_in_grid.y;
const auto in = logits + row * cols;

// No capped logit is under -|cap|, so that can stand for "none yet".
float top = -abs(cap), sum = 0.0f;
for (uint col = id; col < cols; col += THREADS) {
    const float capped = cap * precise::tanh((float(in[col]) + float(bias[col])) / cap);
    const float higher = max(top, capped);
    sum = sum * precise::exp(top - higher) + precise::exp(capped - higher);
    top = higher;
}
const float group_top = simd_max(top), group_sum = simd_sum(sum * precise::exp(top - group_top));
if (lane == 0) {
    tops[id / 32] = group_top;
    sums[id / 32] = group_sum;
}
threadgroup_barrier(mem_flags::mem_threadgroup);
const uint group = lane % (THREADS / 32);
top = simd_max(tops[group]);
sum = simd_sum(lane == group ? sums[group] * precise::exp(tops[group] - top) : 0.0f);

for (uint col = id; col < cols; col += THREADS) {
    const float capped = cap * precise::tanh((float(in[col]) + float(bias[col])) / cap);
    shares[row * cols + col] = T(precise::exp(capped - top) / sum);
}
if (id == 0) totals[row] = top + precise::log(sum);
"""
KERNEL = mx.fast.metal_kernel(
    "capped_softmax", ["logits", "bias", "cap"], ["shares", "totals"], SOURCE
)


def run(logits, bias, cap, *, threads):
    rows = logits.shape[0]
    shares, totals = KERNEL(
        inputs=[logits, bias, cap],
        template=[("T", logits.dtype), ("THREADS", threads)],
        grid=(threads, rows, 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[logits.shape, (rows,)],
        output_dtypes=[logits.dtype, mx.float32],
    )
    return shares, totals
