"""Sees every torch operation of a call: guards allocations, allows views, refuses the rest."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from autoresearch.backend import Ledger

from .arrays import tensor_over

_EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# The `empty` that each corresponds to, and its value; None if that is the last argument.
_FILLED = {
    f"{prefix}{name}{suffix}": (f"{prefix}empty{suffix}", value)
    for name, value in {"zeros": 0, "ones": 1, "full": None}.items()
    for prefix, suffix in (("", ""), ("", "_like"), ("new_", ""))
}
_FILLS = {"fill_", "zero_"}
_HARMLESS = {"_unsafe_view", "lift_fresh", "record_stream", "scalar_tensor"}
# These hand the values to Python or NumPy without any operation being dispatched.
_ESCAPES = {"numpy", "tolist", "__array__", "__dlpack__", "apply_", "map_"}


class Operations(TorchDispatchMode):
    def __init__(self, ledger: Ledger, device_type: str) -> None:
        super().__init__()
        self._ledger = ledger
        self._device_type = device_type
        self.fills = 0
        """Launches that torch has made for fills."""
        self.allocations: list[torch.Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in _EMPTY:
            return self._guarded(func(*args, **kwargs))
        if name in _FILLED:
            twin, value = _FILLED[name]
            if value is None:
                *args, value = args
            if name == "full" and kwargs.get("dtype") is None:
                kwargs = kwargs | {"dtype": torch.tensor(value).dtype}
            tensor = self._guarded(getattr(torch.ops.aten, twin)(*args, **kwargs))
            return self._counted(tensor.fill_(value))
        if name in _FILLS:
            return self._counted(func(*args, **kwargs))
        if not (func.is_view or torch.Tag.inplace_view in func.tags or name in _HARMLESS):
            self._ledger.refuse(f"torch's {name}")
        return func(*args, **kwargs)

    def _guarded(self, plain: torch.Tensor) -> torch.Tensor:
        if plain.device.type != self._device_type or not plain.numel():
            return plain
        raw = self._ledger.allocate(plain.untyped_storage().nbytes())
        self.allocations.append(raw)
        return tensor_over(raw, plain.dtype, plain.shape, plain.stride())

    def _counted(self, filled: torch.Tensor) -> torch.Tensor:
        self.fills += 1 + 4 * (filled.nbytes >> 31)  # torch splits what 32 bits cannot index.
        return filled


class _Escapes(TorchFunctionMode):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in _ESCAPES:
            self._ledger.refuse(f"Tensor.{name}")
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def watching(ledger: Ledger, device_type: str) -> Iterator[Operations]:
    with _Escapes(ledger), Operations(ledger, device_type) as operations:
        yield operations
