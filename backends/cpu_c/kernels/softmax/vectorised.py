"""Softmax in four passes over a row, of which only the first leaves the cache.

Each pass keeps `lanes` independent results, which lets the compiler vectorise it without being
allowed to reorder sums. The exponential is a polynomial, since the C library's is a scalar call.
"""

import numpy as np

from autoresearch.backends.cpu_c import c_function

SPACE = {"lanes": [32, 16, 64, 128, 8]}

SOURCE = r"""
#include <stdint.h>
#include <string.h>
#pragma GCC optimize("no-trapping-math")

/* For x <= 0: e^x = 2^n e^r with |r| <= ln(2) / 2. Under e^-87, which is 1e-38, it is zero. */
static inline float exponential(float x) {
    const float rounder = 12582912.0f; /* Adding 1.5 * 2^23 leaves an integer in the low bits. */
    x = x < -87.0f ? -87.0f : x;
    float shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = (series * r + 1.0f) * r + 1.0f;
    uint32_t bits;
    memcpy(&bits, &shifted, 4);
    bits = (bits + 127) << 23;
    float power;
    memcpy(&power, &bits, 4);
    return x > -87.0f ? series * power : x * 0.0f + 0.0f;
}

void softmax(const float *restrict x, float *restrict y, int64_t rows, int64_t cols) {
    int64_t whole = cols - cols % LANES;
    for (int64_t row = 0; row < rows; row++, x += cols, y += cols) {
        float tops[LANES], sums[LANES] = {0}, top = x[0], sum = 0;
        for (int i = 0; i < LANES; i++) tops[i] = top;
        for (int64_t j = 0; j < whole; j += LANES)
#pragma GCC unroll 1
            for (int i = 0; i < LANES; i++) tops[i] = x[j + i] > tops[i] ? x[j + i] : tops[i];
        for (int i = 0; i < LANES; i++) top = tops[i] > top ? tops[i] : top;
        for (int64_t j = whole; j < cols; j++) top = x[j] > top ? x[j] : top;
        for (int64_t j = 0; j < cols; j++) y[j] = exponential(x[j] - top);
        for (int64_t j = 0; j < whole; j += LANES)
            for (int i = 0; i < LANES; i++) sums[i] += y[j + i];
        for (int i = 0; i < LANES; i++) sum += sums[i];
        for (int64_t j = whole; j < cols; j++) sum += y[j];
        float scale = 1 / sum;
        for (int64_t j = 0; j < cols; j++) y[j] *= scale;
    }
}
"""


def run(x, *, lanes):
    y = np.empty_like(x)
    c_function(SOURCE, "softmax", LANES=lanes)(x, y, *x.shape)
    return y
