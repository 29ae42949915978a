"""Runs code that asks for a card on the host instead."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device


class OnHost(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        usual = _device.CURRENT_DEVICE if func in _device._device_constructors() else None
        return call_on("cpu", func, args, kwargs, usual)


def call_on(
    device: str, func: Callable[..., Any], args: Any, kwargs: Any, usual: object = None
) -> Any:
    """Calls `func` with `device` in a card's place. `usual` is its device if it names none."""
    kwargs = dict(kwargs or {})
    if func is torch.Tensor.cuda:
        return args[0].to(device)
    if _is_card(kwargs.get("device") or usual):
        kwargs["device"] = device
    if func is torch.Tensor.to:
        args = [device if _is_card(each) else each for each in args]
    return func(*args, **kwargs)


def _is_card(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")
