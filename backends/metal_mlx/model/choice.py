"""Where a replaced call gets its kernels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from autoresearch import shipped
from autoresearch.task import Option, Task

Run: TypeAlias = Callable[..., Any]
Find: TypeAlias = Callable[[Task, str, str], Run | None]
"""For a workload, the phase and the module's name: what to run, or None for the original."""

remembered = functools.lru_cache(64)
"""For what is decided by an input's shape. A server meets every length of prompt."""


@dataclass(slots=True)
class Choice:
    """One for a twin."""

    find: Find
    phase: str | None = None
    """None while every call is the original's."""


@functools.lru_cache(1024)
def workload_of(task: str, **values: Option) -> Task:
    return shipped.workload(task, values)
