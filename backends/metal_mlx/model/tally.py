"""Notes MLX's own operations as they are called. It changes MLX meanwhile: for a child process."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import mlx.core as mx

from .choice import Run
from .modules import arrays_in
from .witness import Witness

_FREE = """array asarray as_strided atleast_1d atleast_2d atleast_3d broadcast_to depends eval
    async_eval expand_dims flatten matrix_transpose moveaxis permute_dims reshape slice split
    squeeze stop_gradient swapaxes transpose unflatten view""".split()
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor".split()
_METHODS = [
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")),
    *(f"__{name}__" for name in "neg lt le gt ge getitem setitem".split()),
    *(name for name in vars(mx.array) if not name.startswith("_")),
]
_WORDS = {"getitem": "lookups", "setitem": "writes into arrays"}
_GATHERS = ("getitem", "take", "take_along_axis")
_PRODUCTS = ("matmul", "addmm", "quantized_matmul", "gather_mm", "gather_qmm")


@dataclass(frozen=True)
class Noted:
    name: str
    bytes: float
    flops: float
    witness: Witness | None


class Tally:
    def __init__(self) -> None:
        self.noted: list[Noted] = []
        self._is_paused = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        owners = [
            (mx, "mx.", vars(mx)),
            (mx.fast, "mx.fast.", vars(mx.fast)),
            (mx.array, "", _METHODS),
        ]
        with contextlib.ExitStack() as stack:
            for owner, prefix, names in owners:
                for name in [name for name in names if name not in _FREE]:
                    function = vars(owner).get(name)
                    if type(function).__name__ in ("nb_func", "nb_method"):
                        noting = self._noting(function, prefix, name.strip("_"))
                        stack.enter_context(mock.patch.object(owner, name, noting))
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _noting(self, function: Any, prefix: str, name: str) -> Run:
        def call(*arguments: Any, **keywords: Any) -> Any:
            result = function(*arguments, **keywords)
            given = arrays_in([arguments, keywords])
            if self._is_paused or not given or _is_view(name, given, result):
                return result
            if name == "setitem":
                self.noted.append(Noted(_WORDS[name], 2 * given[-1].nbytes, 0, None))
            elif isinstance(result, mx.array):
                witness = None if result is given[0] else Witness()  # None if it works in place.
                what = _WORDS.get(name, prefix + name)
                self.noted.append(Noted(what, *_cost(name, given, result), witness))
                return witness.on(result) if witness else result
            return result

        return call


def _is_view(name: str, given: list[mx.array], result: Any) -> bool:
    if name == "astype":
        return bool(result.dtype == given[0].dtype)
    return name == "getitem" and len(given) == 1


def _cost(name: str, given: list[mx.array], result: mx.array) -> tuple[float, float]:
    """Bytes and FLOPs, roughly."""
    if name in _GATHERS:
        return 2 * result.nbytes, 0
    moved, flops = [float(x.nbytes) for x in (*given, result)], 0.0
    if name in _PRODUCTS:
        flops = 2 * result.size * given[name == "addmm"].shape[-1]
    if name.startswith("gather_"):  # Only the experts that are chosen are read.
        chosen = math.prod(result.shape[:-2]) / math.prod(given[1].shape[:-2])
        moved[1:-1] = [size * min(chosen, 1) for size in moved[1:-1]]
    if name == "scaled_dot_product_attention" and len(given) > 2:
        flops = 4 * given[0].size * given[1].shape[-2]
    return sum(moved), flops
