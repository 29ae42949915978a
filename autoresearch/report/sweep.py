"""Compares a sweep's jobs: one row for those that differ only in their seed."""

import collections
import dataclasses
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from autoresearch.report import page, plots, wording
from autoresearch.report.account import Summary
from autoresearch.report.table import Table
from autoresearch.rewrite import Cost
from autoresearch.store.folder import PAGE
from autoresearch.store.sweep import Job, State, Sweep
from autoresearch.text import counted, one_line

_SEED, _DEVICE = "seed", "device"
_COLUMNS = ("jobs", "speedup", "lowest", "highest", "trials", "baseline", "outcome")
_LONGEST_VALUE = 200


@dataclass(frozen=True)
class Outcome:
    job: Job
    summary: Summary
    has_page: bool
    settings: dict[str, str]
    """Those that tell it from the other jobs, as they are shown."""

    @property
    def label(self) -> str:
        return _spelt(self.settings.items()) or self.job.name

    @property
    def speedup(self) -> float | None:
        """The summary's, since the run may have gone on by itself."""
        return self.summary.speedup if self.job.state is State.DONE else None

    @property
    def word(self) -> str:
        if self.job.state is not State.DONE:
            return self.job.state.value
        if self.summary.is_unproved:
            return "unproved"
        verdicts = {entry.verdict for entry in self.summary.entries}
        return (verdicts.pop() or "no winner") if len(verdicts) == 1 else "mixed"


@dataclass(frozen=True)
class Group:
    values: tuple[str, ...]
    outcomes: list[Outcome]

    @property
    def range(self) -> plots.Range | None:
        """Of the jobs that are done and timed."""
        if not (speedups := [each.speedup for each in self.outcomes if each.speedup]):
            return None
        mean = statistics.geometric_mean(speedups)
        return plots.Range(min(speedups), mean, max(speedups), self.word, speedups)

    @property
    def word(self) -> str:
        words = {each.word for each in self.outcomes}
        return words.pop() if len(words) == 1 else "mixed"

    @property
    def row(self) -> tuple[str, ...]:
        found = self.range
        speedups = (
            [f"{v:.3f}" for v in (found.centre, found.low, found.high)] if found else [""] * 3
        )
        done = [each.summary for each in self.outcomes if each.job.state is State.DONE]
        trials = f"{statistics.median(each.trials for each in done):g}" if done else ""
        names = {entry.baseline.name or "" for summary in done for entry in summary.entries}
        baselines = one_line(", ".join(sorted(names - {""})), _LONGEST_VALUE)
        jobs = str(len(self.outcomes))
        return (*self.values, jobs, *speedups, trials, baselines, _tally(self.outcomes))


class Comparison:
    def __init__(self, sweep: Sweep) -> None:
        summaries = [Summary.or_warning(sweep.folder(job)) for job in sweep.jobs]
        jobs = list(map(_as_it_stands, sweep.jobs, summaries))
        if len({each.device for each in summaries if each.device}) > 1:
            jobs = [
                dataclasses.replace(job, settings=job.settings | {_DEVICE: summary.device})
                for job, summary in zip(jobs, summaries, strict=True)
            ]
        self.sweep = sweep = dataclasses.replace(sweep, jobs=jobs)
        self.keys = [key for key in sweep.varied if key != _SEED]
        shared = {key: _shared_folder(sweep, key) for key in sweep.varied}
        self.outcomes = [
            _outcome(sweep, *pair, shared) for pair in zip(jobs, summaries, strict=True)
        ]
        alike = collections.defaultdict(list)
        for outcome in self.outcomes:
            alike[tuple(outcome.job.settings.get(key, "") for key in self.keys)].append(outcome)
        groups = [
            Group(tuple(outcomes[0].settings[key] for key in self.keys), outcomes)
            for outcomes in alike.values()
        ]
        self.groups = sorted(groups, key=lambda group: -group.range.centre if group.range else 0)

    @property
    def table(self) -> Table:
        title = "Speedup over each job's baseline: the geometric mean over seeds, and the extremes"
        keys = (one_line(key, _LONGEST_VALUE) for key in self.keys)
        return Table(title, (*keys, *_COLUMNS), [group.row for group in self.groups])

    @property
    def verdict(self) -> str:
        if not self.outcomes:
            return "no job has begun"
        text = f"{counted(len(self.outcomes), 'job')}: {_tally(self.outcomes)}"
        if (best := self.groups[0].range) is None:
            return text
        where = _spelt(zip(self.keys, self.groups[0].values, strict=True))
        text += f"; {where} has the highest speedup, " if where else "; the speedup is "
        text += f"{best.centre:.3f}×"
        if len(best.dots) > 1:
            text += f" ({best.low:.3f} to {best.high:.3f} over {len(best.dots)} seeds)"
        close = sum(each.range.high >= best.low for each in self.groups[1:] if each.range)
        return f"{text}, which overlaps {counted(close, 'other row')}" if close else text

    @property
    def failures(self) -> list[tuple[str, int]]:
        failed = (job.message for job in self.sweep.jobs if job.state is State.FAILED)
        return collections.Counter(failed).most_common()

    @property
    def provisional(self) -> str | None:
        """Why, if it is."""
        left = sum(not job.state.has_ended for job in self.sweep.jobs)
        return f"the sweep has {counted(left, 'job')} to finish" if left else None


