"""The run: one scheduler hands the budget to the workloads' studies. It knows no device."""

from collections.abc import Callable
from dataclasses import dataclass

import threadpoolctl

from autoresearch import catalogue
from autoresearch.backend import Backend, Device
from autoresearch.errors import UsageError
from autoresearch.judge.examiner import Examiner
from autoresearch.judge.lab import Lab
from autoresearch.judge.screen import screen
from autoresearch.kernel import Kernel
from autoresearch.search.budget import Meter
from autoresearch.search.progress import Observer, Standing
from autoresearch.search.study import Study
from autoresearch.settings import Budget, JudgeSettings, SearchSettings
from autoresearch.store.folder import RunFolder
from autoresearch.task import Task

# Changing workload costs a new reference, so each keeps the device for a while.
_SLICE_S = 5.0


@dataclass(frozen=True)
class Plan:
    backend: Backend
    workloads: tuple[Task, ...]
    """Of one task, or of several if `start` is not given."""
    budget: Budget
    search: SearchSettings
    judge: JudgeSettings
    seed: int
    config: str
    """The resolved configuration, to be stored with the run."""
    start: Kernel | None = None


@dataclass(frozen=True)
class Result:
    backend: Backend
    device: Device
    standings: list[Standing]
    warnings: list[str]
    elapsed_s: float


class Search:
    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        observer: Observer,
        publish: Callable[[Result, bool], None],
    ) -> None:
        """`publish` gets the result at each new best, and with True as the run ends or stops."""
        self._plan, self._folder = plan, folder
        self._observer, self._publish = observer, publish
        self._meter = Meter(plan.budget, folder)
        self._studies: list[Study] = []
        self._warnings: list[str] = []
        self._lab: Lab

    def run(self) -> Result:
        plan = self._plan
        kernels = self._kernels()
        self._observer.doing("starting the judge")
        with (
            threadpoolctl.threadpool_limits(1),  # The tuner must not disturb a timing on the host.
            Lab(plan.backend, plan.judge, plan.search.compilers) as self._lab,
        ):
            self._open(kernels)
            try:
                self._tune()
                for study in self._studies:
                    study.finish()
                self._warn_of_rivals()
            except KeyboardInterrupt:
                self._publish(self._result(), True)
                raise
        self._publish(self._result(), True)
        return self._result()

    def _kernels(self) -> dict[str, list[Kernel]]:
        """For each task's name, the kernels to start from."""
        plan, stored = self._plan, self._folder.starting_kernels
        tasks = {workload.name: workload for workload in plan.workloads}
        for workload in tasks.values():
            catalogue.baselines(plan.backend, workload)
        if stored and plan.start and [plan.start.hash] != [k.hash for _, k in stored]:
            raise UsageError(
                f"{self._folder.path} did not start from this {plan.start.name}: leave start= out "
                "to go on with it, or give a new run="
            )
        if stored:
            kernels = {task: [k for owner, k in stored if owner == task] for task in tasks}
        elif plan.start:
            kernels = {task: [plan.start] for task in tasks}
        else:
            kernels = {task: catalogue.shipped_kernels(plan.backend, task) for task in tasks}
        for group in kernels.values():
            for kernel in group:
                screen(kernel, plan.backend)
        return kernels

    def _open(self, kernels: dict[str, list[Kernel]]) -> None:
        plan, lab = self._plan, self._lab
        for workload in plan.workloads:
            lab.admit(workload)
        self._folder.require_device(lab.device.name)
        self._observer.started(lab.device)
        examiner = Examiner(lab)
        for workload in plan.workloads:
            study = Study(
                workload,
                kernels[workload.name],
                examiner,
                self._folder,
                self._meter,
                self._observer,
                lambda: self._publish(self._result(), False),
            )
            excuses = study.prepare(plan.search, plan.seed)
            if len(excuses) == len(kernels[workload.name]):
                raise UsageError(
                    "; ".join(excuses) or f"no kernel for {workload.name}: give start="
                )
            for excuse in excuses:
                self._observer.note(excuse)
            self._studies.append(study)
        named = [(task, kernel) for task, group in kernels.items() for kernel in group]
        self._folder.begin(lab.device.name, named, plan.config)
        for warning in lab.warnings:
            self._warn(warning)
        self._warn_of_rivals()
        if self._ended() is None:  # These compile while the libraries are timed.
            self._studies[0].propose(self._meter.trials_left / len(self._studies))
        for study in self._studies:
            study.measure_baseline()
            for warning in study.standing.baseline.warnings if study.standing.baseline else []:
                self._warn(warning)
            study.restore()

    def _tune(self) -> None:
        active = list(self._studies)
        while active and self._ended() is None:
            study = min(active, key=lambda study: study.seconds)
            self._give_slice(study, self._meter.trials_left / len(active))
            if study.exhausted:
                active.remove(study)
        self._observer.note((self._ended() or "nothing is left to try") + ": settling the winner")
        for study in self._studies:
            study.abandon_builds()

    def _give_slice(self, study: Study, trials: float) -> None:
        until, last = study.seconds + _SLICE_S, len(study.standing.trials) + trials
        while study.seconds < until and self._ended() is None:
            study.propose(last - len(study.standing.trials))
            if not study.building:
                return
            study.step(patience_s=1.0)
            if self._meter.seconds_left > 3 * self._closing_s():
                study.promote_if_due()

    def _closing_s(self) -> float:
        return sum(2 * study.promotion_s for study in self._studies)

    def _ended(self) -> str | None:
        if self._meter.trials_left <= 0:
            return "budget.trials is reached"
        # However short the budget, a run that has no trial yet gets one.
        if self._meter.seconds_left <= self._closing_s() and self._folder.trials.records:
            return "budget.minutes is reached"
        return None

    def _warn_of_rivals(self) -> None:
        if self._lab.device.timed and (warning := self._lab.rivals()):
            self._warn(warning)

    def _warn(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.append(warning)
            self._observer.warning(warning)

    def _result(self) -> Result:
        standings = [study.standing for study in self._studies]
        backend, device = self._plan.backend, self._lab.device
        return Result(backend, device, standings, self._warnings, self._meter.elapsed_s)
