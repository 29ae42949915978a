"""A forward pass of any module, as a CUDA graph for each shape that keeps coming."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from autoresearch.model.factory import Arguments

from .compiling import Way
from .replay import Replayed

_MOST_GRAPHS = 8


def is_plain(tree: object) -> bool:
    """Whether it holds only tensors and constants, so that a copy of it shares nothing."""
    kinds = torch.Tensor | bool | int | float | str | torch.dtype | None
    return all(isinstance(leaf, kinds) for leaf in pytree.tree_leaves(tree))


def tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _forward(module: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module(*args, **kwargs)


@dataclass(frozen=True)
class _Fixed:
    inputs: list[torch.Tensor]
    run: Replayed[Any]


class Forward:
    """The first shape is compiled as it is, and sizes that then change become symbolic."""

    def __init__(self, module: Callable[..., Any], way: Way, device: torch.device) -> None:
        self._module, self._way, self._device = module, way, device
        self._compiled = way.compile(_forward, dynamic=None)
        self._fixed: dict[Hashable, _Fixed | None] = {}
        """The latest last. None for a call that cannot be replayed."""
        self._harmless: set[Hashable] = set()

    def __call__(self, arguments: Arguments) -> Any:
        """`arguments` are plain. The result is the caller's to keep."""
        key = _signature(arguments)
        if key not in self._fixed:
            if key in self._harmless or not _is_entangled(arguments):
                return self._first(key, arguments)
            return self._on_trial(key, arguments)
        fixed = self._fixed[key] = self._fixed.pop(key)
        if fixed is None:
            return self._directly(arguments)
        for own, given in zip(fixed.inputs, tensors(arguments), strict=True):
            own.copy_(given)
        return _cloned(fixed.run())

    def drop_graphs(self) -> None:
        self._fixed.clear()

    def _directly(self, arguments: Arguments) -> Any:
        """A tensor that was made in inference mode can be changed only in it."""
        if not any(each.is_inference() for each in tensors(arguments)):
            return self._compiled(self._module, *arguments)
        with torch.inference_mode():
            return self._compiled(self._module, *arguments)

    def _on_trial(self, key: Hashable, arguments: Arguments) -> Any:
        """Copies can stand for these arguments only if the module leaves them as they are."""
        held = tensors(arguments)  # So that no other tensor can take the id of one.
        if any(each.is_inference() for each in held):  # These keep no count of their changes.
            return self._directly(arguments)
        before, result = _state(arguments), self._directly(arguments)
        if _state(arguments) == before:
            self._harmless.add(key)
        return result

    def _first(self, key: Hashable, arguments: Arguments) -> Any:
        copies, compiled, module = _cloned(arguments), self._compiled, self._module
        inputs = tensors(copies)
        versions = [each._version for each in inputs]
        run = self._way.replayed(lambda: compiled(module, *copies), self._device)
        result = run()
        replayable = is_plain(result)
        for own, given, version in zip(inputs, tensors(arguments), versions, strict=True):
            if own._version != version:
                with torch.inference_mode(given.is_inference()):
                    given.copy_(own)
                replayable = False
        if len(self._fixed) == _MOST_GRAPHS:
            del self._fixed[next(iter(self._fixed))]
        self._fixed[key] = _Fixed(inputs, run) if replayable else None
        return _cloned(result) if replayable else result


def _signature(arguments: Arguments) -> Hashable:
    leaves, structure = pytree.tree_flatten(arguments)
    return (
        repr(structure),
        _is_entangled(arguments),
        *(
            (leaf.shape, leaf.stride(), leaf.dtype)
            if isinstance(leaf, torch.Tensor)
            else repr(leaf)
            for leaf in leaves
        ),
    )


def _is_entangled(arguments: Arguments) -> bool:
    """Whether it has containers, or tensors that share memory."""
    values, found = (*arguments[0], *arguments[1].values()), tensors(arguments)
    shared = len({each.untyped_storage().data_ptr() for each in found}) < len(found)
    return shared or not all(map(pytree.tree_is_leaf, values))


def _state(arguments: Arguments) -> Hashable:
    versions = ((id(each), each._version) for each in tensors(arguments))
    return _signature(arguments), *versions


def _cloned(tree: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, tree)
