"""A fused layer of up to 8 rows, as in decoding, where reading the weights is the whole cost.

A simdgroup streams `streams` rows of weights once, with its lanes side by side, and multiplies what
it loads by every row of `x`, which stays in the cache. With a gate these are pairs from `w` and
`w_up`. Each simdgroup norms `x` for itself on the way, so there is no threadgroup memory, and an
RMS norm needs no pass of its own.
"""

import mlx.core as mx

SPACE = {"streams": [4, 2, 8], "simdgroups": [4, 2, 8]}
NORMS = ("none", "rms", "rms_offset", "layer")
ACTIVATIONS = ("none", "silu", "gelu", "gelu_tanh", "relu")


def supports(case, params):
    return case.layout == "linear" and case.m <= 8 and case.m * params["streams"] <= 32


HEADER = """
#define UNROLL _Pragma("clang loop unroll(full)")

#include "parts/load4.h"

#include "parts/load_up_to4.h"

#include "parts/around_product.h"

#include "parts/fused_rows.h"
"""

SOURCE = """
const uint n = w_shape[0];
const uint simd_id = threadgroup_position_in_grid.y * SIMDS + simdgroup_index_in_threadgroup;
const uint left = simd_id * (GATED ? STREAMS / 2 : STREAMS);
if (left >= n) return;
fused_columns<T, ROWS, STREAMS, NORM, BIASED, ACTIVATION, GATED, ADDED>(
    y, x, w, w_up, bias, bias_up, residual, norm_weight, norm_bias, eps, n, x_shape[1], left,
    thread_index_in_simdgroup);
"""

FUSED = mx.fast.metal_kernel(
    "fused_linear_few_rows",
    ["x", "w", "w_up", "bias", "bias_up", "residual", "norm_weight", "norm_bias", "eps"],
    ["y"],
    SOURCE,
    header=HEADER,
)


def run(x, w, *rest, norm, bias, activation, gate, residual, layout, streams, simdgroups):
    m, n, rest = x.shape[0], w.shape[0], list(rest)
    # An input that is not read can be any array.
    inputs = [x, w, rest.pop(0) if gate else w, rest.pop(0) if bias else x]
    inputs += [rest.pop(0) if bias and gate else inputs[-1], rest.pop(0) if residual else x]
    inputs += [rest[0], rest[-2], rest[-1]] if rest else [x, x, 0.0]
    return FUSED(
        inputs=inputs,
        template=[
            ("T", x.dtype),
            ("ROWS", m),
            ("STREAMS", streams),
            ("SIMDS", simdgroups),
            ("NORM", NORMS.index(norm)),
            ("BIASED", bias),
            ("ACTIVATION", ACTIVATIONS.index(activation)),
            ("GATED", gate),
            ("ADDED", residual),
        ],
        grid=(32 * simdgroups, -(-n // (streams // (1 + gate) * simdgroups)), 1),
        threadgroup=(32 * simdgroups, 1, 1),
        output_shapes=[(m, n)],
        output_dtypes=[x.dtype],
    )[0]
