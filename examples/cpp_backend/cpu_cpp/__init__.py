"""C++ kernels on one core of the host. Kernels import `cpp_function` from here."""

from .helper import cpp_function

__all__ = ["cpp_function"]
