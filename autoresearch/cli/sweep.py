"""A Hydra multirun: a folder a job, and a failed job does not end the others."""

import hashlib
import re
import traceback
from pathlib import Path
from typing import Any

from autoresearch.cli import resume
from autoresearch.cli.arguments import Arguments, key_of, literal
from autoresearch.cli.display import Display
from autoresearch.cli.job import run_job, succeeded
from autoresearch.cli.launch import is_sweep, launch
from autoresearch.errors import UsageError
from autoresearch.report import wording
from autoresearch.store.folder import SWEEP, writable_folder

_LONGEST_NAME = 120


def sweep(arguments: Arguments, overrides: list[str], folder: Path) -> int:
    display = Display()
    naming = {key_of(override) for override in arguments.overrides if _names_jobs(override)}
    lines: list[str] = []
    failures: list[str] = []

    def job(values: dict[str, Any], own: list[str]) -> float | None:
        name = _folder_name([override for override in own if key_of(override) in naming])
        display.say(f"\n== {name}", "bold")
        result = None
        try:
            result = run_job(values, own, folder / name, arguments)
            text = wording.overall(result.standings)
        except UsageError as error:
            text = f"error: {error}"
            display.say(text, "red")
        except Exception as error:
            traceback.print_exc()
            text = f"error: {error!r}"
        lines.append(f"{name}: {text}")
        if result is None or not succeeded(result):
            failures.append(name)
            return None
        return wording.mean_speedup(result.standings)

    with writable_folder(folder):
        try:
            launch(job, arguments.flags, [*overrides, f"hydra.sweep.dir={literal(str(folder))}"])
        finally:
            if list(folder.iterdir()) == [folder / SWEEP]:  # No job began.
                (folder / SWEEP).unlink()
    if lines:
        done = len(lines) - len(failures)
        display.say(f"\n{done} of {len(lines)} jobs done, in {folder}", "bold")
    for line in lines:
        display.say(f"  {line}")
    return 1 if failures else 0


def _names_jobs(override: str) -> bool:
    """What a resume may change stays out of the jobs' names, unless it tells them apart."""
    return key_of(override).partition(".")[0] not in resume.CHANGEABLE or is_sweep(override)


def _folder_name(overrides: list[str]) -> str:
    name = ",".join(sorted(override.replace("++task.", "task.") for override in overrides))
    safe = re.sub(r"[^\w.,=+-]", "_", name)
    if safe == name and len(name) <= _LONGEST_NAME:
        return name
    return f"{safe[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
