"""A model that a function in the user's own file makes."""

import torch

from autoresearch.errors import UsageError
from autoresearch.model.factory import Arguments, call_factory

from .forward import is_plain

_RETURNS = "return `module, inputs`, where inputs is a tensor, a tuple or a dict by argument"


def build(file: str, name: str) -> tuple[torch.nn.Module, Arguments | None]:
    module, arguments = call_factory(file, name)
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"{name} in {file} gave a {type(module).__name__}: {_RETURNS}")
    if not is_plain(arguments):
        raise UsageError(f"{name} in {file} gave inputs other than tensors and numbers: {_RETURNS}")
    return module, arguments
