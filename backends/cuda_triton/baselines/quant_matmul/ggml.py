"""ggml"""

from autoresearch.backends.cuda_triton.ggml import baseline

INCUMBENT = True


def supports(case, params):
    return baseline.is_configured() and case.dtype == "float32"


def prepare_w(x, w, *, format):
    """ggml reads past the last row, and needs the zeros that follow a prepared input."""
    return w


def run(x, w, *, format):
    return baseline.bridge().multiply(x, w, format)
