"""C kernels on one core of the host. Kernels import `c_function` from here."""

from .helper import c_function

__all__ = ["c_function"]
