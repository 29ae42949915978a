"""The tasks and backends that come with the package, by name. A stored name can import no other."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import yaml

import autoresearch
from autoresearch.backend import Backend
from autoresearch.errors import UsageError, unknown
from autoresearch.task import Option, Task

CONF = next(Path(root, "conf") for root in autoresearch.__path__ if Path(root, "conf").is_dir())


def workload(task: str, values: Mapping[str, Option]) -> Task:
    try:
        built: Task = msgspec.convert(values, _class("task", task))
    except msgspec.ValidationError as error:
        raise UsageError(f"{dict(values)} is no workload of {task}: {error}") from None
    return built


def backend(name: str) -> Backend:
    """With its default settings."""
    built: Backend = _class("backend", name)()
    return built


def _class(group: str, name: str) -> Any:
    files = {path.stem: path for path in (CONF / group).glob("*.yaml")}
    if name not in files:
        raise unknown(group, name, files)
    return pkgutil.resolve_name(yaml.safe_load(files[name].read_bytes())["_target_"])
