"""A GEMM blocked for the caches and the registers.

A slab of b is packed to stay in the last-level cache, and a block of a to stay in L2. The inner
kernel keeps a tile of `rows` by `vectors` vectors of c in registers, and reads both packs in order.
"""

import numpy as np

from autoresearch.backends.cpu_c import c_function

SPACE = {
    "rows": [6, 4, 8, 12, 5, 3],
    "vectors": [2, 3, 4],
    "depth": [256, 384, 512, 192, 128],
    "row_tiles": [16, 8, 32],
    "unroll": [4, 2, 1],
}
SLAB_COLS = 3072  # A multiple of every tile's width.

SOURCE = r"""
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define COLS (VECTORS * LANES)
#define MIN(x, y) ((x) < (y) ? (x) : (y))
#define PRAGMA(text) _Pragma(#text)
#define UNROLLED(times) PRAGMA(GCC unroll times)
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));

/* Copies `count` lines into strips of `width`, each stored step by step and padded with zeros. */
static inline __attribute__((always_inline)) void pack(
    float *restrict to, const float *restrict from, int64_t count, int64_t steps,
    int64_t line_stride, int64_t step_stride, int width) {
    for (int64_t first = 0; first < count; first += width, from += width * line_stride)
        for (int64_t step = 0; step < steps; step++, to += width)
            if (first + width <= count)
                for (int i = 0; i < width; i++) to[i] = from[i * line_stride + step * step_stride];
            else
                for (int i = 0; i < width; i++)
                    to[i] = first + i < count ? from[i * line_stride + step * step_stride] : 0;
}

static void tile(const float *a, const float *b, float *c, int64_t stride, int64_t steps, int add) {
    vec sums[ROWS][VECTORS];
    UNROLLED(16) for (int i = 0; i < ROWS; i++) {
        __builtin_prefetch(c + i * stride, 1);
        __builtin_prefetch(c + i * stride + COLS - 1, 1);
        UNROLLED(4) for (int j = 0; j < VECTORS; j++) sums[i][j] = (vec){0};
    }
    UNROLLED(UNROLL) for (int64_t step = 0; step < steps; step++, a += ROWS, b += COLS)
        UNROLLED(16) for (int i = 0; i < ROWS; i++)
            UNROLLED(4) for (int j = 0; j < VECTORS; j++) sums[i][j] += a[i] * ((const vec *)b)[j];
    UNROLLED(16) for (int i = 0; i < ROWS; i++)
        UNROLLED(4) for (int j = 0; j < VECTORS; j++) {
            vec *out = (vec *)(c + i * stride) + j;
            *out = add ? *out + sums[i][j] : sums[i][j];
        }
}

static void edge_tile(const float *a, const float *b, float *c, int64_t stride, int64_t steps,
                      int add, int64_t rows, int64_t cols) {
    float whole[ROWS * COLS];
    tile(a, b, whole, COLS, steps, 0);
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < cols; j++)
            c[i * stride + j] = whole[i * COLS + j] + (add ? c[i * stride + j] : 0);
}

void gemm(const float *a, const float *b, const float *bias, float *c, float *scratch,
          int64_t m, int64_t n, int64_t k) {
    float *b_pack = (float *)(((uintptr_t)scratch + 63) & ~(uintptr_t)63);
    float *a_pack = b_pack + MIN(k, DEPTH) * MIN((n + COLS - 1) / COLS * COLS, SLAB_COLS);
    if (bias)
        for (int64_t i = 0; i < m; i++) memcpy(c + i * n, bias, n * sizeof(float));
    for (int64_t col = 0; col < n; col += SLAB_COLS)
        for (int64_t start = 0; start < k; start += DEPTH) {
            int64_t cols = MIN(n - col, SLAB_COLS), steps = MIN(k - start, DEPTH);
            int add = start > 0 || bias;
            if (LINEAR) pack(b_pack, b + col * k + start, cols, steps, k, 1, COLS);
            else pack(b_pack, b + start * n + col, cols, steps, 1, n, COLS);
            for (int64_t row = 0; row < m; row += ROWS * ROW_TILES) {
                int64_t rows = MIN(m - row, ROWS * ROW_TILES);
                pack(a_pack, a + row * k + start, rows, steps, k, 1, ROWS);
                for (int64_t j = 0; j < cols; j += COLS)
                    for (int64_t i = 0; i < rows; i += ROWS) {
                        const float *left = a_pack + i * steps, *right = b_pack + j * steps;
                        float *out = c + (row + i) * n + col + j;
                        if (i + ROWS <= rows && j + COLS <= cols)
                            tile(left, right, out, n, steps, add);
                        else
                            edge_tile(left, right, out, n, steps, add,
                                      MIN(rows - i, ROWS), MIN(cols - j, COLS));
                    }
            }
        }
}
"""


def supports(case, params):
    # The sums and one row of b must fit in 32 vector registers, the most that any processor has.
    return (params["rows"] + 1) * params["vectors"] < 32


def run(a, b, bias=None, *, layout, rows, vectors, depth, row_tiles, unroll):
    linear = layout == "linear"
    (m, k), n = a.shape, b.shape[0 if linear else 1]
    c = np.empty((m, n), np.float32)
    packed_lines = min(n + 16 * vectors, SLAB_COLS) + rows * row_tiles
    scratch = np.empty(min(k, depth) * packed_lines + 16, np.float32)
    gemm = c_function(
        SOURCE, "gemm", LINEAR=linear, ROWS=rows, VECTORS=vectors, DEPTH=depth,
        ROW_TILES=row_tiles, UNROLL=unroll, SLAB_COLS=SLAB_COLS,
    )  # fmt: skip
    gemm(a, b, bias, c, scratch, m, n, k)
    return c
