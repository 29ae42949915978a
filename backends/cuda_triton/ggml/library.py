"""A user's own build of ggml, called through its public C functions.

Three of its structures are touched. `ggml_init`'s parameters are assumed. In a tensor, two fields
are found by watching ggml fill them in, and of an event's two fields the first is checked.
"""

import ctypes
import functools
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from autoresearch.errors import UsageError

# Where llama.cpp's build, ggml's build and an installation put them.
_FOLDERS = [
    Path(build, inner)
    for build in (".", "build")
    for inner in (".", "bin", "lib", "lib64", "src", "src/ggml-{}", "ggml/src", "ggml/src/ggml-{}")
]
_F32 = 0
_GRAPH_NODES = 8
_PROBE_BYTES = 1024


class _Parameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


# What each returns, and then takes.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "init": (c_void_p, _Parameters),
    "tensor_overhead": (c_size_t,),
    "graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "type_name": (c_char_p, c_int),
    "row_size": (c_size_t, c_int, c_int64),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "get_data": (c_void_p, c_void_p),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_reg_dev_count": (c_size_t, c_void_p),
    "backend_reg_dev_get": (c_void_p, c_void_p, c_size_t),
    "backend_dev_init": (c_void_p, c_void_p, c_char_p),
    "backend_alloc_buffer": (c_void_p, c_void_p, c_size_t),
    "backend_buffer_get_base": (c_void_p, c_void_p),
    "backend_tensor_alloc": (None, c_void_p, c_void_p, c_void_p),
    "backend_graph_compute_async": (c_int, c_void_p, c_void_p),
    "backend_event_new": (c_void_p, c_void_p),
    "backend_event_record": (None, c_void_p, c_void_p),
    "backend_event_wait": (None, c_void_p, c_void_p),
}


def find(folder: Path, kind: str = "cuda") -> tuple[Path, Path]:
    """ggml's base library, and that of its backend `kind`."""

    def first(part: str) -> Path | None:
        places = (folder / str(inner).format(kind) for inner in _FOLDERS)
        files = (file for place in places for file in sorted(place.glob(f"libggml-{part}.so*")))
        return next(filter(Path.is_file, files), None)

    if not folder.is_dir():
        raise UsageError(f"backend.ggml={folder} is not a folder: name llama.cpp's build/bin")
    if (base := first("base")) is None:
        raise UsageError(
            f"backend.ggml={folder} holds no libggml-base.so: name the build/bin of a llama.cpp "
            "from 2025 or later, built with -DBUILD_SHARED_LIBS=ON"
        )
    if (backend := first(kind)) is None:
        raise UsageError(
            f"backend.ggml={folder} is a build without {kind.upper()}, as it holds no "
            f"libggml-{kind}.so: build it with -DGGML_{kind.upper()}=ON"
        )
    return base, backend


