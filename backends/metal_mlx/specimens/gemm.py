"""A plain, correct GEMM for the specimens to edit: one thread for each element of the output."""

import mlx.core as mx

SOURCE = """
const size_t m = a_shape[0], k = a_shape[1], n = b_shape[1];
const size_t row = thread_position_in_grid.y, col = thread_position_in_grid.x;
if (row >= m || col >= n) return;
float total = 0.0f;
for (size_t p = 0; p < k; p++) {
    total += float(a[row * k + p]) * float(b[p * n + col]);
}
c[row * n + col] = T(total);
"""
GEMM = mx.fast.metal_kernel("gemm", ["a", "b"], ["c"], SOURCE)


def run(a, b):
    m, n = a.shape[0], b.shape[1]
    (c,) = GEMM(
        inputs=[a, b],
        template=[("T", a.dtype)],
        grid=(n, m, 1),
        threadgroup=(16, 16, 1),
        output_shapes=[(m, n)],
        output_dtypes=[a.dtype],
    )
    return c
