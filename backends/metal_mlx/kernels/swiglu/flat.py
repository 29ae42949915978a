"""`silu(gate) * up` in one pass, with the arrays taken as flat, so that their shape costs nothing.

Neighbouring threads load neighbouring fours, and each asks for all of its `per_thread` elements
before it uses any.
"""

import mlx.core as mx

SPACE = {"threads": [256, 128, 512], "per_thread": [8, 4, 16]}

HEADER = """
#define UNROLL _Pragma("clang loop unroll(full)")

#include "parts/load4.h"

#include "parts/load_up_to4.h"

#include "parts/load_fours.h"

#include "parts/store_up_to4.h"
"""

SOURCE = """
constexpr int STRIDE = 4 * THREADS;
const size_t size = size_t(gate_shape[0]) * gate_shape[1];
const size_t group_start = size_t(threadgroup_position_in_grid.y) * (QUADS * STRIDE);
const size_t start = group_start + 4 * thread_index_in_threadgroup;
if (start >= size) return;
const int count = size - start < QUADS * STRIDE ? int(size - start) : QUADS * STRIDE;

float4 gates[QUADS];
float4 ups[QUADS];
load_step<QUADS, T>(gates, gate + start, STRIDE, count);
load_step<QUADS, T>(ups, up + start, STRIDE, count);
UNROLL for (int i = 0; i < QUADS; i++) {
    const float4 results = gates[i] / (1.0f + fast::exp(-gates[i])) * ups[i];
    store_up_to4<T>(y + start + i * STRIDE, count - i * STRIDE, results);
}
"""

SWIGLU = mx.fast.metal_kernel("swiglu_flat", ["gate", "up"], ["y"], SOURCE, header=HEADER)


def run(gate, up, *, threads, per_thread):
    return SWIGLU(
        inputs=[gate, up],
        template=[("T", gate.dtype), ("THREADS", threads), ("QUADS", per_thread // 4)],
        grid=(threads, -(-gate.size // (threads * per_thread)), 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[gate.shape],
        output_dtypes=[gate.dtype],
    )[0]
