"""The search command."""

from typing import Any

from autoresearch.cli import resume
from autoresearch.cli.arguments import Arguments, key_of
from autoresearch.cli.launch import launch
from autoresearch.errors import UsageError


def search(arguments: Arguments) -> int:
    folder = arguments.paths.get("run")
    resuming = folder and resume.stored_config(folder)
    if not (resuming and "model" in resuming):
        for key in (key_of(each) for each in arguments.overrides if each.startswith("model.")):
            raise UsageError(f"{key} belongs to model, as in: model model=ORG/NAME {key}=...")
    if (original := arguments.paths.get("replay")) and not resuming:
        arguments.overrides[:0] = resume.of_replay(original, arguments)
    overrides = resume.with_stored_choices(folder, arguments)
    found: list[bool] = []

    def job(values: dict[str, Any], own: list[str]) -> None:
        # Imported only now, so that Hydra's errors do not wait for the engine.
        from autoresearch.cli.job import new_folder, run_job, succeeded

        result = run_job(values, own, folder or new_folder(values["task"]["name"]), arguments)
        found.append(succeeded(result))

    launch(job, arguments.flags, overrides)
    return 0 if all(found) else 1
