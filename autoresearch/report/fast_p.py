"""KernelBench's score: the share of problems with a correct kernel over p times as fast."""

import collections
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from autoresearch.custom import opening
from autoresearch.custom.definition import EAGER, Definition
from autoresearch.errors import UsageError
from autoresearch.kernelbench.problems import NAME
from autoresearch.report.table import Table
from autoresearch.store.files import read_json
from autoresearch.store.folder import CONFIG, SUMMARY
from autoresearch.store.sweep import read_job
from autoresearch.task import Sizes

THRESHOLDS = (1, 1.5, 2, 3, 5)
RIVALS = (EAGER, "torch.compile")
_OF_ONE_PROBLEM = ("task", "task.problem", "task.path", "start")


@dataclass(frozen=True)
class _Ratio:
    name: str | None = None
    speedup: float | None = None
    speedup_low: float | None = None


@dataclass(frozen=True)
class _Best(_Ratio):
    peers: list[_Ratio] = field(default_factory=list)
    library_calls: list[str] = field(default_factory=list)
    own_share: float | None = None


@dataclass(frozen=True)
class _Summary:
    verdict: str | None = None
    sizes: Sizes | None = None
    baseline: _Ratio = _Ratio()
    best: _Best = _Best()

    def against(self, rival: str) -> _Ratio:
        if self.baseline.name == rival:
            return self.best
        return next((peer for peer in self.best.peers if peer.name == rival), _Ratio())


@dataclass(frozen=True)
class _Problem:
    job: str
    settings: dict[str, str]
    summary: _Summary
    state: str
    definition: Definition | None

    @property
    def name(self) -> str:
        if self.definition:
            return self.definition.file
        return self.settings.get("task.problem") or self.job

    @property
    def caveats(self) -> list[str]:
        """Why its result is not one of the problem as KernelBench sets it."""
        if self.definition is None or self.definition.plain is None:
            return []
        own = {size.name: size.example for size in self.definition.plain.sizes}
        resized = self.summary.sizes not in (None, own)
        return ["resized"] * resized + ["forced"] * bool(self.definition.flaws)


def tables(folders: Sequence[Path]) -> list[Table]:
    """The scores, then each problem. Empty unless some of these jobs or runs are KernelBench's."""
    problems = list(filter(None, map(_read, folders)))
    if not problems:
        return []
    keys = dict.fromkeys(key for each in problems for key in each.settings)
    varied = [key for key in keys if len({each.settings.get(key) for each in problems}) > 1]
    groups = collections.defaultdict(list)
    for each in problems:
        apart = (key for key in varied if key not in _OF_ONE_PROBLEM and key in each.settings)
        groups[" ".join(f"{key}={each.settings[key]}" for key in apart) or "all"].append(each)
    caveats = collections.Counter(word for each in problems for word in each.caveats)
    title = "fast_p: problems whose whole interval lies above p, of all, failed ones included"
    scores = Table(
        "; ".join([title, *(f"{count} {word}" for word, count in caveats.items())]),
        ("jobs", "against", "problems", "correct", "timed", *(f"fast_{p}" for p in THRESHOLDS)),
        [
            (name, rival, *_score(group, rival))
            for name, group in groups.items()
            for rival in RIVALS
        ],
    )
    columns = ("jobs", "problem", "result", *(f"against {r}" for r in RIVALS), "own share")
    rows = [(name, *_row(each)) for name, group in groups.items() for each in group]
    return [scores, Table("Each problem", columns, rows)]


def _score(problems: list[_Problem], rival: str) -> tuple[str, ...]:
    correct = [each.summary for each in problems if each.summary.verdict]
    lows = [low for each in correct if (low := each.against(rival).speedup_low) is not None]
    shares = [f"{sum(low > p for low in lows) / len(problems):.1%}" for p in THRESHOLDS]
    if correct and not lows:
        shares = ["untimed"] * len(THRESHOLDS)
    return str(len(problems)), str(len(correct)), str(len(lows)), *shares


def _row(problem: _Problem) -> tuple[str, ...]:
    summary, best = problem.summary, problem.summary.best
    ratios = [summary.against(rival).speedup for rival in RIVALS]
    share = best.own_share if best.library_calls or best.speedup is None else 1.0
    return (
        problem.name,
        ", ".join([summary.verdict or problem.state, *problem.caveats]),
        *("" if ratio is None else f"{ratio:.3f}×" for ratio in ratios),
        "" if share is None else f"{share:.1%}",
    )


def _read(folder: Path) -> _Problem | None:
    """The summary decides, since `submit` may have found a kernel after the job failed."""
    job = read_job(folder)
    settings = job.settings if job else {}
    if NAME not in (settings.get("task"), _stored_task(folder)):
        return None
    summary, definition = _Summary(), None
    with contextlib.suppress(OSError, UsageError):
        definition = opening.stored(folder)
        summary = read_json(folder / SUMMARY, _Summary)
    return _Problem(folder.name, settings, summary, str(job.state) if job else "failed", definition)


def _stored_task(folder: Path) -> object:
    try:
        return yaml.safe_load((folder / CONFIG).read_bytes())["task"]["name"]
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return None
