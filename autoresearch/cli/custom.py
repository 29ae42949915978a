"""`task=custom`: from its keys to the class of its workloads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autoresearch.backend import Backend
from autoresearch.custom import opening
from autoresearch.custom.definition import Definition, identity_of
from autoresearch.custom.source import FRAMEWORKS, imported_packages
from autoresearch.custom.tasks import CustomTask, task_class
from autoresearch.errors import UsageError

KEPT = "kept"
"""The key under which a resume names the folder that has the task."""
KEYS = ("path", "function", "force")
"""Those that choose the task, and are no fields of it."""


def is_custom(task: Mapping[str, Any]) -> bool:
    return task.get("_target_") == f"{CustomTask.__module__}.{CustomTask.__name__}"


def opened(
    task: Mapping[str, Any], backend: Backend, usual_dtype: str, source: str | None = None
) -> tuple[type[CustomTask], dict[str, Any]]:
    """The class, and the values of its fields. `source` stands for the text of `task.path`."""
    if type(task["force"]) is not bool:
        raise UsageError(f"task.force={task['force']} must be true or false")
    definition = (
        opening.kept(Path(task[KEPT])) if KEPT in task else _new(task, backend, usual_dtype, source)
    )
    given = {key: value for key, value in task.items() if key not in (*KEYS, KEPT)}
    return task_class(definition, backend), given | {"dtype": task["dtype"] or definition.dtype}


def require_same(folder: Path, task: Mapping[str, Any]) -> None:
    """A file that has gone is no loss, since the run has its copy."""
    kept, path = opening.kept(folder), Path(task["path"] or "")
    source = opening.read_task(path) if path.is_file() else kept.source
    if identity_of(source, task["function"] or kept.title) != kept.identity:
        raise UsageError(
            f"{folder} is a run of another task, or of {path.name} as it was before: leave out "
            "task.path and task.function to go on with that, or give a new run="
        )


def suits(path: Path, backend: Backend) -> bool:
    """Whether the file is for that backend's framework. Any file may use NumPy besides."""
    if not path.is_file():  # A resume has its copy, and anything else will say so.
        return True
    source = opening.read_task(path)
    frameworks = imported_packages(source) & FRAMEWORKS or {"numpy"}
    own = backend.framework_module.partition(".")[0]
    return own in frameworks or f"def baseline_{backend.name}(" in source


def _new(
    task: Mapping[str, Any], backend: Backend, usual_dtype: str, source: str | None
) -> Definition:
    if not task["path"]:
        raise UsageError("task=custom needs your file: add task.path=FILE")
    for key in ("dtype", "function"):
        if not isinstance(task[key], str | None):
            raise UsageError(f"task.{key}={task[key]} must be one name")
    path, named = Path(task["path"]), (task["dtype"], task["function"])
    definition = opening.define(path, backend, *named, usual_dtype=usual_dtype, source=source)
    if definition.flaws and not task["force"]:
        found = "; also ".join(flaw.message for flaw in definition.flaws)
        raise UsageError(
            f"{path} cannot tell a right kernel from a wrong one: {found} (task.force=true goes "
            "on regardless)"
        )
    return definition
