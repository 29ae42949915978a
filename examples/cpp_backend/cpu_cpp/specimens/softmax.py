"""A plain, correct softmax, for the contract tests and for the specimens to edit."""

import numpy as np
from cpu_cpp import cpp_function

SOURCE = r"""
extern "C" void softmax(const float* x, float* y, long rows, long cols) {
    for (; rows--; x += cols, y += cols) {
        float top = x[0];
        double total = 0;
        for (long j = 0; j < cols; j++) top = __builtin_fmaxf(top, x[j]);
        for (long j = 0; j < cols; j++) total += y[j] = __builtin_expf(x[j] - top);
        for (long j = 0; j < cols; j++) y[j] /= total;
    }
}
"""


def run(x):
    y = np.empty_like(x)
    cpp_function(SOURCE, "softmax")(x, y, *x.shape)
    return y
