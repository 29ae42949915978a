"""A GEMM of up to 8 rows against `b[n,k]`, as in decoding, where reading `b` is the whole cost.

Tiles would be mostly padding, so there are none, and no threadgroup memory. A simdgroup streams
`columns` rows of `b` once, with its lanes side by side along k, and multiplies what it loads by
every row of `a`, which stays in the cache. Each number of rows is compiled for itself.
"""

import mlx.core as mx

SPACE = {"columns": [4, 2, 8, 1], "simdgroups": [4, 2, 8]}


def supports(case, params):
    return case.layout == "linear" and case.m <= 8 and case.m * params["columns"] <= 32


HEADER = """
#define UNROLL _Pragma("clang loop unroll(full)")

#include "parts/load4.h"
"""

SOURCE = """
const int k = a_shape[1];
const int n = b_shape[0];
const int lane = thread_index_in_simdgroup;
const uint simd_id = threadgroup_position_in_grid.y * SIMDS + simdgroup_index_in_threadgroup;
const uint left = simd_id * COLUMNS;
if (left >= uint(n)) return;

float sums[ROWS * COLUMNS];
UNROLL for (int i = 0; i < ROWS * COLUMNS; i++) sums[i] = 0.0f;
// Columns past the edge repeat the last one, and are not stored.
size_t starts[COLUMNS];
UNROLL for (int j = 0; j < COLUMNS; j++) starts[j] = size_t(min(left + j, uint(n - 1))) * k;

const uint whole = k / 4 * 4;
for (uint p = 4 * lane; p < whole; p += 4 * 32) {
    float4 weights[COLUMNS];
    UNROLL for (int j = 0; j < COLUMNS; j++) weights[j] = load4<T>(b + starts[j] + p);
    UNROLL for (int i = 0; i < ROWS; i++) {
        const float4 values = load4<T>(a + size_t(i) * k + p);
        UNROLL for (int j = 0; j < COLUMNS; j++) sums[i * COLUMNS + j] += dot(values, weights[j]);
    }
}
if (lane < k % 4) {
    const uint p = whole + lane;
    UNROLL for (int j = 0; j < COLUMNS; j++) {
        const float weight = float(b[starts[j] + p]);
        UNROLL for (int i = 0; i < ROWS; i++) {
            sums[i * COLUMNS + j] += float(a[size_t(i) * k + p]) * weight;
        }
    }
}

UNROLL for (int i = 0; i < ROWS; i++) {
    UNROLL for (int j = 0; j < COLUMNS; j++) {
        const float total = simd_sum(sums[i * COLUMNS + j]);
        const uint col = left + j;
        if (lane == 0 && col < uint(n)) {
            c[size_t(i) * n + col] = static_cast<T>(BIASED ? total + float(bias[col]) : total);
        }
    }
}
"""

GEMM = mx.fast.metal_kernel(
    "gemm_few_rows_linear", ["a", "b", "bias"], ["c"], SOURCE, header=HEADER
)


def run(a, b, bias=None, *, layout, columns, simdgroups):
    m, n = a.shape[0], b.shape[0]
    return GEMM(
        inputs=[a, b, a if bias is None else bias],  # A bias that is not read can be any array.
        template=[
            ("T", a.dtype),
            ("ROWS", m),
            ("COLUMNS", columns),
            ("SIMDS", simdgroups),
            ("BIASED", bias is not None),
        ],
        grid=(32 * simdgroups, -(-n // (columns * simdgroups)), 1),
        threadgroup=(32 * simdgroups, 1, 1),
        output_shapes=[(m, n)],
        output_dtypes=[a.dtype],
    )[0]
