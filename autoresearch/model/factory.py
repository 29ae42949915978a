"""Calls the function in a user's own file that makes a model."""

import importlib.util
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from autoresearch.errors import UsageError, unknown
from autoresearch.text import in_one_line

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


def call_factory(file: str, name: str) -> tuple[object, Arguments | None]:
    """The module that it gives, and its example inputs or None."""
    path = Path(file)
    spec = importlib.util.spec_from_file_location(f"autoresearch_factory_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise UsageError(f"there is no file {path}: give model=FILE.py:FUNCTION")
    source = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # As when it is run, it can import its neighbours.
    sys.path.append(str(Path.cwd()))  # And as under `python -m`, the user's own packages.
    try:
        spec.loader.exec_module(source)
        if not callable(function := getattr(source, name, None)):
            own = [k for k, v in vars(source).items() if getattr(v, "__module__", 0) == spec.name]
            if not own:
                raise UsageError(f"{path} defines no function: write `def {name}():` in it")
            raise unknown(f"function of {path.name}", name, own)
        made = function()
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        where = f" at line {lines[-1]}" if lines else ""
        raise UsageError(f"{path}:{name} failed{where}: {in_one_line(error)}") from None
    module, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if inputs is None:
        return module, None
    if isinstance(inputs, Mapping):
        return module, ((), dict(inputs))
    return module, (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})
