"""A model that a function in the user's own file makes."""

import importlib.util
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path

import torch

from autoresearch.errors import UsageError, unknown

from .forward import Arguments, is_plain

_RETURNS = "return `module, inputs`, where inputs is a tensor, a tuple or a dict by argument"


def build(file: str, name: str) -> tuple[torch.nn.Module, Arguments | None]:
    path = Path(file)
    spec = importlib.util.spec_from_file_location(f"autoresearch_factory_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise UsageError(f"there is no file {path}: give model=FILE.py:FUNCTION")
    source = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # As when it is run, it can import its neighbours.
    try:
        spec.loader.exec_module(source)
        if not callable(function := getattr(source, name, None)):
            own = [k for k, v in vars(source).items() if getattr(v, "__module__", 0) == spec.name]
            raise unknown(f"function of {path.name}", name, own)
        made = function()
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        where = f" at line {lines[-1]}" if lines else ""
        raise UsageError(f"{path}:{name} failed{where}: {in_one_line(error)}") from None
    module, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"{name} in {path} gave a {type(module).__name__}: {_RETURNS}")
    if inputs is None:
        return module, None
    if isinstance(inputs, Mapping):
        arguments: Arguments = (), dict(inputs)
    else:
        arguments = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    if not is_plain(arguments):
        raise UsageError(f"{name} in {path} gave inputs other than tensors and numbers: {_RETURNS}")
    return module, arguments


def in_one_line(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {text[:300]}"
