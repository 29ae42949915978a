"""A plain, correct softmax for the specimens to edit: one simdgroup a row, in three passes."""

import mlx.core as mx

SOURCE = """
const uint cols = x_shape[1], lane = thread_position_in_grid.x;
const size_t first = size_t(thread_position_in_grid.y) * cols;
float top = -FLT_MAX;
for (uint i = lane; i < cols; i += 32) top = max(top, float(x[first + i]));
top = simd_max(top);
float total = 0.0f;
for (uint j = lane; j < cols; j += 32) total += exp(float(x[first + j]) - top);
total = simd_sum(total);
for (uint col = lane; col < cols; col += 32) {
    y[first + col] = T(exp(float(x[first + col]) - top) / total);
}
"""
SOFTMAX = mx.fast.metal_kernel("softmax", ["x"], ["y"], SOURCE)


def run(x):
    rows = x.shape[0]
    (y,) = SOFTMAX(
        inputs=[x],
        template=[("T", x.dtype)],
        grid=(32, rows, 1),
        threadgroup=(32, 1, 1),
        output_shapes=[x.shape],
        output_dtypes=[x.dtype],
    )
    return y
