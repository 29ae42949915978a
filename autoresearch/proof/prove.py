"""From a search's winners to the record of what goes into the model."""

import dataclasses
import time
from collections.abc import Collection, Mapping

from autoresearch.backend import Backend, Device
from autoresearch.model.inventory import Phase, Survey
from autoresearch.model.record import FORMAT, Fate, Placement, Proof
from autoresearch.model.scenario import DECODE, Scenario
from autoresearch.proof import accuracy
from autoresearch.proof.resident import Stock
from autoresearch.proof.stage import Stage, Watch
from autoresearch.proof.vetting import RACE_S, Vetting
from autoresearch.search.progress import Champion, Observer
from autoresearch.task import Task


class _Noting(Observer):
    """Keeps the warnings that it passes on."""

    def __init__(self, observer: Observer) -> None:
        self.warnings: list[str] = []
        self._observer = observer

    def doing(self, activity: str) -> None:
        self._observer.doing(activity)

    def note(self, text: str) -> None:
        self._observer.note(text)

    def warning(self, text: str) -> None:
        self.warnings.append(text)
        self._observer.warning(text)


def prove(
    backend: Backend,
    device: Device,
    scenario: Scenario,
    survey: Survey,
    champions: Mapping[Task, Champion],
    seconds: float,
    observer: Observer,
    searched: Collection[Task] = (),
    watch: Watch | None = None,
) -> Proof:
    """What a sound result needs is done however long it takes, and the rest within `seconds`."""
    start, noting = time.monotonic(), _Noting(observer)
    sites = {phase.name: [site.workload for site in phase.sites] for phase in survey.phases}
    stock = Stock(sites, {each: won.exported for each, won in champions.items()}, device)
    timings = {each: m for each, won in champions.items() if (m := won.findings.measurement)}
    alone = timings if device.timed else None
    costs = {phase.name: scenario.steps(phase.name) * phase.time_us for phase in survey.phases}
    vettings: list[Vetting] = []
    with Stage(backend, scenario, stock, watch) as stage:
        for phase in survey.phases:
            settled = vettings[-1].choice if vettings else frozenset()
            placements = _placements(phase, champions, searched)
            vetting = Vetting(stage, phase.name, phase.tokens, placements, alone, settled, noting)
            vetting.establish(_other_prompt(scenario, phase))
            vettings.append(vetting)
        deadline = start + seconds - len(vettings) * RACE_S
        for refine in (Vetting.compile_other_length, Vetting.add_rivals, Vetting.try_without_each):
            for vetting in sorted(vettings, key=lambda each: -costs[each.proof.name]):
                refine(vetting, deadline)
        for vetting in vettings:
            vetting.conclude()
        for text in stage.warnings():
            noting.warning(text)
    proofs = [vetting.proof for vetting in vettings]
    for proof in proofs:
        if proof.checks and (own := proof.checks[0].own_error.overall) > accuracy.VAGUE:
            noting.warning(
                f"in {proof.name} the original's own error is {own:.2g}, which would hide a wrong "
                "kernel. If the model draws random numbers or changes its own state, tune a part "
                "that does not; otherwise give a wider model.dtype"
            )
    device = dataclasses.replace(device, versions=device.versions | stage.versions)
    elapsed_s = round(time.monotonic() - start, 3)
    return Proof(FORMAT, backend.name, device, scenario, proofs, noting.warnings, elapsed_s)


def _placements(
    phase: Phase, champions: Mapping[Task, Champion], searched: Collection[Task]
) -> dict[Task, Placement]:
    found = {}
    for site in phase.sites:
        placement = Placement(site.task, site.values, site.workload.label, None, Fate.UNSEARCHED)
        if won := champions.get(site.workload):
            placement.source_hash, placement.fate = won.exported.hash, Fate.KEPT
        elif site.workload in searched:
            placement.fate, placement.reason = Fate.NO_KERNEL, "none passed the full check"
        found[site.workload] = placement
    return found


def _other_prompt(scenario: Scenario, phase: Phase) -> int | None:
    """A length that was not searched, and that no tile divides."""
    length = phase.tokens // scenario.batch
    if phase.name == DECODE or scenario.inputs or scenario.factory or length < 8:
        return None
    return (length * 2 // 3) | 1
