"""Attention of one token to a cache, where reading the cache is the whole cost.

The query heads that share a cache are the rows of 8×8 simdgroup matrices, so each key and value is
read once for all of them, straight into registers, and a score needs no sum across lanes. Only
where the registers cannot hold them all (over 16 heads of 128, or 8 of 256) do more groups read it.
Neighbouring elements of a head go to four successive matrices, so that loads are vectors.

The tokens that count are split until there are about `groups` threadgroups, and again among their
simdgroups. Those add up in threadgroup memory. If there are several splits, a second launch merges
them.
"""

import mlx.core as mx

SPACE = {"groups": [256, 512, 128, 1024, 64], "simdgroups": [4, 8, 2], "step_keys": [16, 8, 32]}
LEAST_KEYS = 32  # For a simdgroup. With fewer, merging would cost as much as reading.


def supports(case, params):
    return case.head_dim <= 256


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

// Of the elements from `offset` in a head's `set`th 32, those that exist. Whole sets need no check.
template <int DIM>
METAL_FUNC int existing(int set, int offset) {
    return 32 * set + 32 <= DIM ? 32 : DIM - 32 * set - offset;
}
"""

SOURCE = """
constexpr int SETS = (DIM + 31) / 32;
constexpr int ACROSS = KEYS / 8;
constexpr int ROWS = 8 * STRIPS;
constexpr int PITCH = 32 * SETS + 1;  // Puts neighbouring rows in different banks.
constexpr int PASSES = (SHARERS + ROWS - 1) / ROWS;
// One of several splits gives each head's sums, and then the top and the total that go with them.
constexpr int WIDTH = SPLIT ? DIM + 2 : DIM;

threadgroup float simd_tops[SIMDS][ROWS];
threadgroup float merged[ROWS * PITCH];

const uint cache = threadgroup_position_in_grid.z;
const int split = threadgroup_position_in_grid.y / PASSES;
const int splits = threadgroups_per_grid.y / PASSES;
const int skipped = threadgroup_position_in_grid.y % PASSES * ROWS;
const int heads = min(ROWS, SHARERS - skipped);
const size_t first_head = size_t(cache) * SHARERS + skipped;
const size_t cache_start = size_t(cache) * k_shape[2] * DIM;
const int length = min(lengths[cache / k_shape[1]], k_shape[2]);
const int simd_id = simdgroup_index_in_threadgroup;
const int share = ((length - 1) / (splits * SIMDS * KEYS) + 1) * KEYS;
const int begin = (split * SIMDS + simd_id) * share;
const int end = min(length, begin + share);

const int lane = thread_index_in_simdgroup;
const int lane_row = lane / 16 * 4 + lane / 2 % 4;
const int lane_col = lane / 8 % 2 * 4 + lane % 2 * 2;
const float scale = M_LOG2E_F * precise::rsqrt(float(DIM));

Packed<T, 8> queries[STRIPS][SETS];
simdgroup_matrix<float, 8, 8> sums[STRIPS][4 * SETS];
float tops[STRIPS];
float totals[STRIPS];
UNROLL for (int i = 0; i < STRIPS; i++) {
    auto from = q + (first_head + 8 * i + lane_row) * DIM + 4 * lane_col;
    UNROLL for (int s = 0; s < SETS; s++) {
        const int count = 8 * i + lane_row < heads ? existing<DIM>(s, 4 * lane_col) : 0;
        queries[i][s] = load_edge<8, T>(from + 32 * s, count);
    }
    UNROLL for (int d = 0; d < 4 * SETS; d++) sums[i][d] = matrix_of<float>(0.0f, 0.0f);
    tops[i] = -FLT_MAX;  // Finite, so that a share with no keys gives zeros and not NaN.
    totals[i] = 0.0f;
}

