"""A model that a function in the user's own file makes."""

from collections.abc import Mapping

import torch

from autoresearch.errors import UsageError
from autoresearch.model.factory import call_factory

from .forward import Arguments, is_plain

_RETURNS = "return `module, inputs`, where inputs is a tensor, a tuple or a dict by argument"


def build(file: str, name: str) -> tuple[torch.nn.Module, Arguments | None]:
    module, inputs = call_factory(file, name)
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"{name} in {file} gave a {type(module).__name__}: {_RETURNS}")
    if inputs is None:
        return module, None
    if isinstance(inputs, Mapping):
        arguments: Arguments = (), dict(inputs)
    else:
        arguments = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    if not is_plain(arguments):
        raise UsageError(f"{name} in {file} gave inputs other than tensors and numbers: {_RETURNS}")
    return module, arguments
