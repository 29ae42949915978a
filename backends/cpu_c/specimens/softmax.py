"""A plain, correct softmax for the specimens to edit: three passes over each row."""

import numpy as np

from autoresearch.backends.cpu_c import c_function

SOURCE = r"""
#include <math.h>
#include <stdint.h>

void softmax(float *x, float *y, int64_t rows, int64_t cols) {
    for (int64_t row = 0; row < rows; row++, x += cols, y += cols) {
        float top = -INFINITY;
        for (int64_t j = 0; j < cols; j++) top = x[j] > top ? x[j] : top;
        double total = 0;
        for (int64_t j = 0; j < cols; j++) total += y[j] = expf(x[j] - top);
        for (int64_t j = 0; j < cols; j++) y[j] *= (float)(1 / total);
    }
}
"""


def run(x):
    rows, cols = x.shape
    y = np.empty_like(x)
    c_function(SOURCE, "softmax")(x, y, rows, cols)
    return y
