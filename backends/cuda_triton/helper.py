import ctypes
import functools
import math
import re
import struct
import threading
import typing

_CUDA_PREAMBLE = """#include <cuda_fp16.h>
#include <cuda_bf16.h>
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long long int64_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t;
typedef unsigned long long uint64_t; typedef unsigned long long uintptr_t;
struct alignas(64) TensorMap { unsigned char opaque[128]; };
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif
"""
# For each of torch's types, its name in C++ and its number in a tensor map.
_CUDA_TYPES = {
    "torch.uint8": ("uint8_t", 0),
    "torch.int8": ("int8_t", 0),
    "torch.int32": ("int", 3),
    "torch.int64": ("long long", 5),
    "torch.float16": ("__half", 6),
    "torch.float32": ("float", 7),
    "torch.bfloat16": ("__nv_bfloat16", 9),
}
_CUDA_SWIZZLES = (0, 32, 64, 128)
# For each of PTX's types of parameter, its code in `struct`.
_CUDA_CODES = {"8": "b", "16": "h", "32": "i", "64": "q", "f32": "f", "f64": "d"}
# A CUlaunchConfig and two CUlaunchAttributes: the cluster's shape (4), and overlap (6).
_CUDA_CONFIG = struct.Struct("7I2PI4x" + "i4x3I52x" + "i4xi60x")


class CudaCompileError(RuntimeError):
    pass


class CudaBinary(typing.NamedTuple):
    cubin: bytes
    ptx: str
    log: str


def compile_cuda(source: str, macros: dict[str, object], capability: int) -> CudaBinary:
    """Compile with NVRTC for a card of that capability, such as 90. It need not be present."""
    from cuda.bindings import nvrtc
    from cuda.pathfinder import find_nvidia_header_directory

    defines = "".join(f"#define {name} {_cuda_literal(value)}\n" for name, value in macros.items())
    text = f'{_CUDA_PREAMBLE}{defines}#line 1 "kernel.cu"\n{source}\n'
    options = [f"-arch=sm_{capability}{'a' * (capability >= 90)}", "-std=c++20", "-default-device"]
    folders = {find_nvidia_header_directory(name) for name in ("cudart", "cccl")}
    options += [f"-I{folder}" for folder in folders if folder]
    program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])[1]

    def fetch(size: typing.Any, read: typing.Any) -> bytes:
        buffer = bytearray(size(program)[1])
        read(program, buffer)
        return bytes(buffer)

    try:
        failed = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])[0]
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        said = log.decode(errors="replace").strip("\0\n")
        if failed:
            raise CudaCompileError(f"NVRTC failed:\n{said}")
        ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode(errors="replace")
        return CudaBinary(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), ptx, said)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _cuda_literal(value: object) -> str:
    if isinstance(value, bool | float):
        return str(int(value)) if isinstance(value, bool) else f"{value}f"
    return _CUDA_TYPES.get(str(value), (str(value),))[0]


@functools.cache
def _cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def cuda_call(function: str, *arguments: object) -> None:
    if code := getattr(_cuda_driver(), function)(*arguments):
        words = ctypes.c_char_p(b"unknown error")
        _cuda_driver().cuGetErrorString(code, ctypes.byref(words))
        raise RuntimeError(f"CUDA error {code} in {function}: {(words.value or b'').decode()}")


@functools.cache
def _cuda_context(device: int) -> ctypes.c_void_p:
    """The one that torch uses. A thread in which torch has launched nothing has none current."""
    context = ctypes.c_void_p()
    cuda_call("cuInit", 0)
    cuda_call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def _cuda_triple(size: typing.Any) -> tuple[int, ...]:
    return (size, 1, 1) if isinstance(size, int) else (*size, 1, 1)[: max(3, len(size))]


