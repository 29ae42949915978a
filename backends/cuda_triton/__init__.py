"""Triton kernels on an NVIDIA card; without one, interpreted and compiled but not timed."""
