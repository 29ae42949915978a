"""llama.cpp's ggml: as a baseline, and as a place to export kernels to. None of it is held here."""

NAME = "ggml"
"""Of the baseline."""
TASK = "quant_matmul"
LOG, OFF = "GGML_AUTORESEARCH_LOG", "GGML_AUTORESEARCH_OFF"
"""The variables that an exported file reads."""
FOLDER = "AUTORESEARCH_GGML"
"""The variable that takes `backend.ggml` to the workers."""
