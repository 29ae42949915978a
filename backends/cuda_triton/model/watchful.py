"""Notices changes to a module, which a CUDA graph would go on ignoring."""

import copy
import itertools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_LIBRARIES = ("torch", "transformers")
_TORCHS_OWN = vars(torch.nn.Module()).keys()
_DEEPEST, _LONGEST = 3, 1024
"""Of the lists, dicts and objects that are watched within an attribute. Each costs every call."""


class Snapshot:
    """Of every attribute of every submodule, and of where each weight lies, but not its values."""

    def __init__(self, model: Any) -> None:
        modules, seen = list(model.modules()), set[int]()
        self._live: list[Any] = [
            table
            for module in modules
            for table in (vars(module), module._parameters, module._buffers, module._modules)
        ]
        self._live += [
            table
            for module in modules
            for name, value in vars(module).items()
            if name not in _TORCHS_OWN
            for table in _tables(value, _DEEPEST, seen)
        ]
        owners = [(module, "") for module in modules] + [(torch.nn.modules.module, "_global")]
        hooks = [getattr(owner, prefix + name) for owner, prefix in owners for name in _HOOKS]
        self._live += hooks
        self._copies = list(map(copy.copy, self._live))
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


def _tables(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """The containers in `value` that can change, with an object's attributes as one."""
    if not depth or callable(value) or isinstance(value, torch.Tensor | ModuleType):
        return
    if not isinstance(table := value, dict | list | set | tuple):
        table = getattr(value, "__dict__", None)
    if table is None or id(table) in seen or len(table) > _LONGEST:
        return
    seen.add(id(table))
    if not isinstance(table, tuple):
        yield table
    for each in table.values() if isinstance(table, dict) else table:
        yield from _tables(each, depth - 1, seen)


def _is_users(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).partition(".")[0] not in _LIBRARIES
