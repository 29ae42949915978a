"""What a model asks of each of a run's workloads."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from autoresearch.errors import UsageError
from autoresearch.model.inventory import Inventory, Operation
from autoresearch.task import Task


@dataclass(frozen=True)
class Demand:
    operation: Operation
    tokens: int
    """In the step that makes these calls."""


@dataclass(frozen=True)
class Subject:
    """The model that a run is for."""

    inventory: Inventory
    demands: dict[Task, Demand]
    warnings: list[str] = field(default_factory=list)


def demands(inventory: Inventory, workloads: Sequence[Task]) -> dict[Task, Demand]:
    found = {
        workload: Demand(operation, tokens)
        for operation in inventory.operations
        for workload in workloads
        if (tokens := operation.tokens_of(workload))
    }
    if len(found) != len(workloads) or len(found) != sum(
        len(operation.steps) for operation in inventory.operations
    ):
        raise UsageError("the run's shapes are no longer those of its model: give a new run=")
    return found
