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
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0].cpu()
        usual = _device.CURRENT_DEVICE if func in _device._device_constructors() else None
        if is_card(kwargs.get("device") or usual):
            kwargs["device"] = "cpu"
        if func is torch.Tensor.to:
            args = ["cpu" if is_card(each) else each for each in args]
        return func(*args, **kwargs)


def is_card(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")
