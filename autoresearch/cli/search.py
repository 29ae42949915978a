"""The search command."""

from typing import Any

from autoresearch.cli import config, resume
from autoresearch.cli.arguments import Arguments
from autoresearch.cli.job import has_winners, new_folder, run_job
from autoresearch.cli.launch import launch
from autoresearch.cli.sweep import sweep
from autoresearch.errors import UsageError
from autoresearch.store.folder import CONFIG


def search(arguments: Arguments) -> int:
    folder, overrides = arguments.paths.get("run"), list(arguments.overrides)
    if folder and (stored := resume.stored_config(folder)):
        if arguments.sweep:
            raise UsageError(f"{folder} is a single run, not a sweep: leave out -m")
        if arguments.shows_config:
            raise UsageError(f"a run keeps its own configuration: read {folder / CONFIG}")
        for group in ("task", "backend"):
            if not arguments.has(group):
                overrides.insert(0, f"{group}={stored[group]['name']}")
    elif not arguments.has("task"):
        where = f"{folder} holds no run to go on with, so " if folder else ""
        raise UsageError(f"{where}name a task: task={'|'.join(config.choices('task'))}")
    overrides = config.with_backend(overrides)
    if arguments.sweep:
        return sweep(arguments, overrides, folder or new_folder("sweep"))
    found: list[bool] = []

    def job(values: dict[str, Any], own: list[str]) -> None:
        result = run_job(values, own, folder or new_folder(values["task"]["name"]), arguments)
        found.append(has_winners(result))

    launch(job, arguments.flags, overrides)
    return 0 if all(found) else 1
