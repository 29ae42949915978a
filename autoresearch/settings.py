"""The typed schemas of the `budget`, `search` and `judge` groups. Their defaults are in conf/."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from autoresearch.errors import UsageError

_ABSURD = 1e9


@dataclass(frozen=True)
class _Group:
    group: ClassVar[str]

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if type(value) in (int, float) and not 0 < value < _ABSURD:
                raise UsageError(
                    f"{self.group}.{name}={value} must be a number above zero, under 1e9"
                )


@dataclass(frozen=True)
class Budget(_Group):
    group = "budget"
    minutes: float | None
    trials: int | None


@dataclass(frozen=True)
class SearchSettings(_Group):
    group = "search"
    random_trials: int
    exploration: float
    untimed_trials: int
    compilers: int | None


@dataclass(frozen=True)
class JudgeSettings(_Group):
    group = "judge"
    deterministic: bool
    compile_seconds: float
    call_seconds: float
    memory_gb: float | None
