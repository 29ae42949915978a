"""The process that runs a user's file on the host, and learns what task it is."""

import ast
import dataclasses
import os
import re
import traceback
from pathlib import Path
from typing import Any

from autoresearch.backend import Backend
from autoresearch.custom import user_file
from autoresearch.custom.definition import FORMAT, Definition
from autoresearch.custom.flaws import Trial
from autoresearch.custom.plain_survey import PlainSurvey
from autoresearch.custom.source import (
    FRAMEWORKS,
    executed,
    imported_packages,
    module_name,
    needed_for,
)
from autoresearch.custom.tasks import example
from autoresearch.dtypes import DTYPES
from autoresearch.errors import Rejection, UsageError
from autoresearch.text import in_one_line

_ASKS = re.compile(r"is_cuda|cuda\.is_available|['\"]cuda['\"]")
_NO_CARD = re.compile(r"CUDA|NVIDIA|accelerator")


class Survey:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._arrays = backend.arrays()
        self._operations = backend.operations()

    def define(
        self, path: str, source: str, dtype: str | None, usual_dtype: str, name: str | None
    ) -> Definition | str:
        """Or else what is wrong with the file. Its own errors are the user's, of whatever kind."""
        try:
            return self._define(Path(path), source, dtype, usual_dtype, name)
        except (UsageError, Rejection) as error:
            return str(error)
        except ModuleNotFoundError as error:
            return _missing(error, Path(path))
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f.lineno for f in frames if f.filename == f"{module_name(source)}.py"]
            if not lines or not lines[-1]:
                return in_one_line(error)
            line = source.split("\n")[lines[-1] - 1].strip()
            if _needs_a_card(line, error):
                return (
                    f"line {lines[-1]}: `{line}` needs a card, but the file is surveyed on the "
                    'host: do without it. Only `device="cuda"`, `.to("cuda")` and `.cuda()` work'
                )
            reason = in_one_line(error) if str(error) else f"`{line}` fails"
            return f"line {lines[-1]}: {reason}"

    def _define(
        self, path: Path, source: str, dtype: str | None, usual_dtype: str, name: str | None
    ) -> Definition:
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.level:
                raise UsageError(
                    f"line {node.lineno}: the file stands alone: import by the whole name, as in "
                    "`from autoresearch.tasks.rows import RowTask`"
                )
        if path.parent.is_dir():
            os.chdir(path.parent)  # Its examples may come from files beside it.
        if self._operations:
            self._operations.seed()
        namespace = executed(source, str(path))
        title = user_file.chosen(namespace, name)
        bare = Definition(FORMAT, path.name, source, title, dtype or usual_dtype, ())
        if user_file.is_written(namespace[title]):
            return self._written(bare, namespace)
        if self._operations is None:
            raise UsageError(
                f"{self._backend.name} takes no plain code: choose the backend of its framework, "
                "or write the task as a `Task` with a `baseline`"
            )
        file = user_file.plain_file(namespace, title)
        return PlainSurvey(self._backend, self._arrays, self._operations, bare, file, dtype).run()

    def _written(self, bare: Definition, namespace: dict[str, Any]) -> Definition:
        for package in FRAMEWORKS & imported_packages(needed_for(bare.source, [bare.title])):
            raise UsageError(f"{bare.title} uses {package}: compute with the `xp` that it is given")
        for field in dataclasses.fields(namespace[bare.title]):
            if field.name != "dtype" and field.default is dataclasses.MISSING:
                raise UsageError(f"give each size a default, as in `{field.name}: int = 1024`")
        baselines = user_file.written_baselines(bare.source, namespace, self._backend)
        definition = dataclasses.replace(bare, baselines=baselines)
        trial = Trial(example(definition, self._backend).miniature(), self._arrays)
        floats = [o for o in trial.workload.array_inputs if trial.workload.dtype_of(o) in DTYPES]
        flaws = list(trial.flaws()) or trial.ignored(floats)
        return dataclasses.replace(definition, flaws=tuple(flaws))


def _needs_a_card(line: str, error: BaseException) -> bool:
    asserted = isinstance(error, AssertionError) and line.startswith("assert")
    return bool(_ASKS.search(line) if asserted else _NO_CARD.search(str(error)))


def _missing(error: ModuleNotFoundError, path: Path) -> str:
    package = str(error.name).partition(".")[0]
    if (path.parent / f"{package}.py").is_file() or (path.parent / package).is_dir():
        return (
            f"it imports its neighbour {package}, but the run and best.py keep only this file: "
            "paste in what it needs, or install that as a package"
        )
    return f"it imports {error.name}, which is not installed"
