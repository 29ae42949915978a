"""What is known of a workload and its kernels, as the values that the templates get."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from autoresearch import catalogue
from autoresearch.backend import Backend
from autoresearch.judge.comparator import OVERALL_FLOOR, WORST_FLOOR
from autoresearch.judge.screen import STANDARD_IMPORTS
from autoresearch.report import wording
from autoresearch.rewrite import Rewrite
from autoresearch.search.population import Member, Population
from autoresearch.settings import SearchSettings
from autoresearch.store.conditions import Conditions
from autoresearch.store.folder import RunFolder
from autoresearch.task import Task
from autoresearch.text import clipped
from autoresearch.trial import Param

MEMORY = 24
"""Earlier attempts that a prompt recalls."""
_LINEAGE = 5
_LONGEST_FATE = 260
_LESSONS, _VALUES_A_LESSON = 16, 8


@dataclass(frozen=True)
class Evidence:
    backend: Backend
    workload: Task
    search: SearchSettings
    conditions: Conditions
    population: Population
    folder: RunFolder

    def constants(self) -> dict[str, Any]:
        """Only what stays the same for the whole run, so that a provider can cache it."""
        workload, device = self.workload, self.conditions.device
        framework = catalogue.baselines(self.backend, workload)[0]
        return {
            "task": workload,
            "description": workload.description,
            "changed_options": [
                name for name in workload.changed_options if name not in workload.judge_options
            ],
            "framework": framework,
            "backend": self.backend.name,
            "imports": self.backend.allowed_imports + STANDARD_IMPORTS,
            "guide": catalogue.guide(self.backend),
            "device": device,
            "tolerance": {"worst": WORST_FLOOR, "overall": OVERALL_FLOOR},
            "search": self.search,
        }

    def state(self, parent: Member | None, memory: int = MEMORY) -> dict[str, Any]:
        best = None
        if winner := self.population.winner:
            measured = self.population.measurement
            text = wording.verdict(measured)
            if measured:
                times = map(wording.duration, (measured.time_us, measured.baseline_us))
                text += "; timed in turn, {} against {}".format(*times)
            best = {"name": winner.name, "verdict": text}
        return {
            "roofline": self._roofline(),
            "best": best,
            "parent": parent and self.kernel(parent),
            "attempts": [self._attempt(rewrite) for rewrite in self._recalled(parent, memory)],
            "attempt_count": len(self.population.rewrites),
        }

    def kernel(self, member: Member) -> dict[str, Any]:
        yardstick = self.conditions.yardsticks.get(self.workload.label)
        profile = self.conditions.profiles.get(self.workload.label)
        best = member.best if member.works else None
        forebears = [member, *islice(self.population.ancestors(member.rewrite), _LINEAGE)]
        return {
            "name": member.name,
            "source": self.folder.source(member.source_hash),
            "path": str(self.folder.source_path(member.source_hash)),
            "fate": wording.fate(member),
            "failure": member.failure,
            "stumble": member.stumble if best else None,
            "rejection": member.rejection if best else None,
            "tried": member.tried,
            "unfit": member.unfit,
            "failed": member.failed,
            "best": best,
            "roofline_share": yardstick
            and best
            and best.time_us
            and yardstick.floor_us / best.time_us,
            "lessons": _lessons(member),
            "counters": profile.lines
            if profile and profile.source_hash == member.source_hash
            else [],
            "lineage": [self._attempt(m.rewrite) for m in reversed(forebears) if m.rewrite],
        }

    def _roofline(self) -> dict[str, Any] | None:
        if (yardstick := self.conditions.yardsticks.get(self.workload.label)) is None:
            return None
        memory_us = self.workload.bytes / yardstick.ceilings.bytes_per_s * 1e6
        arithmetic_us = self.workload.flops / yardstick.ceilings.flops_per_s * 1e6
        paired = self.population.measurement
        return vars(yardstick) | {
            "baseline_us": paired.baseline_us if paired else yardstick.baseline_us,
            "memory_us": memory_us,
            "arithmetic_us": arithmetic_us,
            "bound": "memory" if memory_us > arithmetic_us else "arithmetic",
        }

    def _recalled(self, parent: Member | None, most: int) -> list[Rewrite]:
        """The latest, those on this parent and its forebears, and a changing sample of the rest."""
        rewrites = self.population.rewrites
        family = [parent, *islice(self.population.ancestors(parent.rewrite), 2)] if parent else []
        related = [child for member in family for child in reversed(member.children[-most:])]
        sample = random.Random(len(rewrites)).sample(rewrites, min(len(rewrites), 2 * most))
        chosen = [
            *islice(_with_ideas(reversed(rewrites[-2 * most :])), most // 3),
            *islice(_with_ideas(related), most // 2),
            *_with_ideas(sample),
        ]
        return sorted(list(dict.fromkeys(chosen))[:most], key=lambda rewrite: rewrite.number)

    def _attempt(self, rewrite: Rewrite) -> dict[str, Any]:
        parent = self.population.members.get(rewrite.parent or "")
        return {
            "name": rewrite.name,
            "parent": parent and parent.name,
            "hypothesis": rewrite.hypothesis,
            "fate": clipped(wording.rewrite_fate(rewrite, self.population), _LONGEST_FATE),
        }


def _with_ideas(rewrites: Iterable[Rewrite]) -> Iterable[Rewrite]:
    """A reply that could not be read says nothing about its idea."""
    return (r for r in rewrites if r.source_hash or r.flaw in ("duplicate", "unchanged"))


def _lessons(member: Member) -> dict[str, list[tuple[Param, float]]]:
    """For each parameter that was varied, its values with their best speedups, the best first."""
    varied = ((name, bests) for name, bests in member.by_value.items() if len(bests) > 1)
    return {
        name: sorted(bests.items(), key=lambda pair: -pair[1])[:_VALUES_A_LESSON]
        for name, bests in islice(varied, _LESSONS)
    }
