"""Notices any change to a module, which a CUDA graph would go on ignoring."""

import itertools
from typing import Any

import torch

from .loading import is_transformers

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_LIBRARIES = ("torch", "transformers")


class Snapshot:
    """Of every attribute of every submodule, and of where each weight lies, but not its values."""

    def __init__(self, model: Any) -> None:
        modules = list(model.modules())
        self._live: list[dict[Any, Any]] = [
            table
            for module in modules
            for table in (vars(module), module._parameters, module._buffers, module._modules)
        ]
        self._live += [vars(module.config) for module in modules if is_transformers(module)]
        owners = [(module, "") for module in modules] + [(torch.nn.modules.module, "_global")]
        hooks = [getattr(owner, prefix + name) for owner, prefix in owners for name in _HOOKS]
        self._live += hooks
        self._copies = [dict(table) for table in self._live]
        self.weights: list[torch.Tensor] = [*itertools.chain(model.parameters(), model.buffers())]
        self._places = self._addresses()
        self.training = any(module.training for module in modules)
        self.hooked = any(_is_users(hook) for table in hooks for hook in table.values())
        """A replay would skip the hook's Python."""

    def holds(self) -> bool:
        try:
            return self._live == self._copies and self._addresses() == self._places
        except (RuntimeError, ValueError):  # An array was replaced, and then compared by value.
            return False

    def _addresses(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, self.weights))


def _is_users(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).partition(".")[0] not in _LIBRARIES
