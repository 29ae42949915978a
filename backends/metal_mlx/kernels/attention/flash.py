"""Flash attention on 8×8 simdgroup matrices: scores never leave the registers.

A group takes a block of one head's queries, and walks through the keys and values in tiles that its
simdgroups share. Each simdgroup keeps `strips` times 8 queries in registers, with their outputs and
a running softmax, so a tile costs two barriers. Causal blocks stop at the diagonal, and the longest
go first. A head is padded with zeros to a multiple of 16.

A product may take the head's elements in any order. Here neighbouring elements go to successive
matrices, so that one vector load from a tile serves several. `half_operands` multiplies float16 as
it is, and rounds the weights to it.
"""

import mlx.core as mx

SPACE = {
    "simdgroups": [4, 8, 2],
    "strips": [1, 2],
    "block_keys": [16, 32, 64],
    "half_operands": [False, True],
}


def supports(case, params):
    return (
        case.head_dim * params["strips"] <= 256  # What the registers hold.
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

// `rows` rows exist. Zeros stand for the rest, since a weight of 0 does not cancel a NaN.
template <int ROWS, int DIM, int PADDED, int PITCH, int THREADS, typename T, typename Pointer>
METAL_FUNC void copy_tile(threadgroup T* tile, Pointer from, int rows, uint id) {
    constexpr int RUN = 16 / sizeof(T);
    constexpr uint RUNS = PADDED / RUN;
    UNROLL for (uint turn = 0; turn < ROWS * RUNS; turn += THREADS) {
        const int row = (turn + id) / RUNS;
        const int col = (turn + id) % RUNS * RUN;
        if (turn + THREADS <= ROWS * RUNS || row < ROWS) {
            const int count = rows < ROWS && row >= rows ? 0 : DIM == PADDED ? RUN : DIM - col;
            const Packed<T, RUN> run = load_edge<RUN, T>(from + row * DIM + col, count);
            *((threadgroup Packed<T, RUN>*)(tile + row * PITCH + col)) = run;
        }
    }
}
"""

SOURCE = """
constexpr int THREADS = 32 * SIMDS;
constexpr int PITCH = PADDED + 16 / sizeof(T);  // Puts neighbouring rows in different banks.
constexpr int SET = PADDED % 32 == 0 ? 4 : 2;  // The matrices that one load serves.
constexpr int SETS = PADDED / (8 * SET);
constexpr int ACROSS = KEYS / 8;
using Run = Packed<T, SET>;
using Runs = Packed<T, 2 * SET>;

threadgroup T k_tile[KEYS * PITCH];
threadgroup T v_tile[KEYS * PITCH];

const int seq = q_shape[2];
const uint head = threadgroup_position_in_grid.z;
const size_t kv_start = size_t(head / uint(q_shape[1] / k_shape[1])) * seq * DIM;
const int block = threadgroups_per_grid.y - 1 - threadgroup_position_in_grid.y;
const int group_end = CAUSAL ? min(seq, (block + 1) * SIMDS * STRIPS * 8) : seq;
const int first_row = (block * SIMDS + int(simdgroup_index_in_threadgroup)) * STRIPS * 8;
const int simd_end = first_row >= seq ? 0 : CAUSAL ? first_row + STRIPS * 8 : seq;

const uint id = thread_index_in_threadgroup;
const int lane = thread_index_in_simdgroup;
const int lane_row = lane / 16 * 4 + lane / 2 % 4;
const int lane_col = lane / 8 % 2 * 4 + lane % 2 * 2;
const size_t mine = (size_t(head) * seq + first_row + lane_row) * DIM + SET * lane_col;
const threadgroup T* k_mine = k_tile + lane_col * PITCH + SET * lane_row;
const threadgroup T* v_mine = v_tile + lane_row * PITCH + SET * lane_col;
const float scale = M_LOG2E_F * precise::rsqrt(float(DIM));

Runs queries[STRIPS][SETS];
simdgroup_matrix<float, 8, 8> sums[STRIPS][SETS * SET];
float tops[STRIPS];
float totals[STRIPS];
UNROLL for (int i = 0; i < STRIPS; i++) {
    UNROLL for (int s = 0; s < SETS; s++) {
        const int count = first_row + 8 * i + lane_row < seq ? DIM - SET * (8 * s + lane_col) : 0;
        queries[i][s] = load_edge<2 * SET, T>(q + mine + 8 * (i * DIM + s * SET), count);
    }
    UNROLL for (int d = 0; d < SETS * SET; d++) sums[i][d] = matrix_of<float>(0.0f, 0.0f);
    tops[i] = -FLT_MAX;
    totals[i] = 0.0f;
}

for (int start = 0; start < group_end; start += KEYS) {
    const size_t from = kv_start + size_t(start) * DIM;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (seq - start >= KEYS) {
        copy_tile<KEYS, DIM, PADDED, PITCH, THREADS, T>(k_tile, k + from, KEYS, id);
        copy_tile<KEYS, DIM, PADDED, PITCH, THREADS, T>(v_tile, v + from, KEYS, id);
    } else {
        copy_tile<KEYS, DIM, PADDED, PITCH, THREADS, T>(k_tile, k + from, seq - start, id);
        copy_tile<KEYS, DIM, PADDED, PITCH, THREADS, T>(v_tile, v + from, seq - start, id);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (start >= simd_end) continue;

    simdgroup_matrix<float, 8, 8> scores[STRIPS][ACROSS];
    UNROLL for (int i = 0; i < STRIPS; i++) {
        UNROLL for (int j = 0; j < ACROSS; j++) scores[i][j] = matrix_of<float>(0.0f, 0.0f);
    }
    UNROLL for (int s = 0; s < SETS; s++) {
        // This only stops the compiler from hoisting loads, which would cost registers.
        simdgroup_barrier(mem_flags::mem_none);
        UNROLL for (int j = 0; j < ACROSS; j++) {
            const Run even = *((const threadgroup Run*)(k_mine + 8 * (j * PITCH + s * SET)));
            const Run odd = *((const threadgroup Run*)(k_mine + 8 * (j * PITCH + s * SET) + PITCH));
            UNROLL for (int d = 0; d < SET; d++) {
                auto right = matrix_of<Operand>(even.values[d], odd.values[d]);
                UNROLL for (int i = 0; i < STRIPS; i++) {
                    const Runs query = queries[i][s];
                    auto left = matrix_of<Operand>(query.values[d], query.values[SET + d]);
                    simdgroup_multiply_accumulate(scores[i][j], left, right, scores[i][j]);
                }
            }
        }
    }

    const bool masked = start + KEYS > (CAUSAL ? first_row : seq);
    simdgroup_matrix<Operand, 8, 8> weights[STRIPS][ACROSS];
    UNROLL for (int i = 0; i < STRIPS; i++) {
        float2 pairs[ACROSS];
        UNROLL for (int j = 0; j < ACROSS; j++) {
            pairs[j].x = scale * scores[i][j].thread_elements()[0];
            pairs[j].y = scale * scores[i][j].thread_elements()[1];
        }
        if (masked) {
            const int seen = (CAUSAL ? first_row + 8 * i + lane_row + 1 : seq) - start - lane_col;
            UNROLL for (int j = 0; j < ACROSS; j++) {
                if (8 * j >= seen) pairs[j].x = -INFINITY;
                if (8 * j + 1 >= seen) pairs[j].y = -INFINITY;
            }
        }
        float top = tops[i];
        UNROLL for (int j = 0; j < ACROSS; j++) top = max(top, max(pairs[j].x, pairs[j].y));
        // A row lies in four lanes. Their totals are added up only at the end.
        top = max(top, simd_shuffle_xor(top, ushort(1)));
        top = max(top, simd_shuffle_xor(top, ushort(8)));
        const float shrink = fast::exp2(tops[i] - top);
        tops[i] = top;
        totals[i] *= shrink;
        UNROLL for (int j = 0; j < ACROSS; j++) {
            const float2 powers = fast::exp2(pairs[j] - top);
            totals[i] += powers.x + powers.y;
            weights[i][j] = matrix_of<Operand>(powers.x, powers.y);
        }
        UNROLL for (int d = 0; d < SETS * SET; d++) {
            sums[i][d].thread_elements()[0] *= shrink;
            sums[i][d].thread_elements()[1] *= shrink;
        }
    }

    UNROLL for (int s = 0; s < SETS; s++) {
        simdgroup_barrier(mem_flags::mem_none);
        UNROLL for (int j = 0; j < ACROSS; j++) {
            const Runs value = *((const threadgroup Runs*)(v_mine + 8 * (j * PITCH + s * SET)));
            UNROLL for (int d = 0; d < SET; d++) {
                auto right = matrix_of<Operand>(value.values[d], value.values[SET + d]);
                UNROLL for (int i = 0; i < STRIPS; i++) {
                    const int at = s * SET + d;
                    simdgroup_multiply_accumulate(sums[i][at], weights[i][j], right, sums[i][at]);
                }
            }
        }
    }
}

UNROLL for (int i = 0; i < STRIPS; i++) {
    const float of_two = totals[i] + simd_shuffle_xor(totals[i], ushort(1));
    const float share = 1.0f / (of_two + simd_shuffle_xor(of_two, ushort(8)));
    UNROLL for (int s = 0; s < SETS; s++) {
        Runs results;
        UNROLL for (int d = 0; d < SET; d++) {
            results.values[d] = T(share * sums[i][s * SET + d].thread_elements()[0]);
            results.values[SET + d] = T(share * sums[i][s * SET + d].thread_elements()[1]);
        }
        const int count = first_row + 8 * i + lane_row < seq ? DIM - SET * (8 * s + lane_col) : 0;
        device T* to = o + mine + 8 * (i * DIM + s * SET);
        if (count >= 2 * SET) {
            *((device Runs*)to) = results;
        } else {
            UNROLL for (int d = 0; d < 2 * SET; d++) {
                if (d < count) to[d] = results.values[d];
            }
        }
    }
}
"""

ATTENTION = mx.fast.metal_kernel("attention_flash", ["q", "k", "v"], ["o"], SOURCE, header=HEADER)


def run(q, k, v, *, causal, simdgroups, strips, block_keys, half_operands):
    batch, heads, seq, head_dim = q.shape
    padded = head_dim + -head_dim % 16
    while 2 * block_keys * (padded * q.itemsize + 16) > 32768:
        block_keys //= 2
    return ATTENTION(
        inputs=[q, k, v],
        template=[
            ("T", q.dtype),
            ("Operand", mx.float16 if half_operands else mx.float32),
            ("DIM", head_dim),
            ("PADDED", padded),
            ("SIMDS", simdgroups),
            ("STRIPS", strips),
            ("KEYS", block_keys),
            ("CAUSAL", causal),
        ],
        grid=(32 * simdgroups, -(-seq // (8 * strips * simdgroups)), batch * heads),
        threadgroup=(32 * simdgroups, 1, 1),
        output_shapes=[q.shape],
        output_dtypes=[q.dtype],
    )[0]
