"""The shipped tasks and the installed backends, by name. A stored name can import no other."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import yaml

import autoresearch
from autoresearch import plugins
from autoresearch.backend import Backend
from autoresearch.errors import UsageError, unknown
from autoresearch.task import Option, Task

CONF = next(Path(root, "conf") for root in autoresearch.__path__ if Path(root, "conf").is_dir())
_ROUND_SIZE = 256
_CUSTOM = "_target_: autoresearch.custom."


def workload(task: str, values: Mapping[str, Option]) -> Task:
    try:
        built: Task = msgspec.convert(values, _class("task", task))
    except msgspec.ValidationError as error:
        raise UsageError(f"{dict(values)} is no workload of {task}: {error}") from None
    return built


def example(task: str, values: Mapping[str, Option]) -> Task:
    """A workload with the options and the dtype among `values`, at sizes that any task takes."""
    kind = _class("task", task)
    sizes = dict.fromkeys(kind.size_names, _ROUND_SIZE)
    for key in values.keys() - (known := {*sizes, *kind.option_defaults(), "dtype"}):
        raise unknown(f"setting of {task}", key, known)
    return workload(task, {"dtype": "float32", **values, **sizes})


def backend(name: str) -> Backend:
    """With its default settings."""
    built: Backend = _class("backend", name)()
    return built


def names(group: str) -> list[str]:
    return list(files(group))


def files(group: str) -> dict[str, Path]:
    """The YAML of each, ours first. A task that comes from the user's file is none of them."""
    paths = sorted((CONF / group).glob("*.yaml"), key=lambda path: path.stem)
    own = {path.stem: path for path in paths if _CUSTOM not in path.read_text(encoding="utf-8")}
    return own | plugins.backend_files() | own if group == "backend" else own


def _class(group: str, name: str) -> Any:
    if name not in names(group):
        raise unknown(group, name, names(group))
    option = yaml.safe_load(files(group)[name].read_bytes())
    return pkgutil.resolve_name(option["_target_"])
