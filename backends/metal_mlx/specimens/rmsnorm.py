"""A plain, correct RMS normalisation for the specimens to edit: four simdgroups a row."""

import mlx.core as mx

SOURCE = """
threadgroup float parts[4];
const uint cols = x_shape[1], id = thread_position_in_grid.x, row = thread_position_in_grid.y;
const size_t first = size_t(row) * cols;
float squares = 0.0f;
for (uint i = id; i < cols; i += 128) {
    const float term = float(x[first + i]);
    squares += term * term;
}
squares = simd_sum(squares);
if (id % 32 == 0) parts[id / 32] = squares;
threadgroup_barrier(mem_flags::mem_threadgroup);
const float total = parts[0] + parts[1] + parts[2] + parts[3];
const float scale = precise::rsqrt(total / float(cols) + eps);
for (uint col = id; col < cols; col += 128) {
    const float result = float(x[first + col]) * scale * float(weight[col]);
    y[first + col] = T(result);
}
"""
RMSNORM = mx.fast.metal_kernel("rmsnorm", ["x", "weight", "eps"], ["y"], SOURCE)


def run(x, weight, eps):
    rows = x.shape[0]
    (y,) = RMSNORM(
        inputs=[x, weight, eps],
        template=[("T", x.dtype)],
        grid=(128, rows, 1),
        threadgroup=(128, 1, 1),
        output_shapes=[x.shape],
        output_dtypes=[x.dtype],
    )
    return y
