"""RMS normalisation in two passes over a row, of which only the first leaves the cache.

`lanes` independent sums let the compiler vectorise without being allowed to reorder additions.
"""

import numpy as np

from autoresearch.backends.cpu_c import c_function

SPACE = {"lanes": [32, 16, 64, 128, 8]}

SOURCE = r"""
#include <math.h>
#include <stdint.h>

void rmsnorm(const float *restrict x, const float *restrict weight, float *restrict y,
             int64_t rows, int64_t cols, double eps) {
    int64_t whole = cols - cols % LANES;
    for (int64_t row = 0; row < rows; row++, x += cols, y += cols) {
        float squares[LANES] = {0}, sum = 0;
        for (int64_t j = 0; j < whole; j += LANES)
            for (int i = 0; i < LANES; i++) squares[i] += x[j + i] * x[j + i];
        for (int i = 0; i < LANES; i++) sum += squares[i];
        for (int64_t j = whole; j < cols; j++) sum += x[j] * x[j];
        float scale = 1 / sqrt(sum / cols + eps);
        for (int64_t j = 0; j < cols; j++) y[j] = x[j] * scale * weight[j];
    }
}
"""


def run(x, weight, eps, *, lanes):
    y = np.empty_like(x)
    c_function(SOURCE, "rmsnorm", LANES=lanes)(x, weight, y, *x.shape, float(eps))
    return y
