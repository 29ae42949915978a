"""Registers a tuned kernel with `torch.library`."""

import re
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

Shapes = list[tuple[Any, ...]]

_LIBRARIES: list[torch.library.Library] = []
"""An operation lasts only as long as its library."""
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality


def needs_framework(arrays: tuple[object, ...], floats: tuple[object, ...]) -> bool:
    """For a gradient, or for what the schema would refuse or convert, such as a bias of None."""
    gradients = torch.is_grad_enabled()
    for array in arrays:
        if not isinstance(array, torch.Tensor) or (gradients and array.requires_grad):
            return True
    for number in floats:  # noqa: SIM110 (a generator costs each call more)
        if number is None or isinstance(number, torch.Tensor):
            return True
    return False


def register(
    name: str,
    build: str,
    schema: str,
    *,
    function: Callable[..., Any],
    module: ModuleType,
    arguments: Callable[..., tuple[Any, ...]],
    mutable: Sequence[int],
    dtypes: tuple[list[torch.dtype], list[torch.dtype]],
    shapes: Callable[..., Shapes | None],
) -> Any:
    """Defines `name`, which is `function`, and returns the opaque operation that it is to call.

    torch.compile's caches know an operation by name alone, so that one's has the `build` in it.
    `arguments` adds the built-in constants to those of the schema. `dtypes` are the tuned ones of
    the input tensors and of the outputs, whose `shapes` follow from the inputs'.
    """

    def packed(results: Sequence[torch.Tensor]) -> Any:
        return tuple(results) if len(results) != 1 else results[0]

    def framework(given: tuple[Any, ...]) -> list[torch.Tensor]:
        device = _tensors(given)[0].device.type
        # A custom task may be written with autograd, which is off inside a compiled operation.
        with torch._C._SetExcludeDispatchKeyGuard(_AUTOGRAD, False):
            if not torch.amp.is_autocast_available(device):
                return _listed(module.fallback(*arguments(*given)))
            with torch.autocast(device, enabled=False):  # As it is when a compiled graph runs.
                return _listed(module.fallback(*arguments(*given)))

    def real(*given: Any) -> Any:
        inputs = arguments(*given)
        if kernel := module.kernel_for(*inputs):
            results = _listed(kernel(*inputs))
            for place in mutable:
                torch.autograd.graph.increment_version(given[place])
        else:
            # An operation may not return its inputs' memory, as the framework might.
            taken = {tensor.untyped_storage().data_ptr() for tensor in _tensors(given)}
            results = [_apart(result, taken) for result in framework(given)]
        return packed([result.contiguous() for result in results])

    def fake(*given: Any) -> Any:
        tensors = _tensors(given)
        tuned = [tensor.dtype for tensor in tensors] == dtypes[0]
        if tuned and (found := shapes(*(tensor.shape for tensor in tensors))) is not None:
            pairs = zip(found, dtypes[1], strict=True)
            return packed([tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in pairs])
        return packed([result.new_empty(result.shape) for result in framework(given)])

    _build_original(module)
    if build not in torch.compiler.config.cache_key_tag:  # For a graph that holds the public name.
        torch.compiler.config.cache_key_tag += f":{build}"
    namespace, _, public = name.partition("::")
    opaque = f"{public}_{build}"
    _LIBRARIES.append(library := torch.library.Library(namespace, "FRAGMENT"))
    library.define(opaque + schema, tags=[torch.Tag.pt2_compliant_tag])
    library.impl(opaque, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{namespace}::{opaque}", fake, lib=library)
    library.define(public + schema)
    library.impl(public, lambda *given: function(*arguments(*given)), "CompositeImplicitAutograd")
    return getattr(getattr(torch.ops, namespace), opaque).default


def _build_original(module: ModuleType) -> None:
    """A custom task's own code is built at its first use, which a compiler could not trace."""
    for name, build in list(vars(module).items()):
        if re.fullmatch(r"_best\d*_original", name):
            setattr(module, name, lambda run=build(): run)  # noqa: B008


def _tensors(given: tuple[Any, ...]) -> list[torch.Tensor]:
    return [each for each in given if isinstance(each, torch.Tensor)]


def _listed(result: Any) -> list[torch.Tensor]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _apart(result: torch.Tensor, taken: set[int]) -> torch.Tensor:
    if (address := result.untyped_storage().data_ptr()) in taken or result.storage_offset():
        return result.clone()
    taken.add(address)
    return result
