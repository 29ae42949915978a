"""A GEMM of up to 8 rows against `b[k,n]`, where reading `b` is the whole cost.

Tiles would be mostly padding, so there are none. A group streams a strip of `columns` columns of
`b` once. A thread loads 4×4 patches of it and multiplies them by every row of `a`, which stays in
the cache. Threads that share columns split k, and add up their parts at the end, first by shuffles
and then through threadgroup memory. Each number of rows is compiled for itself.
"""

import mlx.core as mx

SPACE = {"columns": [64, 32, 128, 16], "simdgroups": [8, 4, 2]}


def supports(case, params):
    staged_bytes = 4 * case.m * params["columns"] * params["simdgroups"]
    return case.layout == "standard" and case.m <= 8 and staged_bytes <= 16384


HEADER = """
#define UNROLL _Pragma("clang loop unroll(full)")

#include "parts/load4.h"

#include "parts/load_up_to4.h"
"""

SOURCE = """
constexpr int ACROSS = COLUMNS / 4;
constexpr int THREADS = 32 * SIMDS;
threadgroup float parts[SIMDS * ROWS * COLUMNS];

const int k = a_shape[1];
const int n = b_shape[1];
const int id = thread_index_in_threadgroup;
const uint left = threadgroup_position_in_grid.y * COLUMNS;
const int cols = n - int(left);
const int first = id % ACROSS * 4;

float4 sums[ROWS];
UNROLL for (int i = 0; i < ROWS; i++) sums[i] = float4(0.0f);

uint p = id / ACROSS * 4;
if (cols - first >= 4) {
    for (; p + 4 <= uint(k); p += THREADS / ACROSS * 4) {
        float4 block[4];
        UNROLL for (int q = 0; q < 4; q++) {
            block[q] = load4<T>(b + size_t(p + q) * n + left + first);
        }
        UNROLL for (int i = 0; i < ROWS; i++) {
            const float4 values = load4<T>(a + size_t(i) * k + p);
            UNROLL for (int q = 0; q < 4; q++) sums[i] += values[q] * block[q];
        }
    }
}
// Patches that cross an edge of `b`.
for (; first < cols && p < uint(k); p += THREADS / ACROSS * 4) {
    for (uint q = p; q < min(p + 4, uint(k)); q++) {
        const float4 weights = load_up_to4<T>(b + size_t(q) * n + left + first, cols - first);
        UNROLL for (int i = 0; i < ROWS; i++) sums[i] += float(a[size_t(i) * k + q]) * weights;
    }
}

const int lane = thread_index_in_simdgroup;
const int simd_id = simdgroup_index_in_threadgroup;
UNROLL for (int i = 0; i < ROWS; i++) {
    UNROLL for (int j = 0; j < 4; j++) {
        float part = sums[i][j];
        UNROLL for (ushort apart = ACROSS; apart < 32; apart *= 2) {
            part += simd_shuffle_xor(part, apart);
        }
        if (lane < ACROSS) parts[(simd_id * ROWS + i) * COLUMNS + first + j] = part;
    }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int at = id; at < ROWS * COLUMNS; at += THREADS) {
    const int col = at % COLUMNS;
    if (col < cols) {
        float total = BIASED ? float(bias[left + col]) : 0.0f;
        UNROLL for (int s = 0; s < SIMDS; s++) total += parts[s * ROWS * COLUMNS + at];
        c[size_t(at / COLUMNS) * n + left + col] = static_cast<T>(total);
    }
}
"""

GEMM = mx.fast.metal_kernel("gemm_few_rows", ["a", "b", "bias"], ["c"], SOURCE, header=HEADER)


def run(a, b, bias=None, *, columns, simdgroups):
    m, n = a.shape[0], b.shape[1]
    return GEMM(
        inputs=[a, b, a if bias is None else bias],  # A bias that is not read can be any array.
        template=[
            ("T", a.dtype),
            ("ROWS", m),
            ("COLUMNS", columns),
            ("SIMDS", simdgroups),
            ("BIASED", bias is not None),
        ],
        grid=(32 * simdgroups, -(-n // columns), 1),
        threadgroup=(32 * simdgroups, 1, 1),
        output_shapes=[(m, n)],
        output_dtypes=[a.dtype],
    )[0]
