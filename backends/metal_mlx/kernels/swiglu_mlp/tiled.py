"""A SwiGLU block for any sizes, in two launches of one tiled product on 8×8 simdgroup matrices.

In the first, a tile of weights alternates eight rows of the gate with the same eight of `up`. So a
tile of `x` is read once for both, and a lane ends with both sums of its elements, applies the
activation and stores only the product. The second launch is the plain product with `w_down`.

Tiles are shared through threadgroup memory, with rows padded by 16 bytes, and are visited in bands
of `band` tile rows. Neighbours along the sum go to two successive matrices, so that one load serves
both. `half_operands` multiplies float16 as it is, which saves registers and conversions.
"""

import mlx.core as mx

SPACE = {
    "block_m": [64, 32, 128, 16],
    "block_n": [64, 32, 128],
    "block_k": [16, 32],
    "simdgroups_m": [2, 1, 4],
    "simdgroups_n": [2, 1, 4],
    "band": [4, 1],
    "half_operands": [False, True],
}


def supports(case, params):
    m, n, k = params["block_m"], params["block_n"], params["block_k"]
    down, across = params["simdgroups_m"], params["simdgroups_n"]
    threads = 32 * down * across
    element_bytes = 4 if case.dtype == "float32" else 2
    return (
        (m + n) * (k * element_bytes + 16) <= 32768
        and m >= 8 * down
        and n >= 16 * across
        and 8 <= m * n // threads <= 64  # Sums a thread.
        and max(m, n) <= threads <= min(256, m * k // 2, n * k // 2)  # One run a thread.
        and (case.dtype == "float16" or not params["half_operands"])
    )


HEADER = """
#include <metal_simdgroup_matrix>

#define UNROLL _Pragma("clang loop unroll(full)")

// Moves as a vector, but is aligned only as its elements are: a row may start anywhere.
template <typename T, int RUN>
struct Packed {
    T values[RUN];
};

template <int RUN, typename T>
METAL_FUNC Packed<T, RUN> load_run(const device T* from) {
    return *((const device Packed<T, RUN>*)from);
}

// MLX passes an input of under 8 elements as `constant`.
template <int RUN, typename T>
METAL_FUNC Packed<T, RUN> load_run(const constant T* from) {
    Packed<T, RUN> run;
    for (int i = 0; i < RUN; i++) run.values[i] = from[i];
    return run;
}

// Only `count` elements exist, and zeros stand for the rest.
template <int RUN, typename T, typename Pointer>
METAL_FUNC Packed<T, RUN> load_edge(Pointer from, int count) {
    if (count >= RUN) return load_run<RUN, T>(from);
    Packed<T, RUN> run;
    UNROLL for (int i = 0; i < RUN; i++) run.values[i] = i < count ? from[i] : T(0);
    return run;
}

// A lane holds two neighbours in one row of a matrix.
template <typename Operand, typename T>
METAL_FUNC simdgroup_matrix<Operand, 8, 8> matrix_of(T first, T second) {
    simdgroup_matrix<Operand, 8, 8> result;
    result.thread_elements()[0] = static_cast<Operand>(first);
    result.thread_elements()[1] = static_cast<Operand>(second);
    return result;
}

// `a` and `b` point to this lane's first element of its simdgroup's first matrices.
template <typename Operand, int DOWN, int ACROSS, int DEPTH, int PITCH, typename T>
METAL_FUNC void multiply_tiles(
        thread simdgroup_matrix<float, 8, 8>* sums,
        const threadgroup T* a,
        const threadgroup T* b) {
    UNROLL for (int p = 0; p < DEPTH; p += 16) {
        Packed<T, 4> fours[DOWN];
        // This only stops the compiler from hoisting loads, which would cost registers.
        simdgroup_barrier(mem_flags::mem_none);
        UNROLL for (int i = 0; i < DOWN; i++) {
            fours[i] = *((const threadgroup Packed<T, 4>*)(a + 8 * i * PITCH + p));
        }
        UNROLL for (int j = 0; j < ACROSS; j++) {
            const threadgroup T* from = b + 8 * j * PITCH + p;
            const Packed<T, 2> even = *((const threadgroup Packed<T, 2>*)from);
            const Packed<T, 2> odd = *((const threadgroup Packed<T, 2>*)(from + PITCH));
            UNROLL for (int d = 0; d < 2; d++) {
                auto right = matrix_of<Operand>(even.values[d], odd.values[d]);
                UNROLL for (int i = 0; i < DOWN; i++) {
                    const int at = i * ACROSS + j;
                    auto left = matrix_of<Operand>(fours[i].values[d], fours[i].values[2 + d]);
                    simdgroup_multiply_accumulate(sums[at], left, right, sums[at]);
                }
            }
        }
    }
}
"""

SOURCE = """
constexpr int THREADS = 32 * SIMDS_M * SIMDS_N;
constexpr int DOWN = BM / (8 * SIMDS_M);
constexpr int ACROSS = BN / (8 * SIMDS_N);
constexpr int PITCH = BK + 16 / sizeof(T);
constexpr int EACH = GATED ? 2 : 1;  // Rows of weights for a column of the output.
// A thread copies one run of each tile, which must lie within one row.
constexpr int A_RUN = BM * BK / THREADS;
constexpr int B_RUN = BN * BK / THREADS;
using ARun = Packed<T, A_RUN>;
using BRun = Packed<T, B_RUN>;

threadgroup T a_tile[BM * PITCH];
threadgroup T b_tile[BN * PITCH];

const int k = a_shape[1];
const int n = b_shape[0];
const uint3 group = threadgroup_position_in_grid;
const uint top = (group.z * BAND + group.y % BAND) * BM;
const uint left = group.y / BAND * (BN / EACH);
if (top >= uint(a_shape[0])) return;
const int rows = a_shape[0] - int(top);
const int cols = n - int(left);

// Rows past the edge repeat the last one, and are not stored. So only the last step checks bounds.
const int id = thread_index_in_threadgroup;
const int a_row = id * A_RUN / BK;
const int a_col = id * A_RUN % BK;
const int b_row = id * B_RUN / BK;
const int b_col = id * B_RUN % BK;
const int weight_row = min(b_row / (8 * EACH) * 8 + b_row % 8, cols - 1);
threadgroup ARun* a_to = (threadgroup ARun*)(a_tile + a_row * PITCH + a_col);
threadgroup BRun* b_to = (threadgroup BRun*)(b_tile + b_row * PITCH + b_col);
auto a_from = a + (size_t(top) + min(a_row, rows - 1)) * k + a_col;
auto b_from = (b_row / 8 % EACH == 0 ? b : up) + (size_t(left) + weight_row) * k + b_col;

const int lane = thread_index_in_simdgroup;
const int lane_row = lane / 16 * 4 + lane / 2 % 4;
const int lane_col = lane / 8 % 2 * 4 + lane % 2 * 2;
const int simd_id = simdgroup_index_in_threadgroup;
const int first_row = simd_id / SIMDS_N * 8 * DOWN + lane_row;
const int first_col = simd_id % SIMDS_N * 8 * ACROSS;
const threadgroup T* a_mine = a_tile + first_row * PITCH + 2 * lane_col;
const threadgroup T* b_mine = b_tile + (first_col + lane_col) * PITCH + 2 * lane_row;

simdgroup_matrix<float, 8, 8> sums[DOWN * ACROSS];
UNROLL for (int i = 0; i < DOWN * ACROSS; i++) sums[i] = matrix_of<float>(0.0f, 0.0f);

int depth = k;
for (; depth >= BK; depth -= BK) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    *a_to = load_run<A_RUN, T>(a_from);
    *b_to = load_run<B_RUN, T>(b_from);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    multiply_tiles<Operand, DOWN, ACROSS, BK, PITCH, T>(sums, a_mine, b_mine);
    a_from += BK;
    b_from += BK;
}
if (depth > 0) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    *a_to = load_edge<A_RUN, T>(a_from, depth - a_col);
    *b_to = load_edge<B_RUN, T>(b_from, depth - b_col);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    multiply_tiles<Operand, DOWN, ACROSS, BK, PITCH, T>(sums, a_mine, b_mine);
}

UNROLL for (int i = 0; i < DOWN; i++) {
    const int row = first_row + 8 * i;
    UNROLL for (int j = 0; j < ACROSS; j += EACH) {
        UNROLL for (int e = 0; e < 2; e++) {
            const int col = (first_col + 8 * j) / EACH + lane_col + e;
            const float sum = sums[i * ACROSS + j].thread_elements()[e];
            const float partner = sums[i * ACROSS + j + EACH - 1].thread_elements()[e];
            const float result = GATED ? sum / (1.0f + fast::exp(-sum)) * partner : sum;
            if (row < rows && col < cols) c[(size_t(top) + row) * n + left + col] = T(result);
        }
    }
}
"""

PRODUCT = mx.fast.metal_kernel("swiglu_mlp_tiled", ["a", "b", "up"], ["c"], SOURCE, header=HEADER)


def run(
    x, w_gate, w_up, w_down, *,
    block_m, block_n, block_k, simdgroups_m, simdgroups_n, band, half_operands,
):  # fmt: skip
    m, threads = x.shape[0], 32 * simdgroups_m * simdgroups_n
    band = min(band, -(-m // block_m))

    def product(a, b, up, gated):
        n, width = b.shape[0], block_n // 2 if gated else block_n
        return PRODUCT(
            inputs=[a, b, up],
            template=[
                ("T", x.dtype),
                ("Operand", mx.float16 if half_operands else mx.float32),
                ("BM", block_m),
                ("BN", block_n),
                ("BK", block_k),
                ("SIMDS_M", simdgroups_m),
                ("SIMDS_N", simdgroups_n),
                ("BAND", band),
                ("GATED", gated),
            ],
            grid=(threads, -(-n // width) * band, -(-m // (block_m * band))),
            threadgroup=(threads, 1, 1),
            output_shapes=[(m, n)],
            output_dtypes=[x.dtype],
        )[0]

    return product(product(x, w_gate, w_up, gated=True), w_down, w_down, gated=False)
