"""Chooses parameter values for several kernels at once, by ask and tell.

A kernel's supported configurations are listed beforehand, so none is proposed twice and the tuner
knows when it has tried them all. A Gaussian process for each kernel predicts their speedups, and
the most hopeful configuration of any kernel goes next.
"""

import itertools
import json
import math
import random
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from autoresearch.kernel import Candidate, Kernel
from autoresearch.settings import SearchSettings
from autoresearch.trial import Outcome, Param, Params, Status

QUEUED = 2
"""Candidates that are asked for ahead, beyond one for each compile process."""
_MOST_CONFIGURATIONS = 20_000
_MOST_OBSERVATIONS = 192
_MOST_SCORED = 2048
_LENGTH = 3.0
"""Changing this many parameters leaves a correlation of 1/e."""
_NOISE = 0.01
_FAILURES_BEFORE_GIVING_UP = 12
# A kernel is hopeless if after so many trials its best has less than this share of the leader's.
_HOPELESS = {2: 0.3, 3: 0.5, 4: 0.7}
# The busiest kernel gets this many trials for each of one with no success yet, or no hope.
_TURN_UNPROVEN, _TURN_HOPELESS = 4, 20


def configurations(kernel: Kernel, seed: int, inherited: Params | None = None) -> list[Params]:
    """All of the kernel's `SPACE`, or a sample of a huge one, shuffled.

    The defaults come first, then the defaults with those `inherited` values that are choices.
    """
    shuffler = random.Random(f"{seed} {kernel.hash}")
    choices = list(kernel.space.values())
    if math.prod(map(len, choices)) <= _MOST_CONFIGURATIONS:
        rows = list(itertools.product(*choices))
        shuffler.shuffle(rows)
    else:
        rows = [tuple(map(shuffler.choice, choices)) for _ in range(_MOST_CONFIGURATIONS)]
    inherited = kernel.defaults | (inherited or {})
    heir = tuple(
        next((choice for choice in listed if choice == inherited[name]), listed[0])
        for name, listed in kernel.space.items()
    )
    unique = dict.fromkeys([tuple(kernel.defaults.values()), heir, *rows])
    return [dict(zip(kernel.space, row, strict=True)) for row in unique]


class Tuner:
    def __init__(self, settings: SearchSettings, most_per_kernel: int | None = None) -> None:
        self._settings = settings
        self._most = most_per_kernel or math.inf
        self._arms: dict[str, _Arm] = {}

    def add(self, kernel: Kernel, supported: Sequence[Params]) -> None:
        if supported:
            self._arms[kernel.hash] = _Arm(kernel, supported)

    def retire(self, source_hash: str) -> None:
        self._arms.pop(source_hash, None)

    @property
    def kernels(self) -> list[str]:
        return list(self._arms)

    def is_open(self, source_hash: str) -> bool:
        arm = self._arms.get(source_hash)
        return bool(arm and arm.is_open and arm.asked - arm.unfit < self._most)

    @property
    def has_met_all(self) -> bool:
        """Whether every kernel has had its first trials, or enough of them to show no hope."""
        lead = max((arm.best for arm in self._arms.values()), default=0.0)
        return all(
            arm.told >= self._settings.random_trials
            or arm.is_hopeless(lead)
            or (arm.told == arm.asked and not arm.is_open)
            for arm in self._arms.values()
        )

    def ask(self, among: Collection[str] | None = None) -> Candidate | None:
        """For any kernel, or one whose hash is `among` those. None when nothing is left to try."""
        hashes = self._arms if among is None else among
        arms = [arm for key, arm in self._arms.items() if key in hashes and self.is_open(key)]
        if not arms:
            return None
        informed = [arm for arm in arms if arm.best > 0]
        blind = [arm for arm in arms if not informed or self._is_due_a_blind_trial(arm, arms)]
        if blind:
            arm = min(blind, key=lambda arm: arm.asked)
            return arm.take(arm.untried[0])
        hopes = [(*arm.most_hopeful(self._settings.exploration), arm) for arm in informed]
        _, index, arm = max(hopes, key=lambda hope: hope[0])
        return arm.take(index)

    def ask_for(self, source_hash: str, params: Params) -> Candidate | None:
        """That very configuration, unless it is not supported or has been asked for."""
        arm = self._arms.get(source_hash)
        index = arm.untried_index(params) if arm and self.is_open(source_hash) else None
        return arm.take(index) if arm and index is not None else None

    def tell(self, source_hash: str, params: Params, outcome: Outcome) -> None:
        """Also takes trials that an earlier process asked for."""
        if arm := self._arms.get(source_hash):
            arm.record(params, outcome)

    def _is_due_a_blind_trial(self, arm: "_Arm", arms: Sequence["_Arm"]) -> bool:
        """It needs its first trials; and with no success it has no model, so turns now and then."""
        new = arm.asked < self._settings.random_trials
        busiest = max(other.asked for other in arms)
        if arm.is_hopeless(max(other.best for other in arms)):
            return (new or not arm.best) and _TURN_HOPELESS * arm.asked < busiest
        return new or (not arm.best and _TURN_UNPROVEN * arm.asked < busiest)


