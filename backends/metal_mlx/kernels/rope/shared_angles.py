"""Rotary embedding in one pass: a thread turns four pairs at one position, in several heads.

It loads their cosines and sines once for all `per_thread` heads. The grid's axes are the fours, the
positions and the heads, so no index needs a division.
"""

import mlx.core as mx

SPACE = {"per_thread": [4, 8, 2, 1], "threads": [256, 128, 512]}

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
const int seq = x_shape[2];
const uint heads = uint(x_shape[0]) * x_shape[1];
const int pair = 4 * thread_position_in_grid.x;
const uint position = thread_position_in_grid.y;
const uint first_head = thread_position_in_grid.z * HEADS;
// A thread's elements are two fours: neighbours, or half a head apart.
constexpr int APART = INTERLEAVED ? 4 : PAIRS;
const int pairs = PAIRS % 4 == 0 ? 4 : PAIRS - pair;
const int low_count = INTERLEAVED ? 2 * pairs : pairs;
const int high_count = INTERLEAVED ? 2 * pairs - 4 : pairs;

const float4 c = load_up_to4<T>(cosines + size_t(position) * PAIRS + pair, pairs);
const float4 s = load_up_to4<T>(sines + size_t(position) * PAIRS + pair, pairs);
const size_t step = size_t(seq) * (2 * PAIRS);
const size_t start = first_head * step + size_t(position) * (2 * PAIRS) + (INTERLEAVED + 1) * pair;

// All the loads come first, with no branch between them. Heads past the end repeat the last one.
float4 lows[HEADS];
float4 highs[HEADS];
UNROLL for (int i = 0; i < HEADS; i++) {
    auto from = x + start + min(uint(i), heads - 1 - first_head) * step;
    lows[i] = load_up_to4<T>(from, low_count);
    highs[i] = load_up_to4<T>(from + APART, high_count);
}
UNROLL for (int i = 0; i < HEADS; i++) {
    const float4 a = INTERLEAVED ? float4(lows[i].xz, highs[i].xz) : lows[i];
    const float4 b = INTERLEAVED ? float4(lows[i].yw, highs[i].yw) : highs[i];
    const float4 first = a * c - b * s;
    const float4 second = a * s + b * c;
    const float4 low = INTERLEAVED ? float4(first.x, second.x, first.y, second.y) : first;
    const float4 high = INTERLEAVED ? float4(first.z, second.z, first.w, second.w) : second;
    if (first_head + i < heads) {
        store_up_to4<T>(y + start + i * step, low_count, low);
        store_up_to4<T>(y + start + i * step + APART, high_count, high);
    }
}
"""

ROPE = mx.fast.metal_kernel(
    "rope_shared_angles", ["x", "cosines", "sines"], ["y"], SOURCE, header=HEADER
)


def run(x, cos, sin, *, interleaved, per_thread, threads):
    batch, heads, seq, head_dim = x.shape
    grid = (-(-head_dim // 8), seq, -(-batch * heads // per_thread))
    width = min(grid[0], threads)
    height = min(seq, threads // width)
    depth = min(grid[2], threads // (width * height))
    return ROPE(
        inputs=[x, cos, sin],
        template=[
            ("T", x.dtype),
            ("PAIRS", head_dim // 2),
            ("HEADS", per_thread),
            ("INTERLEAVED", interleaved),
        ],
        grid=grid,
        threadgroup=(width, height, depth),
        output_shapes=[x.shape],
        output_dtypes=[x.dtype],
    )[0]
