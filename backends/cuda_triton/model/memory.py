"""Whether a model's weights fit where it is to run."""

import itertools

import psutil
import torch

from autoresearch.errors import UsageError

_SHARE_FOR_WEIGHTS = 0.85
"""The rest is for activations, caches, graphs, and one weight at a time in the wider type."""


def weight_bytes(module: torch.nn.Module, *, besides: torch.device | None = None) -> int:
    weights = itertools.chain(module.parameters(), module.buffers())
    return sum(each.nbytes for each in weights if each.device != besides)


def require_room(module: torch.nn.Module, device: torch.device) -> None:
    """`module` may be on the meta device."""
    if device.type == "cuda":
        place, free = "the card", torch.cuda.mem_get_info(device)[0]
    else:
        place, free = "this machine", psutil.virtual_memory().available
    if (needed := weight_bytes(module, besides=device)) > _SHARE_FOR_WEIGHTS * free:
        raise UsageError(
            f"the model is too large for {place}: its weights take {needed / 1e9:,.1f} GB, and may "
            f"have {_SHARE_FOR_WEIGHTS:.0%} of the {free / 1e9:,.1f} GB that are free. Tune a copy "
            "of its config.json with fewer layers, and model.random_weights=true: its kernels "
            "serve the whole model too"
        )
