"""A model that a function in the user's own file makes."""

import torch

from autoresearch.errors import UsageError
from autoresearch.model.factory import Arguments, call_factory

from .compiling import is_compiled
from .forward import is_plain

_RETURNS = "return `module, inputs`, where inputs is a tensor, a tuple or a dict by argument"


def build(file: str, name: str) -> tuple[torch.nn.Module, Arguments | None]:
    module, arguments = call_factory(file, name)
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"{name} in {file} gave a {type(module).__name__}: {_RETURNS}")
    if not is_plain(arguments):
        raise UsageError(f"{name} in {file} gave inputs other than tensors and numbers: {_RETURNS}")
    if any(isinstance(m, torch.jit.ScriptModule) and [*m.parameters()] for m in module.modules()):
        raise UsageError(
            f"{name} in {file} gave TorchScript, which cannot be run at a higher precision: "
            "return the module as it was before torch.jit.script or torch.jit.trace"
        )
    if is_compiled(module):  # It would be its own eager rival.
        raise UsageError(f"{name} in {file} gave a compiled module: leave out its torch.compile")
    return module, arguments
