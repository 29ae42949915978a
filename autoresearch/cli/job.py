"""One search, from its resolved configuration to its closing lines."""

import functools
import secrets
import shlex
import time
from pathlib import Path
from typing import Any

from autoresearch.cli import config, resume
from autoresearch.cli.arguments import Arguments
from autoresearch.cli.display import Display
from autoresearch.cli.kernel_file import screened_kernel
from autoresearch.errors import Rejection, UsageError
from autoresearch.report import wording
from autoresearch.report.publish import publish
from autoresearch.report.summary import best_file
from autoresearch.search.loop import Plan, Result, Search
from autoresearch.store.folder import holds_run, open_run


def new_folder(name: str) -> Path:
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def has_winners(result: Result) -> bool:
    return all(standing.champion for standing in result.standings)


def run_job(
    values: dict[str, Any], overrides: list[str], path: Path, arguments: Arguments
) -> Result:
    values = resume.resumed(path, values, overrides)
    settings = config.build(values)
    try:
        start, named = arguments.paths.get("start"), arguments.has("backend")
        plan = Plan(
            settings.backend,
            (settings.task,),
            settings.budget,
            settings.search,
            settings.judge,
            settings.seed,
            resume.to_store(values, settings),
            screened_kernel(start, settings.backend, backend_named=named) if start else None,
        )
        with open_run(path) as folder, Display() as display:
            result = Search(plan, folder, display, functools.partial(publish, folder)).run()
    except Rejection as failure:
        raise UsageError(str(failure)) from None
    except KeyboardInterrupt:
        if holds_run(path):
            again = "the same command" if arguments.sweep else "python -m autoresearch"
            where = shlex.quote(f"run={path.parent if arguments.sweep else path}")
            state = "" if (path / best_file(0)).exists() else " before any kernel was kept"
            Display().say(f"\nStopped{state}. To go on: {again} {where}")
        raise
    for place, standing in enumerate(result.standings):
        verdict, lines = wording.outcome(standing)
        if standing.champion:
            lines.append(("file", str(path / best_file(place))))
        lines.append(("report", str(path / "report.html")))
        display.conclusion(f"{standing.workload.label} on {result.device.name}", verdict, lines)
    return result
