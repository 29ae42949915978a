"""A sweep's folder: a subfolder a job, each with its record. docs/sweeps.md describes it.

No file is shared between jobs, so they need no lock, whichever machines they run on.
"""

import contextlib
import dataclasses
import enum
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec
import psutil

from autoresearch.errors import UsageError
from autoresearch.store.files import Versioned, as_json, read_json, replace_file, too_new

FORMAT = 1
SWEEP, JOB, LOG = "sweep.json", "job.json", "job.log"


class State(enum.StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    DONE = "done"
    FAILED = "failed"

    @property
    def has_ended(self) -> bool:
        return self in (State.DONE, State.FAILED)


@dataclass(frozen=True)
class Process:
    host: str
    pid: int

    @classmethod
    def own(cls) -> Self:
        return cls(socket.gethostname(), os.getpid())

    @property
    def is_gone(self) -> bool:
        """False for another machine's, of which we know nothing."""
        return self.host == socket.gethostname() and not psutil.pid_exists(self.pid)


@dataclass(frozen=True)
class Job:
    name: str
    """Of its subfolder, which is a run's folder once the search has begun."""
    number: int
    settings: dict[str, str]
    """Its overrides, by key, with no quoting."""
    state: State = State.PENDING
    message: str = ""
    """One line: the verdict if it is done, and the cause if it failed."""
    objective: float | None = None
    """The speedup over the best library; the geometric mean, if there are several shapes."""
    device: str | None = None
    """Which of the machine's devices it was given."""
    process: Process | None = None
    terms: str = ""
    """A digest of its files and changeable keys. With the same, a job that is done stays so."""


@dataclass(frozen=True)
class _Identity(Versioned):
    command: list[str]


@dataclass(frozen=True)
class Sweep:
    path: Path
    command: list[str]
    """The words after `python -m autoresearch` that last ran it."""
    jobs: list[Job]
    warnings: list[str]
    """Of subfolders that look like jobs, and are left out."""

    @property
    def varied(self) -> list[str]:
        """The keys that tell its jobs apart."""
        keys = dict.fromkeys(key for job in self.jobs for key in job.settings)
        return [key for key in keys if len({job.settings.get(key) for job in self.jobs}) > 1]

    def folder(self, job: Job) -> Path:
        return self.path / job.name


def holds_sweep(path: Path) -> bool:
    return os.path.isfile(path / SWEEP)


def refuse_newer(path: Path) -> None:
    """A damaged record passes, since the sweep's command writes it anew."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        if msgspec.json.decode((path / SWEEP).read_bytes(), type=Versioned).format > FORMAT:
            raise too_new(path)


def stored_command(path: Path) -> list[str]:
    refuse_newer(path)
    return read_json(path / SWEEP, _Identity).command


def read_sweep(path: Path) -> Sweep:
    """Safe while the sweep runs."""
    command = stored_command(path)
    jobs, warnings = [], []
    for folder in sorted(path.iterdir()):
        try:
            jobs.append(_job_in(folder))
        except UsageError as error:
            warnings.append(f"{folder.name} is passed over: {error}")
    ordered = sorted(filter(None, jobs), key=lambda job: (job.number, job.name))
    return Sweep(path, command, ordered, warnings)


def read_job(folder: Path) -> Job | None:
    """None too if its record is damaged, since the run in the folder can still go on."""
    with contextlib.suppress(UsageError):
        return _job_in(folder)
    return None


def _job_in(folder: Path) -> Job | None:
    if not os.path.isfile(folder / JOB):
        return None
    try:
        job = read_json(folder / JOB, Job)
    except UsageError:
        raise UsageError(f"its {JOB} is damaged, which the sweep's command mends") from None
    original = folder.parent / job.name
    if os.path.isfile(original / JOB) and not original.samefile(folder):
        raise UsageError(f"it is a copy of {job.name}")
    job = dataclasses.replace(job, name=folder.name)
    killed = job.state is State.RUNNING and job.process and job.process.is_gone
    return dataclasses.replace(job, state=State.INTERRUPTED) if killed else job


def keep_command(path: Path, command: list[str]) -> None:
    replace_file(path / SWEEP, as_json(_Identity(FORMAT, command)))


def keep_job(path: Path, job: Job) -> None:
    replace_file(path / job.name / JOB, as_json(job))
