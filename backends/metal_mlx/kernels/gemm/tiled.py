"""A GEMM for any sizes: one threadgroup for each tile of the output, on 8×8 simdgroup matrices.

A step copies a slice of each operand into threadgroup memory, where all the simdgroups share it.
Its rows are padded by 16 bytes, so that the eight rows of a matrix lie in different banks. Sums
stay in float registers. Only tiles on the output's edge and the last step along k check bounds, and
as that is decided at run time, one compile serves every size.

Tiles are visited in bands of `band` tile rows, so that groups running together share operands in
the cache. `half_operands` multiplies float16 as it is, which saves registers and conversions.
"""

import mlx.core as mx

SPACE = {
    "block_m": [64, 32, 128, 16],
    "block_n": [64, 32, 128],
    "block_k": [16, 32],
    "simdgroups_m": [2, 1, 4],
    "simdgroups_n": [2, 1, 4],
    "band": [1, 4],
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
METAL_FUNC void copy_run(threadgroup T* to, const device T* from) {
    *((threadgroup Packed<T, RUN>*)to) = *((const device Packed<T, RUN>*)from);
}

// MLX passes an input of under 8 elements as `constant`.
template <int RUN, typename T>
METAL_FUNC void copy_run(threadgroup T* to, const constant T* from) {
    for (int i = 0; i < RUN; i++) to[i] = from[i];
}

// Only `count` elements exist, and zeros stand for the rest.
template <int RUN, typename T, typename Pointer>
METAL_FUNC void copy_edge(threadgroup T* to, Pointer from, int count) {
    if (count >= RUN) {
        copy_run<RUN, T>(to, from);
    } else {
        UNROLL for (int i = 0; i < RUN; i++) to[i] = i < count ? from[i] : T(0);
    }
}

// `a` and `b` point to this lane's first element of its simdgroup's first matrices.
template <typename Operand, int DOWN, int ACROSS, int DEPTH, int A_PITCH, int B_K, int B_N,
          typename T>
METAL_FUNC void multiply_tiles(
        thread simdgroup_matrix<float, 8, 8>* sums,
        const threadgroup T* a,
        const threadgroup T* b) {
    UNROLL for (int p = 0; p < DEPTH; p += 8) {
        simdgroup_matrix<Operand, 8, 8> left[DOWN];
        simdgroup_matrix<Operand, 8, 8> right[ACROSS];
        // These barriers only stop the compiler from hoisting loads, which would cost registers.
        simdgroup_barrier(mem_flags::mem_none);
        UNROLL for (int i = 0; i < DOWN; i++) {
            left[i].thread_elements()[0] = static_cast<Operand>(a[8 * i * A_PITCH + p]);
            left[i].thread_elements()[1] = static_cast<Operand>(a[8 * i * A_PITCH + p + 1]);
        }
        UNROLL for (int j = 0; j < ACROSS; j++) {
            right[j].thread_elements()[0] = static_cast<Operand>(b[p * B_K + 8 * j * B_N]);
            right[j].thread_elements()[1] = static_cast<Operand>(b[p * B_K + (8 * j + 1) * B_N]);
        }
        simdgroup_barrier(mem_flags::mem_none);
        UNROLL for (int i = 0; i < DOWN; i++) {
            UNROLL for (int j = 0; j < ACROSS; j++) {
                const int at = i * ACROSS + j;
                simdgroup_multiply_accumulate(sums[at], left[i], right[j], sums[at]);
            }
        }
    }
}
"""

SOURCE = """
constexpr int THREADS = 32 * SIMDS_M * SIMDS_N;
constexpr int DOWN = BM / (8 * SIMDS_M);
constexpr int ACROSS = BN / (8 * SIMDS_N);
// A tile of `b` keeps the layout that `b` has. B_K and B_N are its strides along k and n.
constexpr int B_ROWS = LINEAR ? BN : BK;
constexpr int B_COLS = LINEAR ? BK : BN;
constexpr int A_PITCH = BK + 16 / sizeof(T);
constexpr int B_PITCH = B_COLS + 16 / sizeof(T);
constexpr int B_K = LINEAR ? 1 : B_PITCH;
constexpr int B_N = LINEAR ? B_PITCH : 1;
// A thread copies one run of each tile, which must lie within one row.
constexpr int A_RUN = BM * BK / THREADS;
constexpr int B_RUN = BN * BK / THREADS;

threadgroup T a_tile[BM * A_PITCH];
threadgroup T b_tile[B_ROWS * B_PITCH];

const int m = a_shape[0];
const int k = a_shape[1];
const int n = b_shape[LINEAR ? 0 : 1];
const uint3 group = threadgroup_position_in_grid;
const uint top = (group.z * BAND + group.y % BAND) * BM;
const uint left = group.y / BAND * BN;
if (top >= uint(m)) return;
const int rows = m - int(top);
const int cols = n - int(left);

const int id = thread_index_in_threadgroup;
const int a_row = id * A_RUN / BK;
const int a_col = id * A_RUN % BK;
const int b_row = id * B_RUN / B_COLS;
const int b_col = id * B_RUN % B_COLS;
threadgroup T* a_to = a_tile + a_row * A_PITCH + a_col;
threadgroup T* b_to = b_tile + b_row * B_PITCH + b_col;
auto a_from = a + (size_t(top) + a_row) * k + a_col;
auto b_from = b + (LINEAR ? (size_t(left) + b_row) * k : size_t(b_row) * n + left) + b_col;
const size_t b_step = LINEAR ? size_t(BK) : size_t(n) * BK;

// A lane holds two neighbours in one row of each 8x8 matrix.
const int lane = thread_index_in_simdgroup;
const int lane_row = lane / 16 * 4 + lane / 2 % 4;
const int lane_col = lane / 8 % 2 * 4 + lane % 2 * 2;
const int simd_id = simdgroup_index_in_threadgroup;
const int first_row = simd_id / SIMDS_N * 8 * DOWN + lane_row;
const int first_col = simd_id % SIMDS_N * 8 * ACROSS + lane_col;
const threadgroup T* a_mine = a_tile + first_row * A_PITCH + lane_col;
const threadgroup T* b_mine = b_tile + lane_row * B_K + first_col * B_N;

simdgroup_matrix<float, 8, 8> sums[DOWN * ACROSS];
UNROLL for (int i = 0; i < DOWN * ACROSS; i++) {
    sums[i] = make_filled_simdgroup_matrix<float, 8>(0.0f);
}

int depth = k;
if (rows >= BM && cols >= BN) {
    for (; depth >= BK; depth -= BK) {
        threadgroup_barrier(mem_flags::mem_threadgroup);
        copy_run<A_RUN, T>(a_to, a_from);
        copy_run<B_RUN, T>(b_to, b_from);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        multiply_tiles<Operand, DOWN, ACROSS, BK, A_PITCH, B_K, B_N, T>(sums, a_mine, b_mine);
        a_from += BK;
        b_from += b_step;
    }
}
for (; depth > 0; depth -= BK) {
    const int b_rows = LINEAR ? cols : depth;
    const int b_cols = LINEAR ? depth : cols;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    copy_edge<A_RUN, T>(a_to, a_from, a_row < rows ? depth - a_col : 0);
    copy_edge<B_RUN, T>(b_to, b_from, b_row < b_rows ? b_cols - b_col : 0);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    multiply_tiles<Operand, DOWN, ACROSS, BK, A_PITCH, B_K, B_N, T>(sums, a_mine, b_mine);
    a_from += BK;
    b_from += b_step;
}

UNROLL for (int j = 0; j < ACROSS; j++) {
    const int col = first_col + 8 * j;
    const float first_bias = BIASED && col < cols ? float(bias[left + col]) : 0.0f;
    const float second_bias = BIASED && col + 1 < cols ? float(bias[left + col + 1]) : 0.0f;
    UNROLL for (int i = 0; i < DOWN; i++) {
        const int row = first_row + 8 * i;
        const float first = sums[i * ACROSS + j].thread_elements()[0];
        const float second = sums[i * ACROSS + j].thread_elements()[1];
        device T* pair = c + (size_t(top) + row) * n + left + col;
        if (row < rows && col + 1 < cols) {
            pair[0] = static_cast<T>(first + first_bias);
            pair[1] = static_cast<T>(second + second_bias);
        } else if (row < rows && col < cols) {
            pair[0] = static_cast<T>(first + first_bias);
        }
    }
}
"""

GEMM = mx.fast.metal_kernel("gemm_tiled", ["a", "b", "bias"], ["c"], SOURCE, header=HEADER)


def run(
    a, b, bias=None, *, layout,
    block_m, block_n, block_k, simdgroups_m, simdgroups_n, band, half_operands,
):  # fmt: skip
    linear = layout == "linear"
    m, n = a.shape[0], b.shape[0 if linear else 1]
    threads = 32 * simdgroups_m * simdgroups_n
    return GEMM(
        inputs=[a, b, a if bias is None else bias],  # A bias that is not read can be any array.
        template=[
            ("T", a.dtype),
            ("Operand", mx.float16 if half_operands else mx.float32),
            ("BM", block_m),
            ("BN", block_n),
            ("BK", block_k),
            ("SIMDS_M", simdgroups_m),
            ("SIMDS_N", simdgroups_n),
            ("BAND", band),
            ("LINEAR", linear),
            ("BIASED", bias is not None),
        ],
        grid=(threads, -(-n // block_n) * band, -(-m // (block_m * band))),
        threadgroup=(threads, 1, 1),
        output_shapes=[(m, n)],
        output_dtypes=[a.dtype],
    )[0]
