"""A run that is open on its device: the studies, what was measured of the device, the result."""

import contextlib
import enum
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import threadpoolctl

from autoresearch import catalogue
from autoresearch.backend import Backend, Device
from autoresearch.errors import Rejection, UsageError
from autoresearch.judge.examiner import Examiner
from autoresearch.judge.lab import UNREPEATABLE, Lab
from autoresearch.judge.profile import hardware_counters
from autoresearch.kernel import Kernel
from autoresearch.model.demand import Subject
from autoresearch.model.record import Proof
from autoresearch.rewrite import Usage
from autoresearch.search.budget import Meter
from autoresearch.search.delivery import Delivery, deliveries
from autoresearch.search.first_kernel import first_kernels
from autoresearch.search.librarian import Librarian
from autoresearch.search.progress import Champion, Observer, Standing
from autoresearch.search.shares import weights
from autoresearch.search.study import Study
from autoresearch.settings import Budget, JudgeSettings, SearchSettings
from autoresearch.store.conditions import Conditions, Profile, Yardstick
from autoresearch.store.folder import RunFolder, stored_proof
from autoresearch.store.library import Library
from autoresearch.store.recalled import Recalled
from autoresearch.task import Task
from autoresearch.trial import Status, Trial

# A search goes on this many times as long as verifying a combined file took, before the next.
_TUNING_PER_DELIVERY = 10
# The same for writing the report, which is never done more often than every so many seconds.
_TUNING_PER_REPORT, _REPORT_S = 200, 10.0


class State(enum.StrEnum):
    RUNNING = "running"
    STOPPED = "stopped"
    FINISHED = "finished"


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
    start: tuple[Kernel, ...] | None = None
    """In place of the shipped kernels."""
    subject: Subject | None = None
    spent_s: float = 0.0
    """On surveying the subject."""
    library: Library | None = None
    recalls: bool = True
    """Whether a new run with no `start` also starts from the library. Any run adds to it."""

    @property
    def whole(self) -> bool:
        return bool(self.subject and self.subject.whole)

    def meter(self, folder: RunFolder, *, with_model: bool) -> Meter:
        count = None if self.whole else len(self.workloads)
        return Meter(self.budget, folder, count, with_model=with_model, spent_s=self.spent_s)


@dataclass(frozen=True)
class Result:
    backend: Backend
    device: Device
    standings: list[Standing]
    deliveries: list[Delivery]
    warnings: list[str]
    elapsed_s: float
    usage: Usage
    subject: Subject | None
    proof: Proof | None = None
    """The latest, of a whole model."""
    state: State = State.FINISHED

    @property
    def champions(self) -> dict[Task, Champion]:
        return {each.workload: each.champion for each in self.standings if each.champion}

    @property
    def is_proved(self) -> bool:
        """Whether the proof is of these winners."""
        winners = {each.label: won.exported.hash for each, won in self.champions.items()}
        return self.proof is not None and self.proof.offered == winners

    def delivery(self, standing: Standing) -> Delivery:
        return next(d for d in self.deliveries if any(s is standing for s in d.standings))


Publish = Callable[[Result, bool], None]
"""Gets the result at each new best, and with True when the report is due too."""


