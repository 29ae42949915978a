"""The parent's way to a custom task: through a survey of the file, or from a run's folder."""

import ast
import functools
import tempfile
from pathlib import Path
from typing import Any, Self

from autoresearch.backend import Backend
from autoresearch.custom.definition import FORMAT, Definition
from autoresearch.custom.source import FRAMEWORKS, imported_packages
from autoresearch.dtypes import canonical_dtype
from autoresearch.errors import Rejection, UsageError
from autoresearch.judge.process.child import Child
from autoresearch.judge.process.serve import Role
from autoresearch.kernel import read_source
from autoresearch.store.files import TASK_DEFINITION, read_versioned

_SURVEY_S = 900.0


class Surveyor:
    """One process, which has no device, for any number of files."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._child: Child | None = None

    def __enter__(self) -> Self:
        self._scratch = tempfile.TemporaryDirectory(prefix="autoresearch-")
        return self

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._child.end()
        self._scratch.cleanup()

    def define(
        self,
        path: Path,
        dtype: str | None = None,
        function: str | None = None,
        *,
        usual_dtype: str = "float32",
        source: str | None = None,
    ) -> Definition:
        """`source` stands for the file's text. A written task's dtype is by default the usual."""
        source = read_task(path) if source is None else _parsed(path, source)
        request = (str(path.absolute()), source, dtype and canonical_dtype(dtype), usual_dtype)
        answer: Any = Definition | str
        try:
            found = self._alive().ask(answer, _SURVEY_S, "define", *request, function)
        except Rejection as failure:
            found = " ".join(failure.message.split())
        if isinstance(found, str):
            raise UsageError(f"{path}: {found}")
        assert isinstance(found, Definition)
        return found

    def _alive(self) -> Child:
        # Imported only now, so that a usage error waits for neither NumPy nor Jinja2.
        from autoresearch.custom.survey import Survey
        from autoresearch.judge.process.crew import most_memory

        if self._child is None or not self._child.alive:
            backend, scratch = self._backend, Path(self._scratch.name)
            environment = backend.environment(None) | dict(backend.without_device)
            role = Role(functools.partial(Survey, backend))
            self._child = Child(role, environment, scratch, most_memory(None))
        return self._child


def define(
    path: Path,
    backend: Backend,
    dtype: str | None = None,
    function: str | None = None,
    *,
    usual_dtype: str = "float32",
    source: str | None = None,
) -> Definition:
    text = read_task(path) if source is None else source
    return _defined(path, text, backend, dtype, function, usual_dtype)


def stored(folder: Path) -> Definition | None:
    """That of a run, if its task is a custom one. This runs none of its code."""
    if not (path := folder / TASK_DEFINITION).is_file():
        return None
    definition = read_versioned(path, Definition, FORMAT)
    if definition.plain and not definition.plain.is_arithmetic:
        raise UsageError(f"{path} has names or axes that no survey gives: give a new run=")
    return definition


def kept(folder: Path) -> Definition:
    if (definition := stored(folder)) is None:
        raise UsageError(f"{folder} has lost its {TASK_DEFINITION}: restore it, or give a new run=")
    return definition


def read_task(path: Path) -> str:
    if not path.is_file():
        raise UsageError(f"task.path={path} is not a file: name a Python file")
    try:
        return _parsed(path, read_source(path))
    except Rejection as failure:
        raise UsageError(failure.message) from None


def suits(path: Path, backend: Backend) -> bool:
    """Whether the file is for that backend's framework. Any file may use NumPy besides."""
    if not path.is_file():  # A resume has its copy, and anything else will say so.
        return True
    source = read_task(path)
    frameworks = imported_packages(source) & FRAMEWORKS or {"numpy"}
    own = backend.framework_module.partition(".")[0]
    return own in frameworks or f"def baseline_{backend.name}(" in source


@functools.lru_cache(16)
def _defined(
    path: Path, source: str, backend: Backend, dtype: str | None, function: str | None, usual: str
) -> Definition:
    with Surveyor(backend) as surveyor:
        return surveyor.define(path, dtype, function, usual_dtype=usual, source=source)


def _parsed(path: Path, source: str) -> str:
    try:
        ast.parse(source)
    except (SyntaxError, ValueError) as error:
        line, reason = getattr(error, "lineno", None), getattr(error, "msg", error)
        line = line or source.partition("\0")[0].count("\n") + 1
        raise UsageError(f"{path}: line {line}: syntax error: {reason}") from None
    return source
