import concurrent.futures
import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import pathlib
import re
import shutil
import subprocess
import sysconfig
import typing

# This stands in for torch's `load_inline`. Code written for that launches on the default stream,
# which a CUDA graph does not record, so the linker sends each launch through these functions.
_INLINE_SHIM = """
#include <cuda_runtime_api.h>
static thread_local cudaStream_t current;
static thread_local int launches, dry;
extern "C" {
unsigned __real___cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t);
cudaError_t __real_cudaMemsetAsync(void*, int, size_t, cudaStream_t);
unsigned __wrap___cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t) {
    ++launches;
    return dry ? 1 : __real___cudaPushCallConfiguration(grid, block, shared, current);
}
cudaError_t __wrap_cudaMemsetAsync(void* start, int value, size_t size, cudaStream_t) {
    return dry ? cudaSuccess : __real_cudaMemsetAsync(start, value, size, current);
}
cudaError_t __wrap_cudaMemset(void* start, int value, size_t size) {
    return __wrap_cudaMemsetAsync(start, value, size, current);
}
// On one stream there is nothing to wait for.
cudaError_t __wrap_cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t __wrap_cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
void inline_begin(cudaStream_t stream, int skip) { current = stream, dry = skip, launches = 0; }
int inline_launches() { return launches; }
const char* inline_error() {
    cudaError_t error = cudaGetLastError();
    return error ? cudaGetErrorString(error) : nullptr;
}
}
"""
_INLINE_WRAPPED = re.findall(r"__wrap_(\w+)\(.*\{", _INLINE_SHIM)
_INLINE_HARMLESS = re.compile(
    r"__cuda\w+|cuda(LaunchKernel|(Get|PeekAt)LastError|GetError\w+|GetDevice\w*|DeviceGetAttribute"
    r"|Func[GS]et\w+|Occupancy\w+)"
)
_INLINE_CUDA_FLAGS = (  # As torch has them.
    "--expt-relaxed-constexpr",
    *(f"-D__CUDA_NO_{name}_OPERATORS__" for name in ("HALF", "HALF2")),
    *(f"-D__CUDA_NO_{name}_CONVERSIONS__" for name in ("HALF", "BFLOAT16")),
)
_InlineSources: typing.TypeAlias = str | typing.Sequence[str] | None


class InlineCompileError(RuntimeError):
    pass


class InlineRefusedError(RuntimeError):
    pass


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc"] * bool(home) + ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, places)), None)


def _inline_command(folder: pathlib.Path, *words: str) -> str:
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InlineCompileError(f"{words[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def _inline_build(folder: pathlib.Path, units: dict[str, tuple[str, list[str]]]) -> None:
    """Make `built.so` from source files, each given by name with its text and flags."""
    import torch

    if (nvcc := find_nvcc()) is None:
        raise InlineCompileError("load_inline needs nvcc: install the CUDA toolkit")
    root = pathlib.Path(torch.__file__).parent
    headers = [root / "include", root / "include/torch/csrc/api/include"]
    common = [nvcc, "-c", "-std=c++20", "-Xcompiler=-fPIC", "-w", *(f"-I{h}" for h in headers)]
    common.append(f"-I{sysconfig.get_path('include')}")

    def compile_unit(name: str) -> str:
        (folder / name).write_text(units[name][0], encoding="utf-8")
        _inline_command(folder, *common, *units[name][1], name, "-o", f"{name}.o")
        return f"{name}.o"

    with concurrent.futures.ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_unit, units))
    needed = set(re.findall(r" U (_*cu\w+)", _inline_command(folder, "nm", "-u", *objects)))
    needed -= {*_INLINE_WRAPPED}
    if unseen := sorted(name for name in needed if not _INLINE_HARMLESS.fullmatch(name)):
        raise InlineRefusedError(
            f"its C++ calls {', '.join(unseen)}: streams, memory and libraries of its own would "
            "hide work from the judge. Launch with <<<...>>>, and use torch:: for the rest"
        )
    libraries = ["c10", "torch_cpu", "torch", "torch_python"]
    libraries += ["c10_cuda", "torch_cuda"] * bool(torch.version.cuda)
    flags = [f"-Xlinker=--wrap={name}" for name in _INLINE_WRAPPED]
    flags += [f"-L{root / 'lib'}", *(f"-l{name}" for name in libraries)]
    _inline_command(folder, nvcc, "-shared", *objects, *flags, "-o", "draft.so")
    (folder / "draft.so").replace(folder / "built.so")