def sweep_page(
    comparison: Comparison, tables: Sequence[Table], commands: Mapping[str, str]
) -> bytes:
    """`tables` go under the comparison, and `commands` are by their purpose."""
    summaries = [outcome.summary for outcome in comparison.outcomes]
    versions = dict.fromkeys(" ".join(pair) for each in summaries for pair in each.versions.items())
    warnings = dict.fromkeys(warning for each in summaries for warning in each.warnings)
    environment = [
        ("devices", "; ".join(dict.fromkeys(each.device for each in summaries if each.device))),
        ("backends", "; ".join(dict.fromkeys(each.backend for each in summaries if each.backend))),
        ("versions", "; ".join(versions)),
    ]
    return page.render(
        "sweep",
        comparison=comparison,
        provisional=comparison.provisional,
        axis=plots.range_axis(group.range for group in comparison.groups),
        tables=tables,
        figures=_figures(summaries),
        warnings=[*comparison.sweep.warnings, *warnings],
        environment=[(label, text) for label, text in environment if text],
        commands=commands,
    )


def _figures(summaries: Sequence[Summary]) -> list[tuple[str, str]]:
    cost = sum((each.llm for each in summaries), Cost())
    return [
        (f"{len(summaries):,}", "job" + "s" * (len(summaries) != 1)),
        (f"{sum(each.trials for each in summaries):,}", "trials"),
        (wording.period(sum(each.elapsed_s for each in summaries)), "over all the jobs"),
        *page.spending_figures(cost),
    ]


def _shared_folder(sweep: Sweep, key: str) -> str:
    """What the key's values begin with, if they are paths."""
    folders = [os.path.dirname(job.settings.get(key, "")) for job in sweep.jobs]
    return f"{os.path.commonpath(folders)}/" if all(map(os.path.isabs, folders)) else ""


def _as_it_stands(job: Job, summary: Summary) -> Job:
    """A run that has gone on by itself may have dropped the winner that its summary names."""
    if job.state is State.DONE and not summary.is_final:
        return dataclasses.replace(job, state=State.INTERRUPTED, message="")
    return job


def _outcome(sweep: Sweep, job: Job, summary: Summary, shared: Mapping[str, str]) -> Outcome:
    settings = {
        key: one_line(job.settings.get(key, "").removeprefix(folder), _LONGEST_VALUE)
        for key, folder in shared.items()
    }
    return Outcome(job, summary, (sweep.folder(job) / PAGE).is_file(), settings)


def _spelt(settings: Iterable[tuple[str, str]]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings)


def _tally(outcomes: Iterable[Outcome]) -> str:
    counts = collections.Counter(outcome.word for outcome in outcomes)
    return ", ".join(f"{count} {word}" for word, count in counts.most_common())
