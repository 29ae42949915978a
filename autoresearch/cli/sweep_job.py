"""One job of a sweep, in whichever process the launcher gives it. It records its own fate."""

import contextlib
import dataclasses
import hashlib
import os
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from autoresearch.cli import resume
from autoresearch.cli.display import Display
from autoresearch.cli.model import model
from autoresearch.cli.search import search
from autoresearch.cli.submitit_jobs import EXECUTOR, stopping_when_evicted
from autoresearch.cli.sweep_axes import KNOWN_BY_CONTENT, Axes
from autoresearch.errors import UsageError
from autoresearch.report.account import Summary
from autoresearch.store.sweep import LOG, Job, Process, State, keep_job, read_job

_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Runner:
    """Made in the sweep's own process, and pickled for the others."""

    axes: Axes
    folder: Path
    controller: Process = field(default_factory=Process.own)
    visible: str | None = field(default_factory=lambda: os.environ.get(_VISIBLE))

    def run(self, composed: DictConfig) -> None:
        overrides = list(HydraConfig.get().overrides.task)
        job = self.axes.job(overrides)
        path = self.folder / job.name
        path.mkdir(exist_ok=True)
        # The same job may still be running for a sweep that was killed.
        turn = filelock.FileLock(path / ".job.lock")
        with stopping_when_evicted(), turn, self._surroundings(path):
            known = read_job(path) or job
            if is_settled(known, path, composed):
                return
            job = dataclasses.replace(
                job, number=known.number, terms=_terms(job, composed), process=Process.own()
            )
            self._attempt(job, overrides)

    def _attempt(self, job: Job, overrides: list[str]) -> None:
        def keep(**changes: Any) -> None:
            nonlocal job
            keep_job(self.folder, job := dataclasses.replace(job, **changes))

        path, display = self.folder / job.name, Display()
        display.say(f"\n== {job.name}", "bold")
        keep(state=State.RUNNING)
        try:
            arguments = self.axes.arguments_of(overrides, path)
            arguments.on_device = lambda name: keep(device=name)
            GlobalHydra.instance().clear()  # The job is a command like any other, Hydra and all.
            status = (model if arguments.command == "model" else search)(arguments)
            summary = Summary.of(path)
        except UsageError as error:
            display.say(f"error: {error}", "red")
            keep(state=State.FAILED, message=" ".join(str(error).split()))
        except Exception as error:
            traceback.print_exc()
            keep(state=State.FAILED, message=repr(error))
        except BaseException:  # Ctrl-C, or it is leaving to be queued again.
            keep(state=State.INTERRUPTED)
            raise
        else:
            if status:
                wrong = summary.verdict == "wrong"
                cause = "the patched model is wrong" if wrong else "no correct kernel was found"
                keep(state=State.FAILED, message=cause)
            else:
                objective = summary.speedup
                text = f"{objective:.3f}× the best library" if objective else "untimed"
                keep(state=State.DONE, message=text, objective=objective)

    @contextlib.contextmanager
    def _surroundings(self, path: Path) -> Iterator[None]:
        if Process.own() == self.controller:
            yield
            return
        if os.environ.get(EXECUTOR) == "local":  # It hides the cards, or ignores ours.
            os.environ.pop(_VISIBLE, None)
            os.environ.update({} if self.visible is None else {_VISIBLE: self.visible})
        with (
            (path / LOG).open("a", buffering=1, encoding="utf-8") as log,
            contextlib.redirect_stdout(log),
            contextlib.redirect_stderr(log),
        ):
            yield


def is_settled(job: Job, path: Path, composed: DictConfig) -> bool:
    """Its run may have gone on by itself since, and been cut short."""
    done = job.state is State.DONE and job.terms == _terms(job, composed)
    return done and (summary := Summary.or_warning(path)).is_final and not summary.is_unproved


def _terms(job: Job, composed: DictConfig) -> str:
    """The user's files count, so that a result is never passed off as that of an edited one.

    Defaults do not, as in a resume, so that a release that changes one reopens no job.
    """
    given = {
        key: OmegaConf.select(composed, key)
        for key in sorted(each.lstrip("~") for each in job.settings)
        if key.partition(".")[0] in resume.CHANGEABLE
    }
    digest = hashlib.sha256(OmegaConf.to_yaml(given).encode())
    for key in KNOWN_BY_CONTENT:
        with contextlib.suppress(KeyError, OSError):
            digest.update(Path(job.settings[key]).read_bytes())
    return digest.hexdigest()[:16]