class Session:
    def __init__(self, plan: Plan, folder: RunFolder, observer: Observer, publish: Publish) -> None:
        self.plan, self.folder, self.observer = plan, folder, observer
        self.studies: list[Study] = []
        self.rewriting = False
        """Whether new kernels will come, from a model or an agent."""
        self.meter: Meter
        self.lab: Lab
        self.conditions: Conditions
        self._publish = publish
        self._warnings: list[str] = []
        self._refused: dict[Task, str] = {}
        self._ungenerated: dict[Task, str] = {}
        self._can_profile = True
        self._librarian: Librarian | None = None
        self._deliveries: list[Delivery] = []
        self._next_delivery = self._next_report = 0.0

    @contextlib.contextmanager
    def opened(self, meter: Meter) -> Iterator[None]:
        """With the judge started. Nothing is written to the folder before `begin`."""
        plan, self.meter = self.plan, meter
        self._starts = self._starting_kernels()
        self.observer.doing("starting the judge")
        with (
            threadpoolctl.threadpool_limits(1),  # The tuner must not disturb a timing on the host.
            Lab(plan.backend, plan.judge, plan.search.compilers, plan.workloads) as self.lab,
        ):
            for workload in plan.workloads:
                try:
                    self.lab.admit(workload)
                except UsageError as error:
                    self._refused[workload] = str(error).partition(";")[0]
                    if not plan.whole or len(self._refused) == len(plan.workloads):
                        raise
            self.folder.require_device(self.lab.device.name)
            self.observer.started(self.lab.device)
            yield

    def begin(self, *, rewriting: bool) -> None:
        plan, lab, self.rewriting = self.plan, self.lab, rewriting
        demands = plan.subject.demands if plan.subject else {}
        examiner = Examiner(lab, {each: d.weights for each, d in demands.items()})
        if plan.library:
            path = self.folder.path
            self._librarian = Librarian(plan.library, plan.backend, lab.device, path, self.warn)
        starts = {each: self._starts[each.name] for each in plan.workloads}
        if not plan.start:
            starts = {each: catalogue.in_format(group, each) for each, group in starts.items()}
        recalls = {each: self._recall(each, group) for each, group in starts.items()}
        if not (rewriting or plan.whole or self.folder.begun) and plan.start is None:
            led = {each for each, own in recalls.items() if any(entry.leads for entry, _ in own)}
            starts |= self._generated(
                [each for each in starts if not (starts[each] or each in led)]
            )
        for place, workload in enumerate(plan.workloads):
            study = Study(
                workload,
                starts[workload],
                recalls[workload],
                examiner,
                self.folder,
                self.meter,
                self.observer,
                partial(self._new_best, place),
                partial(self._failed, workload),
            )
            study.unserved = self._refused.get(workload)
            self.studies.append(study)
            if not plan.whole and not self.open(study):
                raise UsageError(study.unserved)
        self._deliveries = deliveries([s.standing for s in self.studies], apart=plan.whole)
        named = [(task, kernel) for task, group in self._starts.items() for kernel in group]
        recalled = [pair for own in recalls.values() for pair in own]
        self.folder.begin(lab.device.name, named, plan.config, recalled, plan.workloads[0].files)
        if plan.subject:
            self.folder.keep_inventory(plan.subject.inventory)
        self.conditions = self.folder.conditions or Conditions(lab.device)
        self.conditions.device = lab.device
        self.folder.keep_conditions(self.conditions)
        of_subject = plan.subject.warnings if plan.subject else []
        for warning in [*lab.warnings, *plan.workloads[0].warnings, *of_subject]:
            self.warn(warning)
        for reason in self._refused.values():
            self.warn(f"left out: {reason}")
        self.warn_of_rivals()
        for study in self.studies if plan.whole and lab.device.timed else ():
            if not study.unserved:
                study.standing.ceilings = lab.ceilings(study.standing.workload.ceiling_dtype)

    def open(self, study: Study) -> bool:
        """Let it take part, unless it has no kernel to start from."""
        if study.is_open or study.unserved:
            return study.is_open
        plan, population = self.plan, study.population
        excuses = study.prepare(plan.search, plan.seed, rewriting=self.rewriting)
        # A submission brings its own kernel, and a model can write the first.
        brought = plan.start == () or (self.rewriting and not (plan.whole or population.starts))
        if len(excuses) == len(population.starts) and not brought and not population.rewrites:
            study.unserved = self._lack(study.standing.workload, excuses)
            return False
        for excuse in () if plan.whole else excuses:
            self.observer.note(excuse)
        study.is_open = True
        return True

    @property
    def weights(self) -> dict[Study, float]:
        """Each open study's claim on the budget, as things stand."""
        return {study: gain for study, gain in self.gains.items() if study.is_open}

    @property
    def gains(self) -> dict[Study, float]:
        found = weights([study.standing for study in self.studies], self.plan.subject)
        return {study: found[study.standing.workload] for study in self.studies}

    def measure_baseline(self, study: Study) -> None:
        if not self.lab.device.timed:
            return
        self.observer.doing("timing the libraries")
        standing, workload = study.standing, study.standing.workload
        standing.ceilings = self.lab.ceilings(workload.ceiling_dtype)
        standing.baseline = found = study.examiner.baseline(workload)
        self.observer.baseline(workload, found, standing.ceilings)
        for warning in found.warnings:
            self.warn(f"{warning} ({workload.label})" if len(self.studies) > 1 else warning)
        self.conditions.yardsticks[workload.label] = Yardstick(
            found.name, found.time_us, found.floor_s * 1e6, standing.ceilings
        )
        self.folder.keep_conditions(self.conditions)

    def deliver(self, *, if_due: bool = False) -> None:
        """Bring the file for a list of shapes up to date. It is written only once verified."""
        start = time.monotonic()
        if len(self.studies) == 1 or self.plan.whole or (if_due and start < self._next_delivery):
            return
        self.observer.doing("verifying the combined file at each shape")
        for delivery in self._deliveries:
            if (warnings := delivery.refresh(self.studies[0].examiner)) is not None:
                for warning in warnings:
                    self.warn(warning)
                self.publish(State.RUNNING)
        self._next_delivery = start + _TUNING_PER_DELIVERY * (time.monotonic() - start)

    def warn_of_rivals(self) -> None:
        if self.lab.device.timed and (warning := self.lab.rivals()):
            self.warn(warning)

    def warn(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.append(warning)
            self.observer.warning(warning)

    def report_if_due(self) -> None:
        """Between trials, so that no timing is disturbed."""
        if time.monotonic() >= self._next_report:
            self.publish(State.RUNNING, with_report=True)

    def publish(self, state: State, *, with_report: bool = False) -> Result:
        start = time.monotonic()
        standings = [study.standing for study in self.studies]
        backend, device = self.plan.backend, self.lab.device
        usage = Usage.of(self.folder.requests)
        result = Result(
            backend,
            device,
            standings,
            self._deliveries,
            self._warnings,
            self.meter.elapsed_s,
            usage,
            self.plan.subject,
            stored_proof(self.folder.path),
            state,
        )
        self._publish(result, with_report or state is not State.RUNNING)
        if with_report:
            end = time.monotonic()
            self._next_report = end + max(_REPORT_S, _TUNING_PER_REPORT * (end - start))
        return result

    def _starting_kernels(self) -> dict[str, list[Kernel]]:
        """For each task's name."""
        plan, folder, stored = self.plan, self.folder, self.folder.starting_kernels
        tasks = {workload.name: workload for workload in plan.workloads}
        for workload in plan.workloads:
            catalogue.baselines(plan.backend, workload)
        if not folder.begun and plan.start is not None:
            return {task: list(plan.start) for task in tasks}
        if not folder.begun:
            return {t: catalogue.shipped_kernels(plan.backend, t, *plan.workloads) for t in tasks}
        if plan.start and [k.hash for k in plan.start] != [k.hash for _, k in stored]:
            raise UsageError(
                f"{folder.path} did not start from this {plan.start[0].name}: leave start= out "
                "to go on with it, or give a new run="
            )
        return {task: [k for owner, k in stored if owner == task] for task in tasks}

    def _recall(self, workload: Task, starts: list[Kernel]) -> list[tuple[Recalled, Kernel]]:
        plan, folder = self.plan, self.folder
        if folder.begun:
            own = [each for each in folder.recalled if each.workload == workload.label]
            return [(each, folder.kernel(each.name, each.source_hash)) for each in own]
        if not (self._librarian and plan.recalls and plan.start is None):
            return []
        found = self._librarian.recall(workload, starts)
        if found and not plan.whole:
            origins = "; ".join(dict.fromkeys(each.origin for each, _ in found))
            self.observer.note(f"starting also from the library's winners at {origins}")
        return found

    def _generated(self, workloads: list[Task]) -> dict[Task, list[Kernel]]:
        backend, generated = self.plan.backend, {}
        if workloads and backend.generator:
            self.observer.doing(f"taking a first kernel from {backend.generator}")
        for workload, found in first_kernels(backend, self.lab.device, workloads).items():
            if isinstance(found, Kernel):
                generated[workload] = [found]
                self._starts[workload.name].append(found)
                self.observer.note(f"starting from {found.name}, which {backend.generator} wrote")
            else:
                self._ungenerated[workload] = found
        return generated

    def _lack(self, workload: Task, excuses: list[str]) -> str:
        why = self._ungenerated.get(workload)
        if excuses and not why:
            return "; ".join(excuses)
        return (
            f"no kernel for {workload.label}{f', and {why}' if why else ''}: give start=FILE, "
            "or llm.model=NAME, or send one with the submit command"
        )

    def _failed(self, workload: Task, trial: Trial, status: Status, message: str) -> None:
        # What fails only `judge.deterministic` is right for everyone else.
        if self._librarian and UNREPEATABLE not in message:
            self._librarian.withdraw(workload, trial, status)

    def _new_best(self, place: int) -> None:
        self.publish(State.RUNNING)
        standing = self.studies[place].standing
        assert standing.champion is not None
        if self._librarian:
            self._librarian.keep(standing)
        trial, label = standing.champion.trial, standing.workload.label
        known = self.conditions.profiles.get(label)
        if not (self.rewriting and self._can_profile and self.lab.device.timed) or (
            known and known.source_hash == trial.source_hash
        ):
            return
        self.observer.doing("reading the leader's hardware counters")
        try:
            lines = hardware_counters(self.lab, standing.champion.exported, standing.workload)
        except Rejection as failure:
            self.observer.note(f"no hardware counters: {failure}")
            lines = []
        self._can_profile = bool(lines)
        if lines:
            self.conditions.profiles[label] = Profile(trial.number, trial.source_hash, lines)
            self.folder.keep_conditions(self.conditions)
