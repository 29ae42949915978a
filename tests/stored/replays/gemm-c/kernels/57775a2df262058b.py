"""The textbook triple loop, as a place for a model to start from."""

import numpy as np

from autoresearch.backends.cpu_c import c_function

SOURCE = r"""
#include <stdint.h>

void gemm(const float *a, const float *b, float *c, int64_t m, int64_t n, int64_t k) {
    for (int64_t i = 0; i < m; i++)
        for (int64_t j = 0; j < n; j++) {
            float sum = 0;
            for (int64_t p = 0; p < k; p++) sum += a[i * k + p] * b[p * n + j];
            c[i * n + j] = sum;
        }
}
"""


def run(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = np.empty((m, n), np.float32)
    c_function(SOURCE, "gemm")(a, b, c, m, n, k)
    return c