class _CudaFunction:
    """A kernel as compiled for one card, with room for the arguments of a launch."""

    def __init__(self, source: str, name: str, macros: dict[str, object], device: int) -> None:
        import torch

        major, minor = torch.cuda.get_device_capability(device)
        self.name, self.device, self.capability = name, device, 10 * major + minor
        self.binary = compile_cuda(source, macros, self.capability)
        entry = re.search(rf"\.entry {re.escape(name)}\((.*?)\)(.*?)\{{", self.binary.ptx, re.S)
        if not entry:
            raise CudaCompileError(f'the source has no `extern "C" __global__ void {name}(...)`')
        self.directives = entry[2]
        found = re.findall(r"\.param (?:\.align \d+ )?\.[usb]?(\w+)[^,\[]*(?:\[(\d+)\])?", entry[1])
        self.codes = [f"{size}s" if size else _CUDA_CODES[kind] for kind, size in found]
        self.layout = struct.Struct("".join(self.codes))
        self.values = ctypes.create_string_buffer(self.layout.size)
        start = ctypes.addressof(self.values)
        self.pointers = (ctypes.c_void_p * len(self.codes))()
        for place, code in enumerate(self.codes):
            end = struct.calcsize("".join(self.codes[: place + 1]))
            self.pointers[place] = start + end - struct.calcsize(code)
        self.config = ctypes.create_string_buffer(_CUDA_CONFIG.size)
        self.handle = ctypes.c_void_p()
        self.most_shared = 0
        self.lock = threading.Lock()
        self.tensor_type = torch.Tensor

    def pack(self, arguments: tuple[typing.Any, ...]) -> None:
        if len(arguments) != len(self.codes):
            counts = f"{len(self.codes)} arguments after the grid and the block"
            raise TypeError(f"{self.name} takes {counts}, and was given {len(arguments)}")
        values = list(arguments)
        for place, value in enumerate(arguments):
            if value is None:
                values[place] = 0
            elif isinstance(value, self.tensor_type):
                if value.get_device() != self.device:
                    where = f"is on {value.device}, and the current device is cuda:{self.device}"
                    raise ValueError(f"argument {place + 1} of {self.name} {where}")
                values[place] = value.data_ptr() if self.codes[place] == "q" else None
        try:
            self.layout.pack_into(self.values, 0, *values)
        except struct.error:
            for place, (code, value) in enumerate(zip(self.codes, values, strict=True)):
                try:
                    struct.pack(code, value)
                except struct.error as error:
                    kind = type(arguments[place]).__name__
                    what = f"argument {place + 1} of {self.name} ({kind})"
                    raise TypeError(f"{what} does not fit its parameter: {error}") from None

    def load(self) -> None:
        cuda_call("cuCtxSetCurrent", _cuda_context(self.device))
        if not self.handle:
            module, name = ctypes.c_void_p(), self.name.encode()
            cuda_call("cuModuleLoadData", ctypes.byref(module), self.binary.cubin)
            cuda_call("cuModuleGetFunction", ctypes.byref(self.handle), module, name)

    def launch(
        self,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        shared: int,
        cluster: tuple[int, ...],
        overlap: bool,
    ) -> None:
        import torch

        self.load()
        if shared > self.most_shared:  # 8 is the limit on dynamic shared memory.
            cuda_call("cuFuncSetAttribute", self.handle, 8, shared)
            self.most_shared = shared
        blocks = math.prod(cluster)
        if blocks > 8:  # 14 allows clusters larger than every card can hold.
            cuda_call("cuFuncSetAttribute", self.handle, 14, 1)
        stream = torch._C._cuda_getCurrentRawStream(self.device)
        # Of the two attributes, point to those that apply.
        first = ctypes.addressof(self.config) + 56 + 72 * (blocks == 1)
        head = (*grid, *block, shared, stream, first, (blocks != 1) + overlap)
        _CUDA_CONFIG.pack_into(self.config, 0, *head, 4, *cluster, 6, 1)
        cuda_call("cuLaunchKernelEx", self.config, self.handle, self.pointers, None)


