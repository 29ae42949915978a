"""A SwiGLU block of up to 8 rows, as in decoding, where reading the weights is the whole cost.

A simdgroup streams `streams` rows of weights once, with its lanes side by side, and multiplies what
it loads by every row of the input, which stays in the cache. In the first launch these are pairs
from the gate and `up`, and only the activated product is stored. The second takes `w_down`.
"""

import mlx.core as mx

SPACE = {"streams": [4, 2, 8], "simdgroups": [4, 2, 8]}


def supports(case, params):
    return case.m <= 8 and case.m * params["streams"] <= 32


HEADER = """
#define UNROLL _Pragma("clang loop unroll(full)")

#include "parts/load4.h"
"""

SOURCE = """
constexpr int EACH = GATED ? 2 : 1;  // Rows of weights for a column of the output.

const int k = a_shape[1];
const uint n = b_shape[0];
const int lane = thread_index_in_simdgroup;
const uint simd_id = threadgroup_position_in_grid.y * SIMDS + simdgroup_index_in_threadgroup;
const uint left = simd_id * (STREAMS / EACH);
if (left >= n) return;

float sums[ROWS * STREAMS];
UNROLL for (int i = 0; i < ROWS * STREAMS; i++) sums[i] = 0.0f;
// Columns past the edge repeat the last one, and are not stored.
size_t starts[STREAMS];
UNROLL for (int j = 0; j < STREAMS; j++) starts[j] = size_t(min(left + j / EACH, n - 1)) * k;

const uint whole = k / 4 * 4;
for (uint p = 4 * lane; p < whole; p += 4 * 32) {
    float4 weights[STREAMS];
    UNROLL for (int j = 0; j < STREAMS; j++) {
        weights[j] = load4<T>((j % EACH == 0 ? b : up) + starts[j] + p);
    }
    UNROLL for (int i = 0; i < ROWS; i++) {
        const float4 values = load4<T>(a + size_t(i) * k + p);
        UNROLL for (int j = 0; j < STREAMS; j++) sums[i * STREAMS + j] += dot(values, weights[j]);
    }
}
if (lane < k % 4) {
    const uint p = whole + lane;
    UNROLL for (int j = 0; j < STREAMS; j++) {
        const float weight = float((j % EACH == 0 ? b : up)[starts[j] + p]);
        UNROLL for (int i = 0; i < ROWS; i++) {
            sums[i * STREAMS + j] += float(a[size_t(i) * k + p]) * weight;
        }
    }
}

UNROLL for (int i = 0; i < ROWS; i++) {
    UNROLL for (int j = 0; j < STREAMS; j += EACH) {
        float result = simd_sum(sums[i * STREAMS + j]);
        if (GATED) {
            const float partner = simd_sum(sums[i * STREAMS + j + EACH - 1]);
            result = result / (1.0f + fast::exp(-result)) * partner;
        }
        const uint col = left + j / EACH;
        if (lane == 0 && col < n) c[size_t(i) * n + col] = T(result);
    }
}
"""

PRODUCT = mx.fast.metal_kernel(
    "swiglu_mlp_few_rows", ["a", "b", "up"], ["c"], SOURCE, header=HEADER
)


def run(x, w_gate, w_up, w_down, *, streams, simdgroups):
    def product(a, b, up, gated):
        m, n, columns = a.shape[0], b.shape[0], streams // 2 if gated else streams
        return PRODUCT(
            inputs=[a, b, up],
            template=[
                ("T", x.dtype),
                ("ROWS", m),
                ("STREAMS", streams),
                ("SIMDS", simdgroups),
                ("GATED", gated),
            ],
            grid=(32 * simdgroups, -(-n // (columns * simdgroups)), 1),
            threadgroup=(32 * simdgroups, 1, 1),
            output_shapes=[(m, n)],
            output_dtypes=[x.dtype],
        )[0]

    return product(product(x, w_gate, w_up, gated=True), w_down, w_down, gated=False)
