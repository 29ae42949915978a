"""How much tuning a new kernel gets: a probe, a short tuning if it is worth one, a long one."""

from collections.abc import Mapping

from autoresearch.kernel import Candidate
from autoresearch.search.population import Member, Population
from autoresearch.search.tuner import Tuner
from autoresearch.settings import SearchSettings
from autoresearch.trial import Status

# Shares of the leader's speed.
_WORTH_TUNING, _WORTH_SPARE_TIME, CLOSE = 0.2, 0.5, 0.85
# A failure may be the tile size's and not the idea's.
_PROBES, _UNFIT_PROBES = 3, 12
_FEWER_PROBES = {Status.REFUSED: 1, Status.TIMEOUT: 2}
KEPT_TUNABLE = 4


class Ladder:
    def __init__(self, tuner: Tuner, population: Population, settings: SearchSettings) -> None:
        self.climbing: list[Member] = []
        self._tuner = tuner
        self._population = population
        self._settings = settings

    def owed(self, member: Member) -> int:
        """The trials that it is due in all, on what is known so far."""
        if failure := member.failure:
            probes = _FEWER_PROBES.get(failure.status, _PROBES)
            if member.rejection or member.failed >= probes or member.unfit >= _UNFIT_PROBES:
                return 0
        if not member.works:
            return member.tried + 1
        share = self._population.share(member)
        if share < _WORTH_TUNING:  # Its defaults alone may be to blame.
            return _PROBES + member.unfit
        close = share >= CLOSE and member.tried >= self._settings.short_trials
        return self._settings.long_trials if close else self._settings.short_trials

    def ask(self, building: Mapping[str, int]) -> Candidate | None:
        for member in self.climbing:
            due = member.tried + building.get(member.source_hash, 0) < self.owed(member)
            if due and (candidate := self._tuner.ask([member.source_hash])):
                return candidate
        return None

    def ask_spare(self) -> Candidate | None:
        """For a leading kernel that has had its due, while the device has nothing else to do."""
        population = self._population
        worthy = [m for m in population.fastest() if population.share(m) >= _WORTH_SPARE_TIME]
        return self._tuner.ask([m.source_hash for m in worthy if m not in self.climbing])

    def finished(self, building: Mapping[str, int]) -> list[Member]:
        return [
            member
            for member in self.climbing
            if not building.get(member.source_hash)
            and (member.tried >= self.owed(member) or not self._tuner.is_open(member.source_hash))
        ]

    def step_off(self, member: Member) -> None:
        """Only the leaders stay in the tuner, so that its memory does not grow with the run."""
        self.climbing.remove(member)
        self._population.trim()
        stay = [*self.climbing, *self._population.fastest()[:KEPT_TUNABLE]]
        for source_hash in set(self._tuner.kernels) - {each.source_hash for each in stay}:
            self._tuner.retire(source_hash)
