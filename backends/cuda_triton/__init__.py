"""Triton, Gluon and CUDA C++ kernels under torch. Kernels import `cuda_kernel` from here."""

from .helper import cuda_kernel

__all__ = ["cuda_kernel"]
