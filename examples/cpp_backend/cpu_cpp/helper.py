# best.py holds this file in place of its import, so it imports only the standard library.
import ctypes
import functools
import subprocess
import tempfile


def build_cpp(source, defines, path):
    macros = [f"-D{name}={value}" for name, value in defines.items()]
    command = ["c++", "-std=c++17", "-O3", "-shared", "-fPIC", *macros, "-o", path, "-xc++", "-"]
    built = subprocess.run(command, input=source, capture_output=True, text=True)
    if built.returncode:
        raise RuntimeError(built.stderr)


@functools.cache
def cpp_function(source, name, **defines):
    """The `extern "C"` function `name`. It takes arrays as pointers, and ints as `int64_t`."""
    with tempfile.TemporaryDirectory() as folder:
        build_cpp(source, defines, f"{folder}/kernel.so")
        function = ctypes.CDLL(f"{folder}/kernel.so")[name]
    return lambda *given: function(
        *(ctypes.c_int64(each) if isinstance(each, int) else each.ctypes for each in given)
    )