@functools.lru_cache(4096)
def _cuda_tensor_map(
    device: int,
    address: int,
    dtype: typing.Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle: int,
) -> bytes:
    size, rank = dtype.itemsize, len(shape)
    # The step along an axis of one element is never taken, but the driver still checks it.
    steps = [s * size if n > 1 else 16 for n, s in zip(shape[:-1], strides, strict=False)]
    needs = {
        "one to five axes, and a box with as many": 1 <= rank == len(box) <= 5,
        "a contiguous last axis": strides[-1:] == (1,) or shape[-1:] == (1,),
        "an address and strides that are multiples of 16 bytes": math.gcd(address, *steps, 16) > 8,
        "a box whose sides are from 1 to 256": all(1 <= side <= 256 for side in box),
        "a swizzle of 0, 32, 64 or 128 bytes": swizzle in _CUDA_SWIZZLES,
        "a box whose rows are multiples of 16 bytes, and no wider than its swizzle": all(
            side * size % 16 == 0 and side * size <= (swizzle or math.inf) for side in box[-1:]
        ),
    }
    for need, met in needs.items():
        if not met:
            given = f"shape {tuple(shape)}, strides {strides}, {dtype}, box {box}"
            raise ValueError(f"a tensor map needs {need}; this has {given}, swizzle {swizzle}")
    room = ctypes.create_string_buffer(256)
    start = ctypes.addressof(room) + -ctypes.addressof(room) % 128
    wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    cuda_call("cuCtxSetCurrent", _cuda_context(device))
    cuda_call(
        "cuTensorMapEncodeTiled",
        *(ctypes.c_void_p(start), _CUDA_TYPES[str(dtype)][1], rank, ctypes.c_void_p(address)),
        *(wide(*shape[::-1]), wide(*steps[::-1]), narrow(*box[::-1]), narrow(*[1] * rank)),
        # No interleaving; the swizzle; L2 fetches 128 bytes at once; zeros beyond the edges.
        *(0, _CUDA_SWIZZLES.index(swizzle), 2, 0),
    )
    return ctypes.string_at(start, 128)


class CudaKernel:
    def __init__(self, source: str, name: str, macros: dict[str, object]) -> None:
        import torch

        self._current_device = torch.cuda.current_device
        self._on = functools.cache(functools.partial(_CudaFunction, source, name, macros))

    def __call__(
        self,
        grid: int | tuple[int, ...],
        block: int | tuple[int, ...],
        *arguments: object,
        shared: int = 0,
        cluster: int | tuple[int, ...] = 1,
        overlap: bool = False,
    ) -> None:
        """Launch on torch's current stream, with `shared` bytes of dynamic shared memory.

        A tensor is passed as a pointer and None as null; a number takes its parameter's type.
        With `overlap`, from capability 90, it may start before the kernel ahead of it ends, and
        must execute `griddepcontrol.wait` before it touches global memory.
        """
        function = self._on(self._current_device())
        grid, block, cluster = _cuda_triple(grid), _cuda_triple(block), _cuda_triple(cluster)
        if len(grid + block + cluster) != 9 or min(grid + block + cluster) < 1 or shared < 0:
            sizes = f"grid {grid}, block {block}, cluster {cluster}, shared {shared}"
            raise ValueError(f"a launch needs one to three positive sizes for each: {sizes}")
        overlap = bool(overlap) and function.capability >= 90
        with function.lock:
            function.pack(arguments)
            function.launch(grid, block, shared, cluster, overlap)

    @staticmethod
    def tensor_map(tensor: typing.Any, box: typing.Sequence[int], swizzle: int = 128) -> bytes:
        """The argument for a `const __grid_constant__ TensorMap`. `box` is in torch's order."""
        place = tensor.get_device(), tensor.data_ptr(), tensor.dtype
        return _cuda_tensor_map(*place, tensor.shape, tensor.stride(), tuple(box), swizzle)


@functools.lru_cache(maxsize=None, typed=True)
def cuda_kernel(source: str, name: str, /, **macros: object) -> CudaKernel:
    """The `extern "C" __global__` function `name` of `source`, with keywords as macros."""
    return CudaKernel(source, name, macros)
