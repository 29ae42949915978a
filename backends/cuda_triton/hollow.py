"""Library calls that only shape their results, for a worker that compiles at the card's sizes."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .dispatch_mode import DispatchMode
from .watch import computes


class HollowLibrary(DispatchMode):
    """A convolution that takes the card milliseconds would take the host minutes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        returns = func._schema.returns
        if not computes(func) or not any("Tensor" in str(each.type) for each in returns):
            return func(*args, **kwargs)
        if any(each.alias_info for each in returns):  # It writes in place, or to `out`.
            return kwargs.get("out", args[0]) if len(returns) == 1 else func(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, lambda x: _blank(x, "meta"), (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        return tree_map_only(torch.Tensor, lambda x: _blank(x, "cpu"), func(*args, **kwargs))


def _blank(like: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
