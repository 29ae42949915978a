"""Finds a problem by level and number, in the user's copy or in the data set."""

import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from autoresearch.errors import UsageError
from autoresearch.store.files import TASK_SOURCE
from autoresearch.text import in_one_line

NAME = "kernelbench"
_DATA_SET = "ScalingIntelligence/KernelBench"
_COPY = "give task.path= the folder of a copy of KernelBench"
_NUMBERED = re.compile(r"(\d+)_.*\.py")


class Problem(NamedTuple):
    path: Path
    source: str | None = None
    """That of a row of the data set, whose `path` is only a name."""


def find_problem(path: Path | None, level: int | None, number: int | None) -> Problem:
    """`path` is a problem's own file, a copy, a file of the data set, or None for the hub."""
    if path and not path.exists():
        raise UsageError(f"task.path={path} does not exist: {_COPY}, or a problem's file")
    if path and path.is_file() and path.suffix.lower() != ".parquet":
        # A run's copy comes with the numbers that the run had.
        if (level, number) != (None, None) and path.name != TASK_SOURCE:
            raise UsageError(f"{path} is one problem: leave out task.level and task.problem")
        return Problem(path)
    if level is None or number is None:
        raise UsageError("say which problem, as in: task=kernelbench task.level=1 task.problem=19")
    if path and path.is_dir():
        files = problems_in(path, level)
        _require(number, files, f"level {level} of {path}")
        return Problem(files[number])
    return _from_table(path or _downloaded(level), level, number)


def problems_in(copy: Path, level: int) -> dict[int, Path]:
    """By number, in order. `copy` is the repository, its folder of levels, or the level's own."""
    name = f"level{level}"
    places = [copy / "KernelBench" / name, copy / name, *[copy] * (copy.resolve().name == name)]
    if (folder := next(filter(Path.is_dir, places), None)) is None:
        raise UsageError(f"{copy} has no folder {name}: check task.level, or {_COPY}")
    files: dict[int, Path] = {}
    for file in sorted(folder.iterdir()):
        if (match := _NUMBERED.fullmatch(file.name)) is None:
            continue
        if (other := files.setdefault(int(match[1]), file)) != file:
            raise UsageError(f"{other} and {file.name} have the same number: move one away")
    return dict(sorted(files.items()))


def _require(number: int, known: Collection[int], where: str) -> None:
    if number not in known:
        has = f"its numbers go from {min(known)} to {max(known)}" if known else "it has none at all"
        raise UsageError(f"{where} has no problem {number}: {has}")


@functools.cache  # A command builds its settings several times.
def _downloaded(level: int) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise _needs("huggingface_hub") from None
    try:
        file = f"data/level_{level}-00000-of-00001.parquet"
        return Path(hf_hub_download(_DATA_SET, file, repo_type="dataset"))
    except Exception as error:  # Its errors are those of whichever HTTP client it has.
        raise UsageError(
            f"cannot fetch level {level} of the data set {_DATA_SET} ({in_one_line(error)}): "
            f"check task.level, or {_COPY}"
        ) from None


def _from_table(table: Path, level: int, number: int) -> Problem:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise _needs("pyarrow") from None
    try:
        rows = pyarrow.parquet.read_table(table).to_pylist()
        found = {int(row["problem_id"]): row for row in rows if row["level"] == level}
        _require(number, found, f"level {level} of {table}")
        name, code = str(found[number]["name"]), found[number]["code"].replace("\r\n", "\n")
    except (pyarrow.ArrowException, OSError, KeyError, TypeError, ValueError, AttributeError):
        columns = "code, level, name and problem_id"
        raise UsageError(f"{table} is not a Parquet file with the columns {columns}") from None
    # The name may come from a stranger's file, and ends up in a run's.
    return Problem(Path(re.sub(r"\W", "_", name.removesuffix(".py"))[:120] + ".py"), code)


def _needs(package: str) -> UsageError:
    return UsageError(f"the data set needs {package}: install autoresearch[{NAME}], or {_COPY}")