class InlineModule:
    def __init__(self, name: str, path: pathlib.Path) -> None:
        # pybind11 remembers modules by name, and two solutions often choose the same one.
        spec: typing.Any = importlib.util.spec_from_file_location(
            f"{path.parent.name}.{name}", path
        )
        self._module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._module)
        self._shim = ctypes.CDLL(str(path))
        self._shim.inline_begin.argtypes = [ctypes.c_void_p, ctypes.c_int]
        self._shim.inline_error.restype = ctypes.c_char_p

    def __getattr__(self, name: str) -> typing.Any:
        found = getattr(self._module, name)
        return functools.partial(self._call, found) if callable(found) else found

    def _call(self, function: typing.Any, *arguments: object, **keywords: object) -> object:
        import torch

        self._shim.inline_begin(torch._C._cuda_getCurrentRawStream(torch.cuda.current_device()), 0)
        result = function(*arguments, **keywords)
        if error := self._shim.inline_error():
            raise RuntimeError(f"CUDA error in {function.__name__}: {error.decode()}")
        return result


def _inline_text(headers: list[str], sources: _InlineSources) -> str:
    parts = [sources] if isinstance(sources, str) else sources or []
    return "\n".join([*(f"#include <{header}>" for header in headers), "#line 1", *parts, ""])


def load_inline(
    name: str,
    cpp_sources: _InlineSources = None,
    cuda_sources: _InlineSources = None,
    functions: _InlineSources | dict[str, str] = None,
    extra_cflags: typing.Sequence[str] | None = None,
    extra_cuda_cflags: typing.Sequence[str] | None = None,
    no_implicit_headers: bool = False,
    **_: object,
) -> InlineModule:
    """Builds for the current card, whatever the flags ask for, and links only with torch."""
    import torch

    implicit = not no_implicit_headers
    host = _inline_text(["torch/extension.h"] * implicit, cpp_sources)
    if functions is not None:
        host += "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {\n"
        for each in [functions] if isinstance(functions, str) else functions:
            host += f'm.def("{each}", torch::wrap_pybind_function({each}));\n'
        host += "}\n"
    device = _inline_text(["torch/types.h", "cuda.h", "cuda_runtime.h"] * implicit, cuda_sources)
    ours = r"(?<!\S)--?(std|arch|gpu-architecture|gencode|generate-code|code)[= ]\S+"
    host_flags, device_flags = (
        re.sub(ours, "", " ".join(flags or ())).split()
        for flags in (extra_cflags, extra_cuda_cflags)
    )
    major, minor = torch.cuda.get_device_capability()
    target = f"{major}{minor}{'a' * (major >= 9)}"
    device_flags += [f"-gencode=arch=compute_{target},code=sm_{target}", *_INLINE_CUDA_FLAGS]
    named = f"-DTORCH_EXTENSION_NAME={name}"
    units = {
        "main.cpp": (host, [named, *(f"-Xcompiler={flag}" for flag in host_flags)]),
        "cuda.cu": (device if cuda_sources else "", [named, *device_flags]),
        "shim.cpp": (_INLINE_SHIM, []),
    }
    versions = torch.__version__, sysconfig.get_config_var("SOABI")
    digest = hashlib.sha256(repr((units, versions)).encode()).hexdigest()[:32]
    cache = os.environ.get("TRITON_CACHE_DIR") or os.path.expanduser("~/.cache/torch_extensions")
    folder = pathlib.Path(cache, f"inline-{digest}")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built.so").exists():
            _inline_build(folder, units)
    return InlineModule(name, folder / "built.so")
