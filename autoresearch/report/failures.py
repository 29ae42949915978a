"""A run's failures, counted by cause, with the messages that differ only in numbers as one."""

import collections
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from autoresearch.report.account import Account
from autoresearch.text import counted
from autoresearch.trial import Verdict

_KINDS_SHOWN = 5
_NUMBER = re.compile(r"0x[0-9a-f]+|-?\d[\d.,]*(?:e[-+]?\d+)?")


@dataclass(frozen=True)
class Example:
    count: int
    where: str
    message: str


@dataclass(frozen=True)
class Cause:
    name: str
    stage: str
    noun: str
    count: int
    examples: list[Example]
    """Of the commonest messages."""

    @property
    def amount(self) -> str:
        return counted(self.count, self.noun)

    @property
    def rest(self) -> int:
        return self.count - sum(example.count for example in self.examples)


def causes(account: Account) -> list[Cause]:
    """The commonest first."""
    found: dict[tuple[str, str, str], dict[str, list[tuple[str, str]]]]
    found = collections.defaultdict(lambda: collections.defaultdict(list))
    for cause, where, message in _failures(account):
        found[cause][_kind(message)].append((where, message))
    listed = []
    for (name, stage, noun), kinds in found.items():
        groups = sorted(kinds.values(), key=len, reverse=True)
        examples = [Example(len(group), *group[0]) for group in groups[:_KINDS_SHOWN]]
        listed.append(Cause(name.replace("_", " "), stage, noun, sum(map(len, groups)), examples))
    return sorted(listed, key=lambda cause: -cause.count)


def _failures(account: Account) -> Iterator[tuple[tuple[str, str, str], str, str]]:
    for shape in account.shapes:
        for trial in shape.trials:
            if fault := shape.fault(trial):
                stage = "caught by the full check" if isinstance(fault, Verdict) else ""
                where = f"trial {trial.number}, {trial.kernel}"
                yield (fault.status, stage, "trial"), where, fault.message
    for rewrite in account.folder.rewrites.records:
        if rewrite.flaw:
            yield (rewrite.flaw, "never tried", "rewrite"), rewrite.name, rewrite.message
    for request in account.requests:
        if request.state == "failed":
            where = f"request {request.number}, to {request.model}"
            yield ("no reply", "", "request"), where, request.message


@functools.lru_cache(1 << 12)
def _kind(message: str) -> str:
    """A compiler may say where before it says what."""
    lines = message.strip().splitlines() or [""]
    return _NUMBER.sub("0", next((line for line in lines if "error" in line.lower()), lines[0]))
