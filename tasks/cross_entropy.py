"""Cross-entropy loss: the mean of `logsumexp(logits[row]) - logits[row, targets[row]]` over the
rows whose target is not -100, as a 0-d array.

At least one row counts. Logits may be `-inf`, but not at a row's target.
"""

import math
from dataclasses import dataclass
from typing import Any

from autoresearch.task import CHUNK_ELEMENTS, Array, Expected, Operand, Values, roundings_of_sum

from .rows import RowTask, X, mask_tiles, telling_places

IGNORED = -100


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(RowTask):
    name = "cross_entropy"
    own_distributions = ("masked", "confident", "mostly ignored", "full, large")

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (Operand("logits", X.axes), Operand("targets", ("rows",), "int64"))

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("loss", ()),)

    @property
    def flops(self) -> int:
        return 4 * self.rows * self.cols

    def generate(self, values: Values) -> tuple[Array, ...]:
        logits = values.array(self.shape(X), large=60, small=1 / 8, sink=120)
        if values.distribution.startswith(("normal", "full")):  # Timed calls skip no row.
            return logits, values.integers((self.rows,), 0, self.cols - 1)
        targets = telling_places(values, self.rows, self.cols)
        rows = values.xp.arange(self.rows, device=logits.device)
        counts = values.integers((self.rows,), 0, 3) > 0
        # A mean over many like rows hides what befalls a few. The last two cases do not.
        match values.distribution:
            case "masked":
                mask_tiles(logits)
                logits[rows, targets] = -1
            case "confident":  # The loss is near 0, unless a row's sum misses its target.
                logits[rows, targets] = math.log(self.cols) + 5
            case "mostly ignored":  # Three rows count, and their losses are far apart.
                counts[:] = False
                anywhere = int(values.integers((1,), 0, self.rows - 1)[0])
                for row, logit in ((0, -8), (anywhere, 0), (-1, -64)):
                    counts[row] = True
                    logits[row, targets[row]] = logit
        counts[-1] = True
        targets[~counts] = IGNORED
        return logits, targets

    def nudged(self, name: str, element: int | float) -> int | float:
        return (element + 1) % self.cols if name == "targets" else super().nudged(name, element)

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        logits, targets = inputs
        counts = targets != IGNORED
        rows = xp.arange(targets.shape[0], device=targets.device)
        chosen = xp.astype(logits[rows[counts], targets[counts]], xp.float64)
        step = max(1, CHUNK_ELEMENTS // self.cols)
        pieces = (logits[start : start + step] for start in range(0, logits.shape[0], step))
        totals = xp.concat([_logsumexp(xp, piece) for piece in pieces])[counts]
        loss = xp.mean(totals - chosen)
        cancelled = xp.mean(xp.abs(totals) + xp.abs(chosen)) + roundings_of_sum(self.cols)
        return (Expected(loss, xp.abs(loss), roundings_of_sum(self.rows), cancelled),)


def _logsumexp(xp: Any, logits: Array) -> Array:
    top = xp.astype(xp.max(logits, axis=-1), xp.float64)
    powers = xp.exp(xp.astype(logits, xp.float64) - top[:, None])
    return top + xp.log(xp.sum(powers, axis=-1))
