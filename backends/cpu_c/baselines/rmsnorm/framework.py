"""NumPy"""

import numpy as np


def run(x, weight, eps):
    y = x * (1 / np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + eps))
    y *= weight
    return y
