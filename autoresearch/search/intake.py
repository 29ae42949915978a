"""Decides, without the device, whether a proposed source is a new kernel that can be tuned."""

import dataclasses
from dataclasses import dataclass

from autoresearch import catalogue
from autoresearch.backend import Backend
from autoresearch.errors import Rejection
from autoresearch.judge.screen import screen
from autoresearch.kernel import Kernel
from autoresearch.rewrite import Flaw, Proposal
from autoresearch.search import likeness
from autoresearch.search.population import Member, Population
from autoresearch.trial import Status

_MAYBE_THE_MACHINE = (Status.TIMEOUT, Status.OUT_OF_MEMORY, Status.BAD_MEASUREMENT)


@dataclass(frozen=True)
class Vetted:
    proposal: Proposal
    source: str | None = None
    """What to keep: a refused source too, since a repair starts from it."""
    kernel: Kernel | None = None
    fingerprint: str | None = None
    twin: Member | None = None

    def flawed(self, flaw: Flaw, message: str) -> "Vetted":
        proposal = dataclasses.replace(self.proposal, flaw=flaw, message=message)
        return dataclasses.replace(self, proposal=proposal, kernel=None)


def vet(
    proposal: Proposal, source: str | None, name: str, backend: Backend, population: Population
) -> Vetted:
    if source is None:
        return Vetted(proposal)
    source = catalogue.as_judged(source, backend)
    vetted = Vetted(proposal, source)
    try:
        kernel = Kernel.parse(name, source)
        screen(kernel, backend)
        vetted = Vetted(proposal, source, kernel, likeness.fingerprint(kernel))
    except Rejection as failure:
        vetted = vetted.flawed(Flaw.REFUSED, failure.message)
    if (twin := population.twin(Kernel.hash_of(source), vetted.fingerprint)) is None:
        return vetted
    by_chance = twin.failure and twin.failure.status in _MAYBE_THE_MACHINE
    if by_chance and twin.source_hash != Kernel.hash_of(source):
        return vetted
    flaw = Flaw.UNCHANGED if twin.source_hash == proposal.parent else Flaw.DUPLICATE
    message = f"but for comments and layout it is {twin.name} again"
    if twin.failure:
        message += f", which failed: {twin.failure.message}"
    if by_chance:
        message += ". If the machine was to blame, change a comment to have it tried again"
    return Vetted(proposal, twin=twin).flawed(flaw, message)
