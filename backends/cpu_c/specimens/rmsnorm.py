"""A plain, correct RMS normalisation for the specimens to edit: two passes over each row."""

import numpy as np

from autoresearch.backends.cpu_c import c_function

SOURCE = r"""
#include <math.h>
#include <stdint.h>

void rmsnorm(float *x, float *weight, float *y, int64_t rows, int64_t cols, double eps) {
    for (int64_t row = 0; row < rows; row++, x += cols, y += cols) {
        double squares = 0;
        for (int64_t j = 0; j < cols; j++) squares += x[j] * x[j];
        float scale = 1 / sqrt(squares / cols + eps);
        for (int64_t j = 0; j < cols; j++) y[j] = x[j] * scale * weight[j];
    }
}
"""


def run(x, weight, eps):
    rows, cols = x.shape
    y = np.empty_like(x)
    c_function(SOURCE, "rmsnorm")(x, weight, y, rows, cols, float(eps))
    return y
