"""Inputs that a baseline converts beforehand, as a user would once when loading a model.

A baseline's `prepare_<name>`, which is called as `run` is, makes a row of a new array from each
row of the integer input `name`. Since such inputs roll by whole rows, once a deal is enough.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from autoresearch.backend import Arrays
from autoresearch.judge.mailbox import Deal, rolled_by
from autoresearch.task import Array

_PADDING = 1 << 18
"""Zeros after each, since a library may read past the last row of an array that it allocated."""


@dataclass
class Prepared:
    """One input's stand-in."""

    deal: Deal
    array: Array
    slots: list[Array] = field(default_factory=list)
    """These keep their addresses from deal to deal, as a timed batch needs."""

    def roll(self, arrays: Arrays, position: int, shifts: Sequence[int]) -> None:
        layout, rows, size = arrays.layout(self.array), self.array.shape[0], self.array.nbytes
        assert layout is not None
        while len(self.slots) < len(shifts):
            raw = arrays.raw(size + _PADDING)
            raw[size:] = 0
            self.slots.append(arrays.typed(raw[:size], layout.shape, layout.dtype))
        for slot, shift in zip(self.slots, shifts, strict=False):
            offset = rolled_by(position, shift) % rows
            slot[offset:], slot[:offset] = self.array[: rows - offset], self.array[rows - offset :]
