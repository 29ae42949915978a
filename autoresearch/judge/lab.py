"""The parent's side of the judge and the compile pool: the device, deals, rulings and builds."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from types import NoneType
from typing import Any, Self, TypeVar

from autoresearch.backend import Backend, Ceilings, Device
from autoresearch.errors import Rejection, TooLarge, UsageError
from autoresearch.judge import cases, host
from autoresearch.judge.mailbox import Deal
from autoresearch.judge.process.child import Child, StartError
from autoresearch.judge.process.containment import Containment
from autoresearch.judge.process.crew import Crew, default_compilers
from autoresearch.judge.referee import Dealt, Ruling, memory_needed
from autoresearch.judge.values import NORMAL
from autoresearch.kernel import Candidate, Kernel
from autoresearch.settings import JudgeSettings
from autoresearch.task import Sizes, Task
from autoresearch.trial import Params, Resources, Status

T = TypeVar("T")
UNREPEATABLE = "two calls on the same inputs gave different bits (judge.deterministic)"

_JUDGE_S, _SELF_TEST_S = 1800.0, 60.0
_LEAST_FREE_DISK = 32 << 20


class Lab:
    def __init__(
        self,
        backend: Backend,
        settings: JudgeSettings,
        compilers: int | None = None,
        expected: Sequence[Task] = (),
    ) -> None:
        """The libraries of the `expected` workloads are imported while all else starts."""
        self.backend = backend
        self.settings = settings
        self._ceilings: dict[str, Ceilings] = {}
        self._standing: Deal | None = None
        with contextlib.ExitStack() as undo:
            self._sleep_warnings = undo.enter_context(host.awake())
            compilers = compilers or default_compilers()
            self.crew = Crew(backend, compilers, settings.memory_gb, expected)
            undo.callback(self.crew.close)
            self.device = self._judge(Device, "device")
            self.containment = self._working_containment()
            self._undo = undo.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @property
    def warnings(self) -> list[str]:
        missing = [f"containment is not in force: {line}" for line in self.containment.missing]
        slowdowns = host.slowdowns() if self.device.timed else []
        return self.device.warnings + slowdowns + self._sleep_warnings + missing

    @contextlib.contextmanager
    def impatient(self, expects_hang: bool) -> Iterator[None]:
        """Short deadlines, for a kernel that is known to hang."""
        usual = self.settings
        if expects_hang:
            self.settings = dataclasses.replace(usual, call_seconds=5, compile_seconds=10)
        try:
            yield
        finally:
            self.settings = usual

    def admit(self, workload: Task) -> None:
        """Raise `UsageError` unless this device can run `workload`."""
        device = self.device
        self.backend.admit(workload)
        if workload.permits_library and not self.backend.mixes_library:
            raise UsageError(
                f"{self.backend.name} cannot judge kernels that call the library: "
                "set task.library_calls=false"
            )
        if workload.dtype not in device.dtypes:
            raise UsageError(
                f"{self.backend.name} has no {workload.dtype} on {device.name}: "
                f"use task.dtype={' or '.join(device.dtypes)}"
            )

        def room_for(task: Task) -> int:
            # Without the device only miniatures are judged, and its own size is merely compiled.
            return memory_needed(task) if device.timed else task.bytes

        if (needed := room_for(workload)) > device.memory_bytes:
            raise TooLarge(
                f"{workload.label} cannot fit in memory: judging it takes {needed / 1e9:.3g} GB, "
                f"and {device.memory_bytes / 1e9:.3g} GB are free; use smaller sizes",
                lambda task: room_for(task) <= device.memory_bytes,
            )

    def ceilings(self, dtype: str) -> Ceilings:
        if dtype not in self._ceilings:
            self._ceilings[dtype] = self._judge(Ceilings, "ceilings", dtype)
        return self._ceilings[dtype]

    def rivals(self) -> str | None:
        return self.backend.rivals(self.crew.device_processes())

    def deal(self, workload: Task, distribution: str = NORMAL) -> Deal:
        self._standing = None
        dealt = self._judge(Dealt, "deal", workload, distribution)
        return Deal(dealt.number, workload, distribution, dealt.scalars)

    def stored_deal(self, workload: Task, name: str, path: Path, offset: int) -> Deal:
        """Normal inputs, but for `name`: a model's own weights, which `path` holds at `offset`."""
        self._standing = None
        dealt = self._judge(Dealt, "deal_stored", workload, name, str(path.resolve()), offset)
        return Deal(dealt.number, workload, "stored", dealt.scalars)

    def standing_deal(self, workload: Task) -> Deal:
        if self._standing is None or self._standing.workload != workload:
            dealt = self._judge(Dealt, "deal_standing", workload)
            self._standing = Deal(dealt.number, workload, NORMAL, dealt.scalars)
        return self._standing

    def nudge(self, deal: Deal, name: str) -> Deal:
        self._standing = None
        dealt = self._judge(Dealt, "nudge", name)
        return Deal(dealt.number, deal.workload, deal.distribution, dealt.scalars)

    def rule(self, contender: int, shift: int) -> bool | None:
        """Judge the posted results. Returns whether they repeat the last ones bit for bit."""
        ruling = self._judge(Ruling, "rule", contender, shift)
        if ruling.complaint:
            raise Rejection(Status.WRONG, ruling.complaint)
        if ruling.repeated is False and self.settings.deterministic:
            raise Rejection(Status.WRONG, UNREPEATABLE)
        return ruling.repeated

    def discard(self, worker: Child) -> None:
        """End a worker that has run a failed kernel, which may have written anywhere it could."""
        self._standing = None
        self.crew.retire(worker)

    def require_disk(self) -> None:
        """So that a full disk is never held against a kernel."""
        if shutil.disk_usage(self.crew.scratch).free < _LEAST_FREE_DISK:
            raise UsageError(
                f"the disk that holds {self.crew.scratch.parent} is full: free some space or set "
                "TMPDIR, then give the same run= to go on"
            )

    def build(self, candidate: Candidate, workload: Task) -> Future[Resources]:
        def job(child: Child) -> Resources:
            try:
                return self._builder(child, Resources, "compile", candidate, workload)
            except Rejection as failure:
                # Compile workers only imitate the device. Where it is present, it decides.
                if self.device.timed and failure.status in (Status.RUNTIME_ERROR, Status.NOT_RUN):
                    return Resources()
                raise

        return self.crew.compile(job)

    def supported(self, kernel: Kernel, workload: Task, choices: list[Params]) -> list[Params]:
        """Those of `choices` with which `kernel` serves `workload`."""
        if kernel.unserved_option(workload):
            return []
        answers = self.crew.compile(
            lambda child: self._builder(child, list[bool], "supported", kernel, workload, choices)
        ).result()
        return [params for params, answer in zip(choices, answers, strict=False) if answer]

    def cases(self, candidate: Candidate, workload: Task) -> list[Task]:
        """Where to check `candidate`: its own size (or a miniature), a small ragged one, more."""
        wishes = cases.wishes(workload, self.device)
        found = self.crew.compile(
            lambda child: self._builder(
                child, list[Sizes], "nearest_supported", candidate, workload, wishes
            )
        ).result()
        own = [workload.sizes] if self.device.timed else []
        chosen = cases.affordable(workload, own + found, self.device)
        if not chosen:
            message = "it serves no size small enough to be checked without the device"
            if smaller := workload.miniature().sizes.items() - workload.sizes.items():
                message += f" (try {' '.join(f'task.{name}={n}' for name, n in sorted(smaller))})"
            raise Rejection(Status.NOT_RUN, message)
        return chosen

    def _working_containment(self) -> Containment:
        """The most under which the backend still builds and runs a kernel."""
        if (fault := self._self_test()) is None:
            return self.crew.spare.ready()
        self.crew.unfence()
        if lasting := self._self_test():
            raise UsageError(f"{self.backend.name} cannot run a kernel here: {lasting}")
        eased = self.crew.spare.ready()
        missing = f"the system's sandbox, under which no kernel would run: {fault}"
        return Containment(eased.in_force, [*eased.missing, missing])

    def _self_test(self) -> str | None:
        try:
            self.crew.spare.ask(NoneType, _SELF_TEST_S, "self_test")
        except (Rejection, StartError) as failure:
            return " ".join(str(failure).split())
        return None

    def _builder(
        self, child: Child, returns: type[T], method: str, subject: Candidate | Kernel, *rest: Any
    ) -> T:
        source = (subject.kernel if isinstance(subject, Candidate) else subject).source
        seconds = self.settings.compile_seconds + self.backend.extra_compile_seconds(source)
        return child.ask(returns, seconds, method, subject, *rest, self.device)

    def _judge(self, returns: type[T], method: str, *arguments: Any) -> T:
        try:
            return self.crew.judge.ask(returns, _JUDGE_S, method, *arguments)
        except Rejection as failure:
            if failure.status is Status.OUT_OF_MEMORY:
                message = "too little memory was left for the judge: free some, or use less"
                raise Rejection(Status.OUT_OF_MEMORY, message) from None
            raise RuntimeError(f"the judge process failed: {failure}") from None
