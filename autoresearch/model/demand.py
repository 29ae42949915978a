"""What a model asks of each of a run's workloads, whichever way the model was read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from autoresearch.errors import UsageError
from autoresearch.model.inventory import Inventory, StoredInput, Survey
from autoresearch.model.scenario import Scenario
from autoresearch.task import Task


@dataclass(frozen=True)
class Demand:
    calls: int
    tokens: int = 0
    """In the step that makes these calls. A whole model has one step: a request, of all phases."""
    weights: Sequence[StoredInput] = ()
    surveyed_us: float | None = None
    """Of one call, in the original model."""


@dataclass(frozen=True)
class Subject:
    """The model that a run is for."""

    inventory: Inventory | Survey
    demands: dict[Task, Demand]
    warnings: list[str] = field(default_factory=list)
    rest_us: float = 0.0
    """Of a request, outside every workload."""

    @property
    def whole(self) -> Survey | None:
        """For a model that can be run, and so proved end to end."""
        return self.inventory if isinstance(self.inventory, Survey) else None

    def share(self, workload: Task) -> float | None:
        """Of a request's time in the original, for a whole model."""
        costs = {each: d.calls * (d.surveyed_us or 0) for each, d in self.demands.items()}
        return costs[workload] / (sum(costs.values()) + self.rest_us) if costs[workload] else None

    @classmethod
    def of_file(cls, inventory: Inventory, workloads: Sequence[Task], warnings: list[str]) -> Self:
        found = {
            workload: Demand(operation.calls, tokens, operation.weights)
            for operation in inventory.operations
            for workload in workloads
            if (tokens := operation.tokens_of(workload))
        }
        if len(found) != len(workloads) or len(found) != sum(
            len(operation.steps) for operation in inventory.operations
        ):
            raise UsageError("the run's shapes are no longer those of its model: give a new run=")
        return cls(inventory, found, warnings)

    @classmethod
    def of_survey(cls, survey: Survey, scenario: Scenario) -> Self:
        """The workloads that cost a request most come first."""
        totals: dict[Task, tuple[int, float]] = {}
        rest_us = 0.0
        for phase in survey.phases:
            steps = scenario.steps(phase.name)
            rest_us += steps * sum(each.time_us for each in phase.rest)
            for site in phase.sites:
                calls, time_us = totals.get(site.workload, (0, 0.0))
                totals[site.workload] = calls + steps * site.calls, time_us + steps * site.time_us
        ranked = sorted(totals.items(), key=lambda item: -item[1][1])
        found = {each: Demand(calls, surveyed_us=us / calls) for each, (calls, us) in ranked}
        return cls(survey, found, survey.warnings, rest_us)
