"""The products before attention for up to 8 rows, where reading the weights is the whole cost.

One launch has simdgroups for all three. Each streams `streams` rows of one weight once, with its
lanes side by side, and norms `x` for itself on the way, so there is no threadgroup memory.
"""

import mlx.core as mx

SPACE = {"streams": [4, 2, 8, 1], "simdgroups": [4, 2, 8]}
NORMS = ("none", "rms", "rms_offset", "layer")


def supports(case, params):
    return case.m <= 8 and case.m * params["streams"] <= 32


HEADER = """
#define UNROLL _Pragma("clang loop unroll(full)")

#include "parts/load4.h"

#include "parts/load_up_to4.h"

#include "parts/around_product.h"

#include "parts/fused_rows.h"
"""

SOURCE = """
const uint n_q = w_q_shape[0], n_kv = w_k_shape[0];
const uint for_q = (n_q + STREAMS - 1) / STREAMS, for_k = (n_kv + STREAMS - 1) / STREAMS;
const uint lane = thread_index_in_simdgroup;
const uint simd_id = threadgroup_position_in_grid.y * SIMDS + simdgroup_index_in_threadgroup;
if (simd_id < for_q) {
    fused_columns<T, ROWS, STREAMS, NORM, BIASED, 0, false, false>(
        q, x, w_q, w_q, bias_q, bias_q, x, norm_weight, norm_bias, eps, n_q, x_shape[1],
        simd_id * STREAMS, lane);
} else if (simd_id < for_q + 2 * for_k) {
    const bool is_key = simd_id < for_q + for_k;
    const auto w = is_key ? w_k : w_v;
    const auto bias = is_key ? bias_k : bias_v;
    fused_columns<T, ROWS, STREAMS, NORM, BIASED, 0, false, false>(
        is_key ? k : v, x, w, w, bias, bias, x, norm_weight, norm_bias, eps, n_kv, x_shape[1],
        (simd_id - for_q) % for_k * STREAMS, lane);
}
"""

FUSED = mx.fast.metal_kernel(
    "fused_qkv_few_rows",
    ["x", "w_q", "w_k", "w_v", "bias_q", "bias_k", "bias_v", "norm_weight", "norm_bias", "eps"],
    ["q", "k", "v"],
    SOURCE,
    header=HEADER,
)


def run(x, w_q, w_k, w_v, *rest, norm, bias, streams, simdgroups):
    m, widths = x.shape[0], (w_q.shape[0], w_k.shape[0], w_v.shape[0])
    # An input that is not read can be any array.
    biases, rest = (rest[:3], rest[3:]) if bias else ((x, x, x), rest)
    norming = (rest[0], rest[-2], rest[-1]) if rest else (x, x, 0.0)
    needed = sum(-(-n // streams) for n in widths)
    return tuple(
        FUSED(
            inputs=[x, w_q, w_k, w_v, *biases, *norming],
            template=[
                ("T", x.dtype),
                ("ROWS", m),
                ("STREAMS", streams),
                ("SIMDS", simdgroups),
                ("NORM", NORMS.index(norm)),
                ("BIASED", bias),
            ],
            grid=(32 * simdgroups, -(-needed // simdgroups), 1),
            threadgroup=(32 * simdgroups, 1, 1),
            output_shapes=[(m, n) for n in widths],
            output_dtypes=[x.dtype] * 3,
        )
    )
