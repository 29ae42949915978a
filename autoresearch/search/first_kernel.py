"""For a task with no kernels: one that the framework's own compiler writes from the baseline."""

import contextlib
from functools import partial

from autoresearch import catalogue
from autoresearch.backend import Backend, Device
from autoresearch.errors import Rejection
from autoresearch.judge import cases
from autoresearch.judge.process.crew import lone_worker
from autoresearch.judge.screen import screen
from autoresearch.judge.tamper import Seal
from autoresearch.kernel import Kernel
from autoresearch.loader import baseline_run
from autoresearch.task import Task
from autoresearch.trial import Status

_SECONDS = 600.0
_MOST_MINIATURES = 16


class _Service:
    def __init__(self, backend: Backend, device: Device) -> None:
        self._backend = backend
        self._starter = backend.starter(device)
        self.seal = Seal([])

    def write(self, workload: Task) -> str:
        run = baseline_run(catalogue.baselines(self._backend, workload)[0], workload)
        source = self._starter.first_kernel(run, workload)
        self.seal = Seal([])  # A compiler may leave threads, and no candidate runs here.
        return source

    def classify(self, error: BaseException) -> Status:
        return Status.COMPILE_ERROR


def first_kernels(
    backend: Backend, device: Device, workloads: list[Task]
) -> dict[Task, Kernel | str]:
    """For each workload its kernel, or the reason why there can be none."""
    if not backend.generator:
        return dict.fromkeys(workloads, f"nothing generates one on {backend.name}")
    found: dict[Task, Kernel | str] = {}
    with contextlib.ExitStack() as stack:
        worker = None
        for number, workload in enumerate(workloads, start=1):
            if not _can_be_checked(workload, device):
                found[workload] = _too_large(backend, workload)
                continue
            if worker is None or not worker.alive:
                worker = stack.enter_context(
                    lone_worker(partial(_Service, backend, device), backend)
                )
            name = f"generated{f'_{number}' if workloads[1:] else ''}.py"
            try:
                found[workload] = kernel = Kernel.parse(
                    name, worker.ask(str, _SECONDS, "write", workload)
                )
                screen(kernel, backend)
            except Rejection as failure:
                reason = failure.message.strip().splitlines()[0]
                found[workload] = f"none can be taken from {backend.generator} ({reason})"
    return found


def _can_be_checked(workload: Task, device: Device) -> bool:
    """At its own sizes, since the kernel will serve no others."""
    small = device.timed or workload.bytes <= _MOST_MINIATURES * workload.miniature().bytes
    return small and bool(cases.affordable(workload, [workload.sizes], device))


def _too_large(backend: Backend, workload: Task) -> str:
    smaller = " ".join(f"task.{name}={size}" for name, size in workload.miniature().sizes.items())
    return (
        f"one from {backend.generator} would serve only these sizes, which are too large to check "
        f"without the device{f' ({smaller} would do)' if smaller else ''}"
    )
