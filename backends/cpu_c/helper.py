import ctypes
import functools
import os
import pathlib
import platform
import shlex
import subprocess
import tempfile
import typing


def build_c(source: str, defines: dict[str, object], path: str) -> None:
    """Compile `source` for this processor into the shared library `path`."""
    native = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
    macros = [f"-D{name}={int(v) if isinstance(v, bool) else v}" for name, v in defines.items()]
    flags = ["-O3", native, "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC", *macros]
    flags += ["-Werror=implicit-function-declaration", "-o", path]
    command = [*shlex.split(os.environ.get("CC") or "cc"), *flags, "kernel.c", "-lm"]
    with tempfile.TemporaryDirectory() as folder:  # From a file, errors quote their lines.
        pathlib.Path(folder, "kernel.c").write_text(source, encoding="utf-8")
        built = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    if built.returncode:
        raise RuntimeError(f"the C compiler failed:\n{built.stderr.decode(errors='replace')}")


def c_argument(value: typing.Any) -> object:
    if hasattr(value, "ctypes"):
        return ctypes.c_void_p(value.ctypes.data)
    if isinstance(value, float):
        return ctypes.c_double(value)
    return None if value is None else ctypes.c_int64(value)


@functools.cache
def c_function(source: str, name: str, **defines: object) -> typing.Callable[..., None]:
    """The C function `name` of `source`, compiled with `defines` as macros.

    It takes an array as a pointer, None as NULL, an int as `int64_t` and a float as `double`.
    """
    with tempfile.TemporaryDirectory() as folder:
        build_c(source, defines, f"{folder}/kernel.so")
        function = ctypes.CDLL(f"{folder}/kernel.so")[name]
    function.restype = None
    return lambda *arguments: function(*map(c_argument, arguments))
