"""A Hydra multirun of searches, or of whole models: the process that starts it and sums it up."""

import contextlib
import dataclasses
import os
import shlex
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

import filelock

from autoresearch.cli.arguments import Arguments, literal
from autoresearch.cli.display import Display
from autoresearch.cli.job import new_folder
from autoresearch.cli.launch import under_hydra
from autoresearch.cli.launchers import Supervisor
from autoresearch.cli.report import report_sweep, show_sweep
from autoresearch.cli.sweep_axes import Axes
from autoresearch.cli.sweep_job import Runner
from autoresearch.errors import UsageError
from autoresearch.store.folder import LOCK, MULTIRUN, PAGE, RESULTS, holds_run, writable_folder
from autoresearch.store.sweep import (
    JOB,
    Job,
    Process,
    State,
    holds_sweep,
    keep_job,
    read_sweep,
    refuse_newer,
)

_POLL_S = 1.0


def sweep(arguments: Arguments) -> int:
    if (folder := arguments.paths.get("run")) is None:
        folder = new_folder("sweep")
        arguments.words.append(f"run={folder}")
    if holds_run(folder):
        raise UsageError(f"{folder} is a single run, not a sweep: leave out -m")
    axes, display = Axes.of(arguments), Display()
    runner = Runner(axes, folder.absolute())
    supervisor = Supervisor(runner)
    overrides = [*axes.overrides, f"hydra.sweep.dir={literal(str(runner.folder))}"]
    with _held(folder):
        try:
            with supervisor.installed(), _watching(supervisor, folder, display):
                under_hydra(runner.run, arguments.flags, overrides)
        except KeyboardInterrupt:
            _conclude(supervisor, folder, display)
            again = shlex.join(["python", "-m", "autoresearch", *arguments.words])
            display.say(f"\nStopped. To go on: {again}")
            raise
        except ValueError:
            if {job.message for job in supervisor.jobs} != {"untimed"}:
                raise
            raise UsageError(
                "no job was timed, so the sweeper has nothing to optimise: run it where the "
                "backend has its device"
            ) from None
        _conclude(supervisor, folder, display)
    return 1 if any(job.state is State.FAILED for job in supervisor.jobs) else 0


@contextlib.contextmanager
def _held(folder: Path) -> Iterator[None]:
    if holds_sweep(folder):
        refuse_newer(folder)
    else:
        for name in filter(lambda name: (folder / name).exists(), (PAGE, RESULTS)):
            raise UsageError(f"{folder} holds {name} but is no sweep: give another run=")
    with writable_folder(folder):
        try:
            lock = filelock.FileLock(folder / LOCK, blocking=False).acquire()
        except filelock.Timeout:
            raise UsageError(f"{folder} is in use: wait, or give another run=") from None
        with lock:
            try:
                yield
            finally:
                for name in () if holds_sweep(folder) else (LOCK, MULTIRUN):
                    (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def _watching(supervisor: Supervisor, folder: Path, display: Display) -> Iterator[None]:
    """As a job gets its device and as it ends: a new page, and a line if it runs elsewhere."""
    ended, own = threading.Event(), Process.own()

    def watch() -> None:
        told: dict[str, str] = {}
        while not ended.wait(_POLL_S):
            with contextlib.suppress(OSError, UsageError):  # A cluster's files may lag.
                changed = [job for job in supervisor.jobs if told.get(job.name) != _line(job)]
                for job in changed:
                    told[job.name] = _line(job)
                    if job.process not in (None, own):
                        display.say(told[job.name])
                if changed:
                    report_sweep(folder)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _line(job: Job) -> str:
    if job.state is State.RUNNING and job.process:
        doing = f"running on {job.device}" if job.device else f"started on {job.process.host}"
        return f"{job.name}: {doing}"
    return f"{job.name}: {job.state}: {job.message}".removesuffix(": ")


def _conclude(supervisor: Supervisor, folder: Path, display: Display) -> None:
    if not supervisor.names:
        return
    for job in read_sweep(folder).jobs:
        if job.name not in supervisor.names:
            if os.listdir(folder / job.name) == [JOB]:  # An earlier command's, and never begun.
                shutil.rmtree(folder / job.name)
        elif job.state is State.RUNNING:
            keep_job(folder, dataclasses.replace(job, state=State.INTERRUPTED))
    jobs = supervisor.jobs
    done = [job for job in jobs if job.state is State.DONE]
    display.say(f"\n{len(done)} of {len(jobs)} jobs done, in {folder}", "bold")
    for job in jobs:
        if job.state in (State.FAILED, State.INTERRUPTED):
            display.say(f"  {_line(job)}")
    show_sweep(folder, display)
    display.field("report", str(folder / PAGE))
