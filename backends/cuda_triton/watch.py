"""Sees every torch operation of a call: guards allocations, allows views, reports the rest."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from autoresearch.backend import Ledger

from .arrays import tensor_over
from .dispatch_mode import DispatchMode

_EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# The `empty` that each corresponds to, and its value; None if that is the last argument.
_FILLED = {
    f"{prefix}{name}{suffix}": (f"{prefix}empty{suffix}", value)
    for name, value in {"zeros": 0, "ones": 1, "full": None}.items()
    for prefix, suffix in (("", ""), ("", "_like"), ("new_", ""))
}
_FILLS = {"fill_", "zero_"}
_HARMLESS = {"_unsafe_view", "lift_fresh", "record_stream", "scalar_tensor"}
_READS = {"_local_scalar_dense", "equal", "is_nonzero"}
# These hand the values to Python or NumPy without any operation being dispatched.
_ESCAPES = {"numpy", "tolist", "__array__", "__dlpack__", "apply_", "map_"}

Bracket: TypeAlias = Callable[[], AbstractContextManager[object]]
"""Is entered around each library call of a timed call."""


def computes(func: Any) -> bool:
    """Whether an operation of torch's does more than take a view."""
    harmless = func.overloadpacket.__name__ in _HARMLESS
    return not (func.is_view or torch.Tag.inplace_view in func.tags or harmless)


class Operations(DispatchMode):
    def __init__(self, ledger: Ledger, device_type: str, timed: Bracket | None = None) -> None:
        super().__init__()
        self._ledger = ledger
        self._device_type = device_type
        self._timed = timed
        self.fills = 0
        """Launches that torch has made for fills."""
        self.allocations: list[torch.Tensor] = []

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
        if not computes(func):
            return func(*args, **kwargs)
        if name in _READS and args[0].device.type == self._device_type:
            self._ledger.refuse(f"torch's {name}")
        self._ledger.delegate(f"torch's {name}")
        with (self._timed or contextlib.nullcontext)():
            result = func(*args, **kwargs)
        if any(each.alias_info for each in func._schema.returns):
            return result
        return tree_map_only(torch.Tensor, self._adopted, result)

    def _adopted(self, made: torch.Tensor) -> torch.Tensor:
        """The library's result between guard bands, since a kernel may go on to write in it."""
        if self._timed:  # A copy would be timed too.
            self._ledger.vouch(made.nbytes)
            return made
        guarded = self._guarded(made)
        return made if guarded is made else guarded.copy_(made)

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
def watching(
    ledger: Ledger, device_type: str, timed: Bracket | None = None
) -> Iterator[Operations]:
    with _Escapes(ledger), Operations(ledger, device_type, timed) as operations:
        yield operations