def _key(params: Params) -> str:
    return json.dumps(params, sort_keys=True)


def _distances(choices: list[Param]) -> NDArray[np.float64]:
    """Different values are at least half apart; numbers are further the more ranks lie between."""
    differ = 1 - np.eye(len(choices))
    if len(choices) < 2 or not all(isinstance(choice, int | float) for choice in choices):
        return differ
    ranks = np.argsort(np.argsort(np.array(choices, object))) / (len(choices) - 1)
    return np.asarray((differ + np.abs(ranks[:, None] - ranks)) / 2)


class _Arm:
    """One kernel's configurations, and what is known of them."""

    def __init__(self, kernel: Kernel, supported: Sequence[Params]) -> None:
        self._kernel = kernel
        self._params = supported
        self._index = {_key(params): index for index, params in enumerate(supported)}
        self._tables = [_distances(choices) for choices in kernel.space.values()]
        self._codes = [
            np.array([choices.index(params[name]) for params in supported])
            for name, choices in kernel.space.items()
        ]
        self._taken = np.zeros(len(supported), bool)
        self._pending: set[int] = set()
        self._speedups: dict[int, float] = {}
        self._failed: set[int] = set()
        self._works = False
        self._cannot_run = False
        self.unfit = 0
        self.best = 0.0

    @property
    def asked(self) -> int:
        return int(self._taken.sum())

    @property
    def told(self) -> int:
        return self.asked - len(self._pending)

    @property
    def untried(self) -> list[int]:
        return list(map(int, np.flatnonzero(~self._taken)[:_MOST_SCORED]))

    @property
    def is_open(self) -> bool:
        failing = len(self._failed) - self.unfit >= _FAILURES_BEFORE_GIVING_UP
        broken = not self._works and (failing or self._cannot_run)
        return not broken and not self._taken.all()

    def is_hopeless(self, lead: float) -> bool:
        return self.best < lead * _HOPELESS.get(min(self.told - self.unfit, max(_HOPELESS)), 0)

    def untried_index(self, params: Params) -> int | None:
        index = self._index.get(_key(params))
        return None if index is None or self._taken[index] else index

    def take(self, index: int) -> Candidate:
        self._taken[index] = True
        self._pending.add(index)
        return Candidate(self._kernel, self._params[index])

    def record(self, params: Params, outcome: Outcome) -> None:
        if (index := self._index.get(_key(params))) is None:
            return
        self._taken[index] = True
        self._pending.discard(index)
        if outcome.status is not Status.OK:
            self._failed.add(index)
            self.unfit += outcome.status is Status.UNFIT
            self._cannot_run |= outcome.status is Status.NOT_RUN
            return
        self._works = True
        if outcome.speedup:
            self._speedups[index] = outcome.speedup
            self.best = max(self.best, outcome.speedup)

    def most_hopeful(self, exploration: float) -> tuple[float, int]:
        """The untried configuration with the highest upper confidence bound, and that bound."""
        ranked = sorted(self._speedups, key=self._speedups.__getitem__, reverse=True)
        half = _MOST_OBSERVATIONS // 2
        seen = list(dict.fromkeys([*ranked[:half], *list(self._speedups)[-half:]]))
        scores = np.array([self._speedups[index] for index in seen])
        # How slow the slow half is does not matter, and would drown the differences at the top.
        median = np.median(scores)
        scores = np.maximum(scores, median)
        mean, spread = scores.mean(), max(scores.std(), 0.1 * self.best)
        # A failure says little about its neighbours' speed, so it counts as merely average.
        failed = sorted(self._failed)[-half:]
        seen, scores = seen + failed, np.concatenate([scores, np.full(len(failed), median)])
        untried = np.array(self._worth_scoring(ranked[0]))
        # Configurations in flight have no score yet, but already remove the doubt around them.
        known = np.array([*seen, *self._pending])
        gram = self._similarity(known, known) + _NOISE * np.eye(len(known))
        across = self._similarity(untried, known)
        weights = np.linalg.solve(gram[: len(seen), : len(seen)], scores - mean)
        variance = 1 - np.sum((across @ np.linalg.inv(gram)) * across, axis=1)
        bounds = mean + across[:, : len(seen)] @ weights
        bounds += exploration * spread * np.sqrt(np.maximum(variance, 0))
        return float(bounds.max()), int(untried[bounds.argmax()])

    def _worth_scoring(self, leader: int) -> list[int]:
        """A shuffled share of the untried configurations, and all that are near the leader."""
        changes = sum((codes != codes[leader] for codes in self._codes), np.zeros(len(self._taken)))
        near = np.flatnonzero((changes <= 2) & ~self._taken)[:_MOST_SCORED]
        return list(dict.fromkeys([*self.untried, *map(int, near)]))

    def _similarity(self, rows: NDArray[np.int_], columns: NDArray[np.int_]) -> NDArray[np.float64]:
        distance = np.zeros((len(rows), len(columns)))
        for table, codes in zip(self._tables, self._codes, strict=True):
            distance += table[:, codes[columns]][codes[rows]]
        return np.asarray(np.exp(-distance / _LENGTH))
