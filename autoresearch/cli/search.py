"""The search command, alone or as a sweep."""

import functools
import hashlib
import os
import re
import secrets
import shlex
import time
import traceback
from pathlib import Path
from typing import Any

from autoresearch import catalogue
from autoresearch.cli import config, resume
from autoresearch.cli.arguments import Arguments
from autoresearch.cli.display import Display
from autoresearch.cli.launch import is_sweep, launch, literal
from autoresearch.errors import Rejection, UsageError
from autoresearch.report import wording
from autoresearch.report.publish import publish
from autoresearch.report.summary import best_file
from autoresearch.search.loop import Plan, Result, Search
from autoresearch.store.folder import holds_run, open_run

_LONGEST_NAME = 120


def search(arguments: Arguments) -> int:
    folder, overrides = arguments.paths.get("run"), list(arguments.overrides)
    if folder and not arguments.sweep and (stored := resume.stored_config(folder)):
        for group in ("task", "backend"):
            if not arguments.has(group):
                overrides.insert(0, f"{group}={stored[group]['name']}")
    elif not arguments.has("task"):
        where = f"{folder} holds no run to go on with, so " if folder else ""
        raise UsageError(f"{where}name a task: task={'|'.join(config.choices('task'))}")
    overrides = config.with_backend(overrides)
    if arguments.sweep:
        return _sweep(arguments, overrides, folder or _new_folder("sweep"))
    found: list[bool] = []

    def job(values: dict[str, Any], own: list[str]) -> None:
        result = _run(values, own, folder or _new_folder(values["task"]["name"]), arguments)
        found.append(_has_winners(result))

    launch(job, arguments.flags, overrides)
    return 0 if all(found) else 1


def _sweep(arguments: Arguments, overrides: list[str], folder: Path) -> int:
    if holds_run(folder):
        raise UsageError(f"{folder} is a single run, not a sweep: leave out -m, or give a new run=")
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"cannot write to {folder}: give another run=")
    display = Display()
    # Left out of the jobs' names: what the user did not write, and what a resume may change.
    changeable = tuple(f"{group}." for group in resume.CHANGEABLE)
    unnamed = {*overrides} - {*arguments.overrides} | {
        override.partition("=")[0]
        for override in overrides
        if override.startswith(changeable) and not is_sweep(override)
    }
    lines: list[str] = []
    failures: list[str] = []

    def job(values: dict[str, Any], own: list[str]) -> float | None:
        name = job_name(
            [
                override
                for override in own
                if unnamed.isdisjoint({override, override.partition("=")[0]})
            ]
        )
        display.say(f"\n== {name}", "bold")
        result = None
        try:
            result = _run(values, own, folder / name, arguments)
            text = wording.outcome(result.standings[0])[0]
        except UsageError as error:
            text = f"error: {error}"
            display.say(text, "red")
        except Exception as error:
            traceback.print_exc()
            text = f"error: {error!r}"
        lines.append(f"{name}: {text}")
        if result is None or not _has_winners(result):
            failures.append(name)
            return None
        champion = result.standings[0].champion
        measured = champion and champion.findings.measurement
        return measured.speedup.ratio if measured else None

    try:
        launch(job, arguments.flags, [*overrides, f"hydra.sweep.dir={literal(str(folder))}"])
    except OSError as error:
        raise UsageError(
            f"cannot write to {folder} ({error.strerror}): give another run="
        ) from None
    if lines:
        display.say(
            f"\n{len(lines) - len(failures)} of {len(lines)} jobs done, in {folder}", "bold"
        )
    for line in lines:
        display.say(f"  {line}")
    return 1 if failures else 0


def job_name(overrides: list[str]) -> str:
    name = ",".join(sorted(overrides))
    safe = re.sub(r"[^\w.,=+-]", "_", name)
    if safe == name and len(name) <= _LONGEST_NAME:
        return name
    return f"{safe[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _new_folder(name: str) -> Path:
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def _has_winners(result: Result) -> bool:
    return all(standing.champion for standing in result.standings)


def _run(values: dict[str, Any], overrides: list[str], path: Path, arguments: Arguments) -> Result:
    values = resume.resumed(path, values, overrides)
    settings = config.build(values)
    try:
        start = arguments.paths.get("start")
        plan = Plan(
            settings.backend,
            (settings.task,),
            settings.budget,
            settings.search,
            settings.judge,
            settings.seed,
            resume.to_store(values, settings),
            catalogue.load_kernel(start, settings.backend) if start else None,
        )
        with open_run(path) as folder, Display() as display:
            result = Search(plan, folder, display, functools.partial(publish, folder)).run()
    except Rejection as failure:
        raise UsageError(str(failure)) from None
    except KeyboardInterrupt:
        if holds_run(path):
            again = "the same command" if arguments.sweep else "python -m autoresearch"
            where = shlex.quote(f"run={path.parent if arguments.sweep else path}")
            Display().say(f"\nStopped. To go on: {again} {where}")
        raise
    for place, standing in enumerate(result.standings):
        verdict, lines = wording.outcome(standing)
        if standing.champion:
            lines.append(("file", str(path / best_file(place))))
        lines.append(("report", str(path / "report.html")))
        display.conclusion(f"{standing.workload.label} on {result.device.name}", verdict, lines)
    return result
