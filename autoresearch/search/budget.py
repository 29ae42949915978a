"""The time and trials that a run has spent, across resumes."""

import math
import time

from autoresearch.settings import Budget
from autoresearch.store.folder import RunFolder

# What a whole model's search leaves for the proof, which compiles the model several times.
_PROOF_SHARE, _MOST_PROOF_S = 0.4, 600.0
# The most that the survey counts for: it may have had to download the model.
_SURVEY_SHARE = 0.15


class Meter:
    def __init__(
        self,
        budget: Budget,
        folder: RunFolder,
        workloads: int | None,
        *,
        with_model: bool,
        spent_s: float = 0.0,
    ) -> None:
        """`workloads` is None for a whole model. `spent_s` went on it before its first trial."""
        self.ends_at_plateau = budget.is_default and not with_model
        self._seconds = budget.seconds(workloads, with_model=with_model)
        spent_s = min(spent_s, _SURVEY_SHARE * self._seconds)
        self.proof_s = 0 if workloads else min(_PROOF_SHARE * self._seconds, _MOST_PROOF_S)
        self._seconds -= self.proof_s
        self._most_trials = budget.trials or math.inf
        self._trials = folder.trials.records
        # The closing verdict of a run is left out, so that opening it again costs no budget.
        earlier = [record.elapsed_s for record in self._trials[-1:]]
        earlier += [record.elapsed_s for record in folder.rewrites.records[-1:]]
        earlier += [record.elapsed_s for record in folder.requests]
        self._origin = time.monotonic() - max(earlier, default=spent_s)

    @property
    def elapsed_s(self) -> float:
        return round(time.monotonic() - self._origin, 3)

    @property
    def seconds_left(self) -> float:
        return self._seconds - self.elapsed_s

    @property
    def seconds_for_proof(self) -> float:
        return self.proof_s + max(0, self.seconds_left)

    @property
    def trials_left(self) -> float:
        return self._most_trials - len(self._trials)

    @property
    def spent(self) -> float:
        return min(1.0, max(self.elapsed_s / self._seconds, len(self._trials) / self._most_trials))
