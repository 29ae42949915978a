"""What a run has spent, across resumes."""

import math
import time

from autoresearch.settings import Budget
from autoresearch.store.folder import RunFolder


class Meter:
    def __init__(self, budget: Budget, folder: RunFolder) -> None:
        self._budget = budget
        self._trials = folder.trials.records
        # The closing verdict of a run is left out, so that opening it again costs no budget.
        earlier = [trial.elapsed_s for trial in self._trials[-1:]]
        self._origin = time.monotonic() - max(earlier, default=0.0)

    @property
    def elapsed_s(self) -> float:
        return round(time.monotonic() - self._origin, 3)

    @property
    def seconds_left(self) -> float:
        return 60 * (self._budget.minutes or math.inf) - self.elapsed_s

    @property
    def trials_left(self) -> float:
        return (self._budget.trials or math.inf) - len(self._trials)

    @property
    def spent(self) -> float:
        by_time = self.elapsed_s / (60 * (self._budget.minutes or math.inf))
        return min(1.0, max(by_time, len(self._trials) / (self._budget.trials or math.inf)))
