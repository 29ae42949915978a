"""Runs a model at a higher precision, widening each weight only while it is used."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_CASTS = (torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.float)


@contextlib.contextmanager
def widened(dtype: torch.dtype) -> Iterator[None]:
    """For a model whose weights are of `dtype`."""
    # cuDNN's float32 convolutions are by default no more exact than float16.
    with torch.backends.cudnn.flags(enabled=False), _Widened(dtype):
        yield


def _single(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.float64 else tensor


class _Widened(TorchFunctionMode):
    """Every float that a call takes or makes is wide, even where the model asks for another."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._wide = torch.float32 if dtype.itemsize < 4 else torch.float64

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _CASTS:
            return args[0].to(self._wide)
        if getattr(func, "__name__", "") == "__get__":  # Such as `.shape`, which needs no copy.
            found = func(*args)
            # An LSTM, for one, compares its input's dtype with its weights'.
            return self._widen(found) if isinstance(found, torch.dtype) else found
        args, kwargs = pytree.tree_map(self._widen, (args, kwargs or {}))
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if "Double" not in str(error):
                raise
            # A few operations, such as the experts' grouped product, go no wider than float32.
            args, kwargs = pytree.tree_map_only(torch.Tensor, _single, (args, kwargs))
            result = func(*args, **kwargs)
        # What `torch.zeros` makes must be wide before anything is written into it.
        return self._widen(result) if isinstance(result, torch.Tensor) else result

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and self._is_narrow(value):
            return self._wide
        if isinstance(value, torch.Tensor) and self._is_narrow(value.dtype):
            return value.to(self._wide)
        return value

    def _is_narrow(self, dtype: torch.dtype) -> bool:
        return dtype.is_floating_point and dtype.itemsize < self._wide.itemsize
