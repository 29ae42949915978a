"""The export command: finds a run's winners, and hands them to a format. It needs no device."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from autoresearch.cli import config
from autoresearch.cli.arguments import Arguments, uninterpolated
from autoresearch.cli.display import Display
from autoresearch.errors import UsageError, unknown
from autoresearch.exporting import Say, Winner
from autoresearch.kernel import Candidate
from autoresearch.store.files import read_json
from autoresearch.store.folder import RunFolder, holds_run
from autoresearch.task import Option, Sizes

_KEYS = ("format", "undo")


@dataclass(frozen=True)
class _Best:
    trial: int | None = None
    file: str | None = None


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


def export(arguments: Arguments) -> int:
    if arguments.flags:
        raise UsageError(f"export takes no {arguments.flags[0]}")
    keys = {key: value.lower() for key, _, value in (o.partition("=") for o in arguments.overrides)}
    for key in keys.keys() - _KEYS:
        raise unknown("key", key, [*_KEYS, "run", "checkout"])
    backends = config.backends()
    owners = {name: owner for owner, backend in backends.items() for name in backend.export_formats}
    if (name := keys.get("format")) is None:
        raise UsageError(f"export needs a format: format={'|'.join(owners)}")
    if name not in owners:
        raise unknown("format", name, owners)
    if (undo := keys.get("undo", "false")) not in ("true", "false"):
        raise UsageError(f"undo={undo} must be true or false")
    chosen, say = backends[owners[name]].export_formats[name], Display().say
    if undo == "true":
        chosen.undo(arguments.paths, say)
        return 0
    if (path := arguments.paths.get("run")) is None:
        raise UsageError(f"export needs a run, such as: export run=runs/NAME format={name}")
    winners = [winner for run in _runs(path) for winner in _winners(run, name, owners[name], say)]
    return 0 if chosen.write(winners, arguments.paths, say) else 1


def _as_text(settings: dict[str, Option]) -> dict[str, Option]:
    return {k: uninterpolated(v) if isinstance(v, str) else v for k, v in settings.items()}


def _runs(path: Path) -> list[Path]:
    """The run itself, or those of a sweep."""
    if runs := [path] if holds_run(path) else sorted(filter(holds_run, path.glob("*"))):
        return runs
    raise UsageError(f"{path} holds no run, and no folders of runs")


def _winners(path: Path, name: str, backend: str, say: Say) -> Iterator[Winner]:
    folder = RunFolder(path)
    if (conditions := folder.conditions) is None or not (path / "summary.json").is_file():
        say(f"{path}: left out: it has no result yet")
        return
    summary = read_json(path / "summary.json", _Summary)
    if summary.backend != backend:
        raise UsageError(
            f"{path} is a run of backend={summary.backend}, and format={name} is for {backend}"
        )
    trials = {trial.number: trial for trial in folder.trials.records}
    found = {verdict.trial: verdict.findings for verdict in folder.verdicts.records}
    for entry in summary.workloads or [read_json(path / "summary.json", _Workload)]:
        if entry.task not in config.choices("task"):
            say(f"{path}: left out: {entry.task} is not one of the shipped tasks")
            continue
        settings: dict[str, Option] = {**entry.sizes, **entry.options, "dtype": entry.dtype}
        usual = config.default_task(entry.task, backend)
        # Not through the configuration, in which a stranger's folder could name code to import.
        for key in settings.keys() - {*usual.sizes, *usual.options, "dtype"}:
            raise UsageError(f"{path / 'summary.json'}: {entry.task} has no setting {key!r}")
        workload = config.typed("task", _as_text(settings), type(usual))
        number = entry.best.trial if entry.best.file else None
        if number not in trials or not (findings := found.get(number)):
            say(f"{workload.label}: left out: it has no verified winner")
            continue
        trial = trials[number]
        candidate = Candidate(folder.kernel(trial.kernel, trial.source_hash), trial.params)
        yield Winner(workload, candidate, conditions.device, findings.measurement)
