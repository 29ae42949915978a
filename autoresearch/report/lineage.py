"""A run's kernels for the page: who came from whom, on what hypothesis, and by what change."""

import difflib
import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from autoresearch.errors import UsageError
from autoresearch.report import wording
from autoresearch.report.account import Shape
from autoresearch.rewrite import Rewrite
from autoresearch.search.population import Member, Pedigree
from autoresearch.store.folder import RunFolder

Diff: TypeAlias = Sequence[tuple[str, str]]
"""Runs of lines, each with its kind."""

_KINDS = {"+": "added", "-": "removed", "@": "gap", " ": "same"}
# Beyond these, a rewrite has only a link to its file. The winners' lines go first.
_MOST_DIFFS, _MOST_CHARACTERS = 1000, 4_000_000


@dataclass
class Step:
    rewrite: Rewrite
    parent: Member | None
    standing: str
    result: str
    diff: Diff = ()
    excuse: str = ""
    """For having no diff."""

    @property
    def file(self) -> str | None:
        key = self.rewrite.source_hash or ""
        return f"kernels/{key}.py" if re.fullmatch("[0-9a-f]+", key) else None

    def count(self, kind: str) -> int:
        return sum(lines.count("\n") for each, lines in self.diff if each == kind)


@dataclass(frozen=True)
class Lineage:
    shape: Shape
    starts: list[tuple[str, str, str]]
    """The name, standing and result of each starting kernel that was tried or rewritten."""
    line: list[Step]
    """To the winner, oldest first."""
    others: list[Step]


def lineages(folder: RunFolder, shapes: Sequence[Shape]) -> list[Lineage]:
    found = [_lineage(shape) for shape in shapes]
    steps = [step for each in found for step in reversed(each.line)]
    others = (step for each in found for step in each.others)
    steps += sorted(others, key=lambda step: (step.standing == "failed", -step.rewrite.number))
    room = _MOST_CHARACTERS
    for count, step in enumerate(step for step in steps if step.rewrite.source_hash):
        if room < 0 or count >= _MOST_DIFFS:
            step.excuse = "Its diff is left out, to keep the page small."
            continue
        try:
            old = folder.source(step.rewrite.parent) if step.rewrite.parent else ""
            step.diff = _diff(old, folder.source(step.rewrite.source_hash or ""))
        except UsageError:
            step.excuse = "Its source or its parent's is missing, or was changed."
        room -= sum(len(lines) for _, lines in step.diff)
    return [each for each in found if each.starts or each.line or each.others]


def _lineage(shape: Shape) -> Lineage:
    pedigree = shape.pedigree
    kept = {trial.source_hash for trial, _ in pedigree.kept}
    winner = pedigree.winner
    line = {winner, *pedigree.ancestors(winner.rewrite)} if winner else set()
    starts = [
        (member.name, _standing(member, pedigree, kept), wording.fate(member))
        for member in sorted(pedigree.members.values(), key=lambda member: -member.speedup)
        if not member.rewrite and (member.tried or member.children)
    ]
    found = Lineage(shape, starts, [], [])
    for rewrite in pedigree.rewrites:
        member = pedigree.members.get(rewrite.source_hash or "")
        standing = _standing(member, pedigree, kept) if member else "failed"
        parent = pedigree.members.get(rewrite.parent or "")
        step = Step(rewrite, parent, standing, wording.rewrite_fate(rewrite, pedigree))
        (found.line if member in line else found.others).append(step)
    return found


def _standing(member: Member, pedigree: Pedigree, kept: set[str]) -> str:
    if member.source_hash in kept:
        return "winner" if member is pedigree.winner else "kept"
    if member.failure:
        return "failed"
    return "reverted" if member.verified else "tried" if member.tried else "untried"


@functools.lru_cache(2 * _MOST_DIFFS)  # A live run writes its page many times.
def _diff(old: str, new: str) -> Diff:
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm="")
    runs = itertools.groupby(itertools.islice(lines, 2, None), key=lambda line: _KINDS[line[0]])
    return [(kind, "".join(f"{line}\n" for line in run)) for kind, run in runs]
