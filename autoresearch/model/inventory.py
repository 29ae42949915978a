"""What a model computes in one step, in terms that belong to no framework or file format."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from autoresearch import shipped
from autoresearch.task import Option, Sizes, Task


@dataclass(frozen=True)
class StoredInput:
    """One input of a workload, as a file holds it."""

    operand: str
    label: str
    """The model's name for it."""
    path: str
    offset: int
    bytes: int
    stamp: str | None
    """The file's, when the offset was read."""


def stamp(path: str | Path) -> str | None:
    """Changes when the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return f"{status.st_size} {status.st_mtime_ns}"


@dataclass(frozen=True)
class Operation:
    """The calls of the inventory's task that are alike."""

    settings: dict[str, Option]
    """The sizes and options that the model fixes."""
    steps: dict[int, Sizes]
    """The other sizes, by the number of tokens in a step."""
    weights: list[StoredInput]
    """One for each call."""

    @property
    def calls(self) -> int:
        return len(self.weights)

    @property
    def bytes(self) -> int:
        return sum(each.bytes for each in self.weights)

    @property
    def shapes(self) -> list[dict[str, Option]]:
        return [{**sizes, **self.settings} for sizes in self.steps.values()]

    def tokens_of(self, workload: Task) -> int | None:
        """None unless `workload` is one of this operation's."""
        known = (workload.sizes | workload.options).items()
        pairs = zip(self.steps, self.shapes, strict=True)
        return next((tokens for tokens, shape in pairs if shape.items() <= known), None)


@dataclass(frozen=True)
class Omission:
    """Weights that no workload covers."""

    reason: str
    names: list[str]
    bytes: int
    """Read for one token."""


@dataclass(frozen=True)
class Inventory:
    source: str
    """Where the model was last found."""
    fingerprint: str
    """Tells a changed model from a moved one."""
    description: str
    task: str
    tokens: list[int]
    operations: list[Operation]
    """Those that read the most come first."""
    omissions: list[Omission]

    @property
    def bytes(self) -> int:
        """Of weights, read for one token."""
        return sum(o.bytes for o in self.operations) + sum(o.bytes for o in self.omissions)

    def narrowed(self, excuse: Callable[[Operation], str | None]) -> Self:
        """With the operations that have an excuse among the omissions."""
        kept, omissions = [], list(self.omissions)
        for operation in self.operations:
            if reason := excuse(operation):
                names = [each.label for each in operation.weights]
                omissions.append(Omission(reason, names, operation.bytes))
            else:
                kept.append(operation)
        return dataclasses.replace(self, operations=kept, omissions=merged(omissions))


def merged(omissions: list[Omission]) -> list[Omission]:
    """One for each reason, the largest first."""
    groups: dict[str, list[Omission]] = {}
    for omission in omissions:
        groups.setdefault(omission.reason, []).append(omission)
    sums = [
        Omission(reason, [name for o in group for name in o.names], sum(o.bytes for o in group))
        for reason, group in groups.items()
    ]
    return sorted(sums, key=lambda omission: -omission.bytes)


@dataclass(frozen=True)
class Site:
    """The calls of one workload in a step of one phase."""

    task: str
    values: dict[str, Option]
    """Every size and option, and the dtype."""
    calls: int
    time_us: float
    """Of all those calls in the original, or their estimate."""
    names: list[str]
    """Where the model makes them, such as `model.layers.0.mlp`."""

    @classmethod
    def of(cls, workload: Task, calls: int, time_us: float, names: list[str]) -> Self:
        values = workload.sizes | workload.options | {"dtype": workload.dtype}
        return cls(workload.name, values, calls, time_us, names)

    @cached_property
    def workload(self) -> Task:
        return shipped.workload(self.task, self.values)


@dataclass(frozen=True)
class Rest:
    """Work in a step that no task covers."""

    what: str
    calls: int
    time_us: float


@dataclass(frozen=True)
class Phase:
    name: str
    tokens: int
    """That a step takes in or makes, over the whole batch; 0 for a model that has none."""
    sites: list[Site]
    rest: list[Rest]
    """With the sites, all of a step's time on the device."""
    peak_bytes: int | None = None

    @property
    def time_us(self) -> float:
        return sum(s.time_us for s in self.sites) + sum(each.time_us for each in self.rest)


@dataclass(frozen=True)
class Survey:
    """What an adapter finds in a whole model."""

    description: str
    """Such as `LlamaForCausalLM, 1.24 B parameters, bfloat16`: first its class or model_type."""
    measured: bool
    """False if the times are estimates."""
    phases: list[Phase]
    warnings: list[str] = dataclasses.field(default_factory=list)
    too_large: str | None = None
    """The complaint, for a model that could be listed without its weights but cannot be run."""

    def narrowed(self, excuse: Callable[[Site], str | None]) -> Self:
        """With the sites that have an excuse among the rest."""
        phases = []
        for phase in self.phases:
            reasons = [(site, excuse(site)) for site in phase.sites]
            sites = [site for site, reason in reasons if not reason]
            more = [Rest(reason, site.calls, site.time_us) for site, reason in reasons if reason]
            phases.append(dataclasses.replace(phase, sites=sites, rest=phase.rest + more))
        return dataclasses.replace(self, phases=phases)