// Past the end, the last token is read again and given no weight. What lies there may be NaN.
for (int start = begin; start < end; start += KEYS) {
    float2 pairs[STRIPS][ACROSS];
    UNROLL for (int j = 0; j < ACROSS; j++) {
        const int key = start + 8 * j + lane_col;
        auto even_from = k + cache_start + size_t(min(key, end - 1)) * DIM + 4 * lane_row;
        auto odd_from = k + cache_start + size_t(min(key + 1, end - 1)) * DIM + 4 * lane_row;
        simdgroup_matrix<float, 8, 8> scores[STRIPS];
        UNROLL for (int i = 0; i < STRIPS; i++) scores[i] = matrix_of<float>(0.0f, 0.0f);
        UNROLL for (int s = 0; s < SETS; s++) {
            const int count = existing<DIM>(s, 4 * lane_row);
            const Packed<T, 4> even = load_edge<4, T>(even_from + 32 * s, count);
            const Packed<T, 4> odd = load_edge<4, T>(odd_from + 32 * s, count);
            UNROLL for (int d = 0; d < 4; d++) {
                auto right = matrix_of<float>(even.values[d], odd.values[d]);
                UNROLL for (int i = 0; i < STRIPS; i++) {
                    const Packed<T, 8> query = queries[i][s];
                    auto left = matrix_of<float>(query.values[d], query.values[4 + d]);
                    simdgroup_multiply_accumulate(scores[i], left, right, scores[i]);
                }
            }
        }
        UNROLL for (int i = 0; i < STRIPS; i++) {
            pairs[i][j].x = key < end ? scale * scores[i].thread_elements()[0] : -INFINITY;
            pairs[i][j].y = key + 1 < end ? scale * scores[i].thread_elements()[1] : -INFINITY;
        }
    }

    UNROLL for (int i = 0; i < STRIPS; i++) {
        float top = tops[i];
        UNROLL for (int j = 0; j < ACROSS; j++) top = max(top, max(pairs[i][j].x, pairs[i][j].y));
        // A row lies in four lanes. Their totals are added up only at the end.
        top = max(top, simd_shuffle_xor(top, ushort(1)));
        top = max(top, simd_shuffle_xor(top, ushort(8)));
        const float shrink = fast::exp2(tops[i] - top);
        tops[i] = top;
        totals[i] *= shrink;
        UNROLL for (int j = 0; j < ACROSS; j++) {
            pairs[i][j] = fast::exp2(pairs[i][j] - top);
            totals[i] += pairs[i][j].x + pairs[i][j].y;
        }
        UNROLL for (int d = 0; d < 4 * SETS; d++) {
            sums[i][d].thread_elements()[0] *= shrink;
            sums[i][d].thread_elements()[1] *= shrink;
        }
    }

    UNROLL for (int j = 0; j < ACROSS; j++) {
        const int key = min(start + 8 * j + lane_row, end - 1);
        auto from = v + cache_start + size_t(key) * DIM + 4 * lane_col;
        UNROLL for (int s = 0; s < SETS; s++) {
            const int count = existing<DIM>(s, 4 * lane_col);
            const Packed<T, 8> value = load_edge<8, T>(from + 32 * s, count);
            UNROLL for (int d = 0; d < 4; d++) {
                auto right = matrix_of<float>(value.values[d], value.values[4 + d]);
                UNROLL for (int i = 0; i < STRIPS; i++) {
                    const int at = 4 * s + d;
                    auto left = matrix_of<float>(pairs[i][j].x, pairs[i][j].y);
                    simdgroup_multiply_accumulate(sums[i][at], left, right, sums[i][at]);
                }
            }
        }
    }
}

