"""Where a replaced call gets its kernels."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from autoresearch.task import Task

Run: TypeAlias = Callable[..., Any]
Find: TypeAlias = Callable[[Task, str, str], Run | None]
"""For a workload, the phase and the module's name: what to run, or None for the original."""

_REMEMBERED = 64


class Choice:
    """One for a twin."""

    def __init__(self, find: Find) -> None:
        self._find = find
        self.phase: str | None = None
        """None while every call is the original's."""

    def chooser(self, name: str, describe: Callable[..., Task]) -> Callable[..., Run | None]:
        """A function of the phase and of `describe`'s arguments, fast enough for each call."""

        @functools.lru_cache(_REMEMBERED)
        def choose(phase: str, *facts: object) -> Run | None:
            return self._find(describe(*facts), phase, name)

        return choose
