"""NumPy"""

import numpy as np


def run(a, b, bias=None, *, layout):
    c = np.matmul(a, b.T if layout == "linear" else b)
    if bias is not None:
        c += bias
    return c