class Library:
    """Raises `UsageError` if it cannot be loaded, or is not understood."""

    def __init__(self, folder: Path, kind: str = "cuda") -> None:
        self._folder = folder
        try:
            # The second needs the first by name, and gets the one that is already loaded.
            self._base, backend = (ctypes.CDLL(str(path)) for path in find(folder, kind))
        except OSError as error:
            raise UsageError(f"backend.ggml={folder} cannot be loaded: {error}") from None
        self._c = {
            name: self._function(self._base, name, *types) for name, types in _FUNCTIONS.items()
        }
        registry = self._function(backend, f"backend_{kind}_reg", c_void_p)()
        if not (registry and self._c["backend_reg_dev_count"](registry)):
            raise UsageError(
                f"backend.ggml={folder} finds no device: is the driver too old for it?"
            )
        self._device = self._c["backend_reg_dev_get"](registry, 0)
        self._backend = self._c["backend_dev_init"](self._device, None)
        self._buffer = self._backend and self._c["backend_alloc_buffer"](
            self._backend, _PROBE_BYTES
        )
        if not self._buffer:
            raise UsageError(f"backend.ggml={folder} cannot open the device: is its memory full?")
        self._buffer_field, self._data_field = self._find_fields()
        self._product = functools.cache(self._new_product)

    @property
    def version(self) -> str:
        names = [name for name in ("version", "commit") if hasattr(self._base, f"ggml_{name}")]
        told = [self._function(self._base, name, c_char_p)() for name in names]
        return b" ".join(told).decode(errors="replace") or "unknown"

    def multiply(self, format: str, sizes: tuple[int, int, int], x: int, w: int, y: int) -> None:
        """Queue a product of sizes m, n and k, on float32 arrays and weights at these addresses."""
        graph, fields = self._product(format, *sizes)
        for field, address in zip(fields, (x, w, y), strict=True):
            field.value = address
        if status := self._c["backend_graph_compute_async"](self._backend, graph):
            raise RuntimeError(f"ggml failed to multiply, with status {status}")

    @functools.cached_property
    def event(self) -> c_void_p:
        """The device's own handle of the event that `record` and `wait` use."""
        device, handle = (c_void_p * 2).from_address(self._event)
        if device != self._device or not handle:
            raise self._foreign("its events are laid out otherwise")
        return c_void_p(handle)

    def record(self) -> None:
        self._c["backend_event_record"](self._event, self._backend)

    def wait(self) -> None:
        """Make ggml's stream wait."""
        self._c["backend_event_wait"](self._backend, self._event)

    @functools.cached_property
    def _event(self) -> int:
        if not (event := self._c["backend_event_new"](self._device)):
            raise UsageError(
                f"backend.ggml={self._folder} has no events, which timing it needs: build it "
                "without GGML_CUDA_NO_PEER_COPY"
            )
        return int(event)

    def _function(self, library: ctypes.CDLL, name: str, returns: Any, *takes: Any) -> Any:
        try:
            return ctypes.CFUNCTYPE(returns, *takes)((f"ggml_{name}", library))
        except AttributeError:
            raise self._foreign(f"it has no function ggml_{name}") from None

    def _context(self) -> int:
        size = 4 * self._c["tensor_overhead"]() + self._c["graph_overhead_custom"](_GRAPH_NODES, 0)
        return int(self._c["init"](_Parameters(size, None, True)))

    def _find_fields(self) -> tuple[int, int]:
        """ggml has no call that puts a tensor on memory of ours, so see where it notes its own."""
        tensor = self._c["new_tensor_2d"](self._context(), _F32, 1, 1)
        if not tensor or self._c["get_data"](tensor) or self._c["type_name"](_F32) != b"f32":
            raise self._foreign("its tensors are made otherwise")
        start, size = self._c["backend_buffer_get_base"](self._buffer), ctypes.sizeof(c_void_p)
        words = (c_void_p * (self._c["tensor_overhead"]() // size)).from_address(tensor)
        before = list(words)
        self._c["backend_tensor_alloc"](self._buffer, tensor, start)
        changed = [(word, size * at) for at, word in enumerate(words) if word != before[at]]
        if sorted(word or 0 for word, _ in changed) != sorted([self._buffer, start]):
            raise self._foreign("its tensors are laid out otherwise")
        return dict(changed)[self._buffer], dict(changed)[start]

    def _new_product(self, format: str, m: int, n: int, k: int) -> tuple[int, list[c_void_p]]:
        """Its graph, and the fields that take the addresses of x, w and y."""
        import gguf

        kind, context = gguf.GGMLQuantizationType[format.upper()], self._context()
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        named = self._c["type_name"](kind).decode(errors="replace").lower()
        if (named, self._c["row_size"](kind, weights)) != (format, size):
            raise self._foreign(f"its {format} is not GGUF's")
        x = self._c["new_tensor_2d"](context, _F32, k, m)
        w = self._c["new_tensor_2d"](context, kind, k, n)
        y = self._c["mul_mat"](context, w, x)
        graph = self._c["new_graph_custom"](context, _GRAPH_NODES, False)
        self._c["build_forward_expand"](graph, y)
        for tensor in (x, w, y):  # ggml asks a buffer only what kind of memory it is.
            c_void_p.from_address(tensor + self._buffer_field).value = self._buffer
        return graph, [c_void_p.from_address(each + self._data_field) for each in (x, w, y)]

    def _foreign(self, detail: str) -> UsageError:
        return UsageError(
            f"backend.ggml={self._folder} is of a version that is not understood ({detail}): "
            "use another, or leave the key out"
        )
