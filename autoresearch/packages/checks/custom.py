"""A custom task's class, from what an export keeps of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import msgspec

from autoresearch.backend import Arrays, Backend
from autoresearch.custom.definition import Definition
from autoresearch.custom.tasks import task_class
from autoresearch.operations import Operations
from autoresearch.task import Task


@dataclass(frozen=True)
class _Host:
    """All that a custom task asks of its backend."""

    arrays: Callable[[], Arrays]
    operations: Callable[[], Operations] | None


def custom_task(
    path: Path, arrays: Arrays, operations: Callable[[], Operations] | None
) -> type[Task]:
    definition = msgspec.json.decode(path.read_bytes(), type=Definition)
    if definition.plain is None:
        definition = replace(definition, source=path.with_suffix(".py").read_text("utf-8"))
    return task_class(definition, cast(Backend, _Host(lambda: arrays, operations)))
