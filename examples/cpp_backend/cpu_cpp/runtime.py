"""The child processes' side. cpu_c's compiler and runtime take any language that C can call."""

from autoresearch.backends.cpu_c.runtime import CRuntime, Language

from .helper import build_cpp

CPP = Language(module="cpu_cpp", function="cpp_function", build=build_cpp)


def open_rig(device):
    """For the test and the benchmark of an exported package."""
    return CRuntime(CPP), True
