"""A set of verified kernels, and which of them serves a call that a model makes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autoresearch.backend import Device
from autoresearch.kernel import Candidate, Kernel
from autoresearch.loader import Loaded
from autoresearch.task import Task, size_distance


class Piece:
    """The winner at one workload, in its exported form."""

    def __init__(
        self, workload: Task, exported: Kernel, device: Device, imports: Mapping[str, object]
    ) -> None:
        self.workload, self.label, self.kernel = workload, workload.label, exported
        self.calls = 0
        """Of `run` that reached the kernel. A graph's replays do not pass through here."""
        self._device, self._imports = device, imports

    def serves(self, workload: Task) -> bool:
        return self._loaded.supports(workload, {}, self._device)

    def run(self, *inputs: Any) -> Any:
        """Right for any input of its task: what the kernel cannot take goes to the framework."""
        self.calls += 1
        return self._run(*inputs)

    @cached_property
    def _run(self) -> Any:
        return self._loaded.bind(Candidate(self.kernel, {}), self.workload)

    @cached_property
    def _loaded(self) -> Loaded:
        loaded = Loaded(self.kernel, self._imports)
        loaded.before("_framework", self._uncount)
        return loaded

    def _uncount(self) -> None:
        self.calls -= 1


@dataclass(frozen=True, eq=False)
class Kit:
    sites: Mapping[str, Sequence[Task]]
    """For each phase, all the workloads that the model was found to have."""
    pieces: Mapping[Task, Piece]
    spared: Collection[tuple[str, Task]] = ()
    """Where a phase keeps the original, though another has a kernel for that workload."""

    def find(self, workload: Task, phase: str | None = None) -> Piece | None:
        """The kernel for a call, which may be of other sizes than any that was searched.

        None where the original must run: the nearest workload has no kernel for these sizes.
        """
        phases = [phase] if phase else self.sites
        alike = [
            (name, site)
            for name in phases
            for site in self.sites.get(name, ())
            if site.name == workload.name
            and (site.dtype, site.options) == (workload.dtype, workload.options)
        ]
        sizes = workload.sizes
        nearest = min(alike, key=lambda pair: size_distance(sizes, pair[1].sizes), default=None)
        piece = self._piece(*nearest) if nearest else None
        return piece if piece and piece.serves(workload) else None

    def key(self, phase: str) -> tuple[str, ...]:
        """Equal for kits that put the same kernels into this phase."""
        pieces = (self._piece(phase, site) for site in self.sites.get(phase, ()))
        return tuple(f"{piece.label} {piece.kernel.hash}" for piece in pieces if piece)

    def _piece(self, phase: str, site: Task) -> Piece | None:
        return None if (phase, site) in self.spared else self.pieces.get(site)
