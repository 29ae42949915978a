"""A plain, correct GEMM for the specimens to edit: each row of the output sums rows of `b`."""

import numpy as np

from autoresearch.backends.cpu_c import c_function

SOURCE = r"""
#include <stdint.h>

void gemm(float *a, float *b, float *restrict c, int64_t m, int64_t n, int64_t k) {
    for (int64_t i = 0; i < m; i++, a += k, c += n) {
        for (int64_t j = 0; j < n; j++) c[j] = 0;
        for (int64_t p = 0; p < k; p++)
            for (int64_t j = 0; j < n; j++) c[j] += a[p] * b[p * n + j];
    }
}
"""


def run(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = np.empty((m, n), a.dtype)
    c_function(SOURCE, "gemm")(a, b, c, m, n, k)
    return c
