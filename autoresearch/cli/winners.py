"""The verified winners of a run, or of a sweep's runs, from their folders alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from autoresearch import shipped
from autoresearch.cli import config
from autoresearch.cli.arguments import uninterpolated
from autoresearch.custom import opening
from autoresearch.custom.definition import NAME
from autoresearch.custom.tasks import example
from autoresearch.errors import UsageError
from autoresearch.exporting import Say, Winner
from autoresearch.kernel import Candidate
from autoresearch.model.record import Fate
from autoresearch.store.files import read_json
from autoresearch.store.folder import SUMMARY, RunFolder, holds_run, stored_proof
from autoresearch.task import Option, Sizes, Task


@dataclass(frozen=True)
class _Best:
    trial: int | None = None
    file: str | None = None
    runs: str | None = None


@dataclass(frozen=True)
class _Workload:
    task: str
    sizes: Sizes
    dtype: str
    options: dict[str, Option]
    best: _Best


@dataclass(frozen=True)
class _Summary:
    backend: str
    workloads: list[_Workload] = field(default_factory=list)


def runs_by_backend(path: Path, say: Say) -> dict[str, list[Path]]:
    """The run itself, or those of a sweep, but for any that has no result."""
    if not (runs := [path] if holds_run(path) else sorted(filter(holds_run, path.glob("*")))):
        raise UsageError(f"{path} holds no run, and no folders of runs")
    found: dict[str, list[Path]] = {}
    for run in runs:
        if RunFolder(run).conditions and (run / SUMMARY).is_file():
            found.setdefault(read_json(run / SUMMARY, _Summary).backend, []).append(run)
        else:
            say(f"{run}: left out: it has no result yet")
    return found


def winners(path: Path, say: Say) -> Iterator[Winner]:
    """From the sources that are stored by their hashes, and never from `best.py`."""
    folder, summary = RunFolder(path), read_json(path / SUMMARY, _Summary)
    assert folder.conditions is not None
    device = folder.conditions.device
    trials = {(trial.workload, trial.number): trial for trial in folder.trials.records}
    found = {verdict.trial: verdict.findings for verdict in folder.verdicts.records}
    phases = proof.phases if (proof := stored_proof(path)) else []
    spoilers = {p.workload for phase in phases for p in phase.placements if p.fate is Fate.WRONG}
    for entry in summary.workloads or [read_json(path / SUMMARY, _Workload)]:
        if entry.task not in (*config.choices("task"), NAME):
            say(f"{path}: left out: {entry.task} is not one of the shipped tasks")
            continue
        workload, best = _workload(path, entry, summary.backend), entry.best
        trial = trials.get((workload.label, best.trial or 0))
        if not (best.file and trial and (findings := found.get(trial.number))):
            say(f"{workload.label}: left out: it has no verified winner")
        elif workload.label in spoilers:
            say(f"{workload.label}: left out: the model's outputs were wrong with it")
        else:
            candidate = Candidate(folder.kernel(trial.kernel, trial.source_hash), trial.params)
            file, lost = path / Path(best.file).name, best.runs == "framework"
            yield Winner(workload, candidate, device, findings.measurement, file, lost)


def _workload(path: Path, entry: _Workload, backend: str) -> Task:
    settings: dict[str, Option] = {**entry.sizes, **entry.options, "dtype": entry.dtype}
    if entry.task == NAME:
        usual: Task = example(opening.kept(path), shipped.backend(backend))
    else:
        usual = config.default_task(entry.task, backend)
    # Not through the configuration, in which a stranger's folder could name code to import.
    for key in settings.keys() - {*usual.sizes, *usual.options, "dtype"}:
        raise UsageError(f"{path / SUMMARY}: {entry.task} has no setting {key!r}")
    as_text = {k: uninterpolated(v) if isinstance(v, str) else v for k, v in settings.items()}
    return config.typed("task", as_text, type(usual))
