"""Several running maxima and sums a row, so that none waits for the one before."""

import numpy as np
from cpu_cpp import cpp_function

SPACE = {"lanes": [8, 4, 16]}
SOURCE = r"""
#include <cstdint>

template <class T, class Step> T fold(const float* x, int64_t count, T start, Step step) {
    T lanes[LANES], all = start;
    for (T& lane : lanes) lane = start;
    int64_t j = 0;
    for (; j + LANES <= count; j += LANES)
        for (int i = 0; i < LANES; i++) lanes[i] = step(lanes[i], x[j + i]);
    for (; j < count; j++) all = step(all, x[j]);
    for (T lane : lanes) all = step(all, lane);
    return all;
}

extern "C" void softmax(const float* x, float* y, int64_t rows, int64_t cols) {
    for (int64_t row = 0; row < rows; row++, x += cols, y += cols) {
        float top = fold(x, cols, x[0], [](float a, float b) { return a > b ? a : b; });
        for (int64_t j = 0; j < cols; j++) y[j] = __builtin_expf(x[j] - top);
        float scale = 1 / fold(y, cols, 0.0, [](double a, double b) { return a + b; });
        for (int64_t j = 0; j < cols; j++) y[j] *= scale;
    }
}
"""


def run(x, lanes):
    y = np.empty_like(x)
    cpp_function(SOURCE, "softmax", LANES=lanes)(x, y, *x.shape)
    return y
