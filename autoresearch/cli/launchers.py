"""Stands between Hydra's sweeper and its launcher, whichever they are.

It records jobs before they start, launches none that is settled, and gives the sweeper a result for
each, so that no job's death ends the sweep. Hydra has no hook there, so two methods are wrapped.
"""

import contextlib
import dataclasses
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig

from autoresearch.cli.submitit_jobs import Submitted
from autoresearch.cli.sweep_job import Runner, is_settled
from autoresearch.errors import UsageError
from autoresearch.store.sweep import Job, State, keep_command, keep_job, read_job

_KILLED = "its process was killed or crashed: if memory ran out, give the job more"


class Supervisor(Launcher):
    def __init__(self, runner: Runner) -> None:
        self._runner, self._folder = runner, runner.folder
        self.names: list[str] = []
        """The jobs that this command has asked for."""
        self._launcher: Launcher

    @property
    def jobs(self) -> list[Job]:
        return list(filter(None, map(self._job, self.names)))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def supervised(usual: Callable[..., Launcher], plugins: Plugins, **given: Any) -> Launcher:
            self._launcher = usual(plugins, **given)
            if _is_submitit(self._launcher) and "%" in str(self._folder):
                raise UsageError(
                    f"submitit would rewrite the % in {self._folder}: give another run="
                )
            self.setup(**given)
            return self

        with _wrapped(Plugins, "instantiate_launcher", supervised):
            yield

    def setup(self, *, hydra_context: HydraContext, config: DictConfig, **_: Any) -> None:
        self._loader, self._config = hydra_context.config_loader, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        keep_command(self._folder, self._runner.axes.arguments.words)
        names, due = [], {}
        for number, overrides in enumerate(job_overrides, initial_job_idx):
            job = self._runner.axes.job(overrides, number)
            names.append(job.name)
            if job.name not in self.names and self._enrol(job, overrides):  # Optuna repeats itself.
                due[job.name] = overrides
        self._run(due, initial_job_idx)
        return [_result(self._job(name)) for name in names]

    def _job(self, name: str) -> Job | None:
        return read_job(self._folder / name)

    def _enrol(self, job: Job, overrides: Sequence[str]) -> bool:
        """Returns whether it has work to do."""
        known, path = self._job(job.name), self._folder / job.name
        if os.path.lexists(path) and not path.is_dir():
            raise UsageError(f"{path} is in the way of a job's folder: move it")
        settled = False
        if known and known.state is State.DONE:
            composed = self._loader.load_sweep_config(self._config, [*overrides])
            known = dataclasses.replace(known, number=job.number, settings=job.settings)
            settled = is_settled(known, path, composed)
        if known and settled:
            keep_job(self._folder, known)
        elif not (known and known.state is State.RUNNING):
            keep_job(self._folder, job)
        self.names.append(job.name)
        return not settled

    def _run(self, due: dict[str, Sequence[str]], index: int) -> None:
        if not due:
            return
        try:
            with _tolerant(self._launcher):
                returns = self._launcher.launch(list(due.values()), initial_job_idx=index)
        except BrokenProcessPool:
            self._find_the_killer(due, index)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or repr(error)
            raise UsageError(f"hydra/launcher failed: {cause}; see docs/sweeps.md") from None
        else:
            for name, returned in zip(due, returns, strict=True):
                failed = returned.status is JobStatus.FAILED
                self._fail_unless_ended(name, str(returned._return_value) if failed else _KILLED)

    def _find_the_killer(self, due: dict[str, Sequence[str]], index: int) -> None:
        """joblib ends all its workers when one dies, so those that were running go again alone."""
        left = [job for job in self.jobs if job.name in due and not job.state.has_ended]
        suspects = [job.name for job in left if job.state is not State.PENDING]
        if len(due) == 1:
            self._fail_unless_ended(next(iter(due)), _KILLED)
            return
        suspects = suspects or [job.name for job in left[:1]]
        for name in suspects:
            self._run({name: due[name]}, index)
        self._run({job.name: due[job.name] for job in left if job.name not in suspects}, index)

    def _fail_unless_ended(self, name: str, cause: str) -> None:
        if (job := self._job(name)) and not job.state.has_ended:
            message = cause.strip().partition("\n")[0]
            keep_job(self._folder, dataclasses.replace(job, state=State.FAILED, message=message))


def _result(job: Job | None) -> JobReturn:
    """An optimiser learns nothing from a failed trial, and would go on proposing its like."""
    objective = job.objective if job and job.state is State.DONE else 0.0
    return JobReturn(status=JobStatus.COMPLETED, _return_value=objective)


def _is_submitit(launcher: Launcher) -> bool:
    return "submitit" in type(launcher).__module__


@contextlib.contextmanager
def _tolerant(launcher: Launcher) -> Iterator[None]:
    """Hydra's submitit launcher would stop waiting at the first dead job, and cancels none."""
    if not _is_submitit(launcher):
        yield
        return
    import submitit

    jobs: list[Any] = []

    def submit(usual: Callable[..., list[Any]], *arguments: Any) -> list[Submitted]:
        # A local job is cancelled by SIGINT. After a script's `&` it would inherit ignoring that.
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            jobs.extend(usual(*arguments))
        finally:
            signal.signal(signal.SIGINT, inherited)
        return list(map(Submitted, jobs))

    try:
        with _wrapped(submitit.Executor, "map_array", submit):
            yield
    except KeyboardInterrupt:
        for job in jobs:
            job.cancel(check=False)
        raise


@contextlib.contextmanager
def _wrapped(owner: type, name: str, wrapper: Callable[..., object]) -> Iterator[None]:
    usual = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **named: wrapper(usual, *arguments, **named))
    try:
        yield
    finally:
        setattr(owner, name, usual)
