"""`silu(gate) * up` in one pass, with the arrays taken as flat, so that their shape costs nothing.

Neighbouring threads load neighbouring fours, and each asks for all of its `per_thread` elements
before it uses any.
"""

import mlx.core as mx

SPACE = {"threads": [256, 128, 512], "per_thread": [8, 4, 16]}

HEADER = """
#define UNROLL _Pragma("clang loop unroll(full)")

// Moves as a vector, but is aligned only as its elements are: a row may start anywhere.
template <typename T>
struct Packed4 {
    T x, y, z, w;
};

template <typename T>
METAL_FUNC float4 load4(const device T* from) {
    const Packed4<T> four = *((const device Packed4<T>*)from);
    return float4(float(four.x), float(four.y), float(four.z), float(four.w));
}

// MLX passes an input of under 8 elements as `constant`.
template <typename T>
METAL_FUNC float4 load4(const constant T* from) {
    return float4(float(from[0]), float(from[1]), float(from[2]), float(from[3]));
}

// Only `count` elements exist, and zeros stand for the rest.
template <typename T, typename Pointer>
METAL_FUNC float4 load_up_to4(Pointer from, int count) {
    if (count >= 4) return load4<T>(from);
    float4 values = float4(0.0f);
    UNROLL for (int i = 0; i < 3; i++) {
        if (i < count) values[i] = float(from[i]);
    }
    return values;
}

// Fours that lie `stride` apart. Away from the row's end no branch comes between the loads.
template <int QUADS, typename T, typename Pointer>
METAL_FUNC void load_step(thread float4* values, Pointer from, int stride, int count) {
    if (count >= (QUADS - 1) * stride + 4) {
        UNROLL for (int i = 0; i < QUADS; i++) values[i] = load4<T>(from + i * stride);
    } else {
        UNROLL for (int i = 0; i < QUADS; i++) {
            values[i] = load_up_to4<T>(from + i * stride, count - i * stride);
        }
    }
}

template <typename T>
METAL_FUNC void store_up_to4(device T* to, int count, float4 values) {
    if (count >= 4) {
        const Packed4<T> four = {T(values.x), T(values.y), T(values.z), T(values.w)};
        *((device Packed4<T>*)to) = four;
    } else {
        UNROLL for (int i = 0; i < 3; i++) {
            if (i < count) to[i] = T(values[i]);
        }
    }
}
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