UNROLL for (int i = 0; i < STRIPS; i++) {
    totals[i] += simd_shuffle_xor(totals[i], ushort(1));
    totals[i] += simd_shuffle_xor(totals[i], ushort(8));
    if (lane_col == 0) simd_tops[simd_id][8 * i + lane_row] = tops[i];
}
// The simdgroups add in turn, into rows whose last element is the total.
for (int turn = 0; turn < SIMDS; turn++) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (turn != simd_id) continue;
    UNROLL for (int i = 0; i < STRIPS; i++) {
        const int row = 8 * i + lane_row;
        float top = tops[i];
        UNROLL for (int other = 0; other < SIMDS; other++) top = max(top, simd_tops[other][row]);
        const float shrink = fast::exp2(tops[i] - top);
        threadgroup float* to = merged + row * PITCH;
        if (lane_col == 0) to[PITCH - 1] = shrink * totals[i] + (turn > 0 ? to[PITCH - 1] : 0.0f);
        UNROLL for (int d = 0; d < 8 * SETS; d++) {
            const int at = d / 8 * 32 + 4 * lane_col + d % 8;
            const float sum = sums[i][d / 8 * 4 + d % 4].thread_elements()[d % 8 / 4];
            to[at] = shrink * sum + (turn > 0 ? to[at] : 0.0f);
        }
    }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int row = simd_id; row < heads; row += SIMDS) {
    const float top = simd_max(lane < SIMDS ? simd_tops[lane][row] : -FLT_MAX);
    const float total = merged[row * PITCH + PITCH - 1];
    device Out* to = o + ((first_head + row) * splits + split) * WIDTH;
    for (int d = lane; d < DIM; d += 32) to[d] = Out(merged[row * PITCH + d] / (SPLIT ? 1 : total));
    if (SPLIT && lane < 2) to[DIM + lane] = Out(lane == 0 ? top : total);
}
"""

MERGE_SOURCE = """
const int splits = parts_shape[1];
const int dim = parts_shape[2] - 2;
const size_t head = threadgroup_position_in_grid.y;
const int lane = thread_index_in_simdgroup;
const int d = thread_index_in_threadgroup;
auto from = parts + head * splits * (dim + 2);

float top = -FLT_MAX;
for (int split = lane; split < splits; split += 32) top = max(top, from[split * (dim + 2) + dim]);
top = simd_max(top);
if (d >= dim) return;

float sum = 0.0f;
float total = 0.0f;
#pragma clang loop unroll_count(4)
for (int split = 0; split < splits; split++) {
    auto part = from + split * (dim + 2);
    const float shrink = fast::exp2(part[dim] - top);
    sum += shrink * part[d];
    total += shrink * part[dim + 1];
}
o[head * dim + d] = T(sum / total);
"""

ATTEND = mx.fast.metal_kernel(
    "decode_attention_split", ["q", "k", "v", "lengths"], ["o"], SOURCE, header=HEADER
)
MERGE = mx.fast.metal_kernel("decode_attention_merge", ["parts"], ["o"], MERGE_SOURCE)


def run(q, k_cache, v_cache, lengths, *, groups, simdgroups, step_keys):
    batch, heads, _, head_dim = q.shape
    _, kv_heads, seq, _ = k_cache.shape
    sharers, padded = heads // kv_heads, head_dim + -head_dim % 32
    strips = min(-(-sharers // 8), 256 // padded, 4)
    passes = -(-sharers // (8 * strips))
    splits = max(1, min(groups // (batch * kv_heads * passes), seq // (simdgroups * LEAST_KEYS)))
    dtype = q.dtype if splits == 1 else mx.float32
    (parts,) = ATTEND(
        inputs=[q, k_cache, v_cache, lengths],
        template=[
            ("T", q.dtype),
            ("Out", dtype),
            ("DIM", head_dim),
            ("SHARERS", sharers),
            ("STRIPS", strips),
            ("SIMDS", simdgroups),
            ("KEYS", step_keys),
            ("SPLIT", splits > 1),
        ],
        grid=(32 * simdgroups, splits * passes, batch * kv_heads),
        threadgroup=(32 * simdgroups, 1, 1),
        output_shapes=[q.shape if splits == 1 else (batch * heads, splits, head_dim + 2)],
        output_dtypes=[dtype],
    )
    if splits == 1:
        return parts
    return MERGE(
        inputs=[parts],
        template=[("T", q.dtype)],
        grid=(padded, batch * heads, 1),
        threadgroup=(padded, 1, 1),
        output_shapes=[q.shape],
        output_dtypes=[q.dtype],
    )[0]
