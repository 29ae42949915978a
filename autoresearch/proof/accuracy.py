"""What counts as right for a model: an error within a small multiple of the original's own."""

from collections.abc import Sequence

import numpy as np

from autoresearch.model.record import Error
from autoresearch.task import Array

MULTIPLE = 4
"""Two honest runs round differently, and either may be the lucky one."""
FLOOR = 1e-5
"""An original in float32 may be all but exact, which another order of summing need not be."""
VAGUE = 0.1
"""With an error of its own above this, the original hides a kernel's."""


def error_of(arrays: Sequence[Array], reference: Sequence[Array]) -> Error | None:
    """Of the worst array. None if the shapes differ, or where the values are not finite."""
    if [np.shape(each) for each in arrays] != [np.shape(each) for each in reference]:
        return None
    overall = worst_row = 0.0
    for pair in zip(arrays, reference, strict=True):
        got, true = (np.atleast_1d(np.asarray(each, np.float64)) for each in pair)
        finite = np.isfinite(true)  # A model may mask logits with infinities.
        if not np.array_equal(got[~finite], true[~finite], equal_nan=True):
            return None
        if not finite.any():
            continue
        got, true = np.where(finite, got, 0), np.where(finite, true, 0)
        if not np.isfinite(got).all():
            return None
        rows = np.mean(np.square(got - true), axis=-1) / (np.mean(np.square(true)) or 1.0)
        overall = max(overall, float(np.sqrt(rows.mean())))
        worst_row = max(worst_row, float(np.sqrt(rows.max())))
    return Error(overall, worst_row)


def complaint(error: Error, own: Error) -> str | None:
    for where, found, allowed in (
        ("", error.overall, own.overall),
        (" in the worst row", error.worst_row, own.worst_row),
    ):
        if found > max(MULTIPLE * allowed, FLOOR):
            return f"the error{where} is {found:.3g}, and the original's own is {allowed:.3g}"
    return None
