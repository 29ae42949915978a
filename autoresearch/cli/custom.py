"""`task=custom` and `task=kernelbench`: from their keys to the class of their workloads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autoresearch.backend import Backend
from autoresearch.custom import opening
from autoresearch.custom.definition import Definition, identity_of
from autoresearch.custom.tasks import CustomTask, task_class
from autoresearch.errors import UsageError
from autoresearch.kernelbench import problems

KEPT = "kept"
"""The key under which a resume names the folder that has the task."""
KEYS = ("path", "function", "force")
"""Those that choose the task, and are no fields of it."""
_NUMBERS = ("level", "problem")


def is_custom(task: Mapping[str, Any]) -> bool:
    return task.get("_target_") == f"{CustomTask.__module__}.{CustomTask.__name__}"


def opened(
    task: Mapping[str, Any], backend: Backend, usual_dtype: str
) -> tuple[type[CustomTask], dict[str, Any]]:
    """The class, and the values of its fields."""
    if type(task["force"]) is not bool:
        raise UsageError(f"task.force={task['force']} must be true or false")
    if KEPT in task:
        definition = opening.kept(Path(task[KEPT]))
    else:
        definition = _new(task, backend, usual_dtype)
    own = (*KEYS, KEPT, *_NUMBERS * _is_numbered(task))
    given = {key: value for key, value in task.items() if key not in own}
    return task_class(definition, backend), given | {"dtype": task["dtype"] or definition.dtype}


def require_same(folder: Path, task: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    """A file that has gone is no loss, since the run has its copy."""
    kept, path = opening.kept(folder), Path(task["path"] or "")
    source = None
    if _is_numbered(task):
        for key in _NUMBERS:
            if _number(task, key) not in (None, _number(stored, key)):
                raise UsageError(f"{folder} is a run of {kept.file}: give a new run=")
        if task["path"] and path.exists():
            numbers = {key: stored.get(key) for key in _NUMBERS if path.suffix != ".py"}
            path, source = _located(dict(task) | numbers)
    source = source or (opening.read_task(path) if path.is_file() else kept.source)
    if identity_of(source, task["function"] or kept.title) != kept.identity:
        raise UsageError(
            f"{folder} is a run of another task, or of {path.name} as it was before: leave out "
            "task.path and task.function to go on with that, or give a new run="
        )


def _is_numbered(task: Mapping[str, Any]) -> bool:
    return bool(task["name"] == problems.NAME)


def _number(task: Mapping[str, Any], key: str) -> int | None:
    if (value := task.get(key)) is not None and not str(value).isdecimal():
        raise UsageError(f"task.{key}={value} must be one number: for several, sweep with -m")
    return None if value is None else int(value)


def _located(task: Mapping[str, Any]) -> tuple[Path, str | None]:
    """The task's file, and its text if that is not on the disk."""
    path = Path(task["path"]) if task["path"] else None
    if _is_numbered(task):
        return problems.find_problem(path, *(_number(task, key) for key in _NUMBERS))
    if path is None:
        raise UsageError("task=custom needs your file: add task.path=FILE")
    return path, None


def _new(task: Mapping[str, Any], backend: Backend, usual_dtype: str) -> Definition:
    for key in ("dtype", "function"):
        if not isinstance(task[key], str | None):
            raise UsageError(f"task.{key}={task[key]} must be one name")
    (path, source), named = _located(task), (task["dtype"], task["function"])
    definition = opening.define(path, backend, *named, usual_dtype=usual_dtype, source=source)
    if definition.flaws and not task["force"]:
        found = "; also ".join(flaw.message for flaw in definition.flaws)
        raise UsageError(
            f"{path} cannot tell a right kernel from a wrong one: {found} (task.force=true goes "
            "on regardless)"
        )
    return definition
