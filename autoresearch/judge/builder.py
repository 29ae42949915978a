"""A compile worker: builds kernels and asks what they support, and never uses the device."""

import builtins
import time

from autoresearch.backend import Backend, Device
from autoresearch.judge import cases
from autoresearch.judge.tamper import Seal
from autoresearch.kernel import Candidate, Kernel
from autoresearch.loader import Loaded
from autoresearch.task import Sizes, Task
from autoresearch.trial import Params, Resources


class Builder:
    def __init__(self, backend: Backend) -> None:
        self._compiler = backend.compiler()
        self.seal = Seal([builtins, time, Builder, cases])
        self.classify = self._compiler.classify

    def compile(self, candidate: Candidate, workload: Task, device: Device) -> Resources:
        run = self._load(candidate.kernel, device).bind(candidate, workload)
        return self._compiler.compile(run, workload)

    def supported(
        self, kernel: Kernel, workload: Task, choices: list[Params], device: Device
    ) -> list[bool]:
        loaded = self._load(kernel, device)
        return [loaded.supports(workload, params, device) for params in choices]

    def nearest_supported(
        self, candidate: Candidate, workload: Task, wishes: list[Sizes], device: Device
    ) -> list[Sizes]:
        loaded = self._load(candidate.kernel, device)

        def serves(sizes: Sizes) -> bool:
            valid = workload.valid(sizes) == sizes
            return valid and loaded.supports(workload.resized(sizes), candidate.params, device)

        return [cases.nearest(wish, workload.sizes, serves) for wish in wishes]

    def _load(self, kernel: Kernel, device: Device) -> Loaded:
        self._compiler.aim(device)
        return Loaded(kernel, self._compiler.imports)
