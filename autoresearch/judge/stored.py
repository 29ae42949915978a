"""The full tier's check on a model's own weights, which the judge reads from their file."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from autoresearch.judge.contender import Contender
from autoresearch.judge.lab import Lab
from autoresearch.model.inventory import StoredInput, stamp
from autoresearch.task import Task


def check_stored(
    lab: Lab, contender: Contender, workload: Task, case: Task, inputs: Sequence[StoredInput]
) -> list[str]:
    """Returns the labels of those that were checked, and raises `Rejection`.

    These are the first, the last and one between, since a model's outer layers are its oddest. A
    `case` smaller than the workload gets a stretch of each, from the start of some row.
    """
    between = [secrets.choice(inputs[1:-1])] if len(inputs) > 2 else []
    checked = []
    for stored in dict.fromkeys([*inputs[:1], *between, *inputs[-1:]]):
        operand = next(o for o in workload.array_inputs if o.name == stored.operand)
        spare = stored.bytes - case.bytes_of(operand)
        # A long run may outlive the file.
        if spare < 0 or stored.stamp is None or stamp(stored.path) != stored.stamp:
            continue
        row = stored.bytes // workload.shape(operand)[0]
        offset = stored.offset + row * secrets.randbelow(spare // row + 1)
        deal = lab.stored_deal(case, stored.operand, Path(stored.path), offset)
        contender.check_call(deal, occasion=f"on the model's tensor {stored.label!r}")
        checked.append(stored.label)
    return checked
