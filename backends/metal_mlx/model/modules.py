"""MLX's modules as trees of arrays."""

import collections
import copy
from collections.abc import Iterator
from typing import Any, TypeAlias

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

Module: TypeAlias = Any
Path: TypeAlias = tuple[str | int, ...]


def copy_of(module: Module, copies: dict[int, Module]) -> Module:
    """With modules and arrays of its own, and the same memory. `copies` gets each by its `id`.

    Other attributes are shared, since some, such as a compiled function, cannot be copied.
    """

    def walk(value: Any) -> Any:
        twin: Any
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, nn.Module):
            twin = copies[id(value)] = dict.__new__(type(value))
            vars(twin).update({name: walk(item) for name, item in vars(value).items()})
        elif isinstance(value, mx.array | dict | list | set):
            twin = copy.copy(value)
        else:
            return value
        for key, item in _items(value):
            twin[key] = walk(item)
        return twin

    return walk(module)


def descendants(module: Module) -> dict[Path, Module]:
    def walk(value: Any, path: Path) -> Iterator[tuple[Path, Module]]:
        if path and isinstance(value, nn.Module):
            yield path, value
        for key, item in _items(value):
            yield from walk(item, (*path, key))

    return dict(walk(module, ()))


def named(model: Module) -> list[tuple[str, Module]]:
    """Each module once, though it may be in several places."""
    return list({id(module): (name, module) for name, module in model.named_modules()}.values())


def child(module: Module, path: Path) -> Module:
    for key in path:
        module = module[key]
    return module


def arrays_in(tree: Any) -> list[mx.array]:
    leaves: Any = tree_flatten([tree])
    return [leaf for _, leaf in leaves if isinstance(leaf, mx.array)]


def weights_of(model: Module) -> list[mx.array]:
    return list({id(weight): weight for weight in arrays_in(model.parameters())}.values())


def weight_bytes(model: Module) -> int:
    return sum(weight.nbytes for weight in weights_of(model))


def dtype_of(model: Module) -> mx.Dtype:
    """That of the most weights, or of their scales."""
    counts: collections.Counter[mx.Dtype] = collections.Counter()
    for weight in filter(is_float, weights_of(model)):
        counts[weight.dtype] += weight.size
    return counts.most_common(1)[0][0] if counts else mx.float32


def is_float(value: object) -> bool:
    return isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)


def _items(value: object) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(dict.items(value))
    return list(enumerate(value)) if isinstance(value, list) else []
