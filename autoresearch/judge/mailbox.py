"""Shared host memory, through which the judge hands out inputs and gets back results."""

import fcntl
import math
import mmap
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from autoresearch.backend import Arrays
from autoresearch.task import Array, Operand, Task

Region = Literal["inputs", "outputs"]


@dataclass(frozen=True)
class Deal:
    """One set of inputs that the judge has put in the mailbox."""

    number: int
    workload: Task
    distribution: str
    scalars: dict[str, float]


def create_mailbox(folder: Path) -> int:
    """Where it must be a file, it is a nameless one in `folder`, in which workers may write."""
    if sys.platform == "linux":
        descriptor = os.memfd_create("autoresearch", os.MFD_ALLOW_SEALING)
        # Were a worker to shrink it, the judge's next read would be a bus error.
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        return descriptor
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())


def rolled_by(position: int, shift: int) -> int:
    """How many elements or rows `shift` moves the input array at `position`."""
    return shift * (2 * position + 1)


def rolled_parts(
    workload: Task, targets: list[Array], sources: list[Array], shift: int
) -> Iterator[tuple[Operand, Array, Array]]:
    """Each input's two parts, as they lie in `targets` and in the `sources` that were rolled."""
    for position, operand in enumerate(workload.array_inputs):
        target, source = targets[position].reshape(-1), sources[position].reshape(-1)
        # Integers may be packed records, which only a move by whole rows keeps valid.
        step = math.prod(sources[position].shape[1:]) if operand.dtype else 1
        count = source.shape[0]
        offset = rolled_by(position, shift) * step % count if operand.rolls else 0
        yield operand, target[offset:], source[: count - offset]
        if offset:
            yield operand, target[:offset], source[count - offset :]


def roll_into(workload: Task, targets: list[Array], sources: list[Array], shift: int) -> None:
    """Make new values from dealt ones at the cost of a copy. Each input moves by its own amount."""
    for _, target, source in rolled_parts(workload, targets, sources, shift):
        target[...] = source


def _regions(workload: Task) -> dict[Region, list[Operand]]:
    return {"inputs": workload.array_inputs, "outputs": list(workload.results)}


class Mailbox:
    def __init__(self, descriptor: int, arrays: Arrays) -> None:
        self._descriptor = descriptor
        self._arrays = arrays
        self._memory: Array = ()

    def open(self, workload: Task, region: Region) -> list[Array]:
        """Host arrays over one region, an array for each operand."""
        places, end = [], 0
        for name, operands in _regions(workload).items():
            for operand in operands:
                if name == region:
                    places.append((operand, end))
                end += workload.bytes_of(operand) + -workload.bytes_of(operand) % mmap.PAGESIZE
        if end > len(self._memory):
            if os.fstat(self._descriptor).st_size < end:
                os.ftruncate(self._descriptor, end)
            self._memory = self._arrays.host(memoryview(mmap.mmap(self._descriptor, end)))
        return [
            self._arrays.typed(
                self._memory[start : start + workload.bytes_of(operand)],
                workload.shape(operand),
                workload.dtype_of(operand),
            )
            for operand, start in places
        ]

    def fetch(self, workload: Task, region: Region) -> list[Array]:
        """Private copies of one region, on the device."""
        copies = []
        operands = _regions(workload)[region]
        for operand, posted in zip(operands, self.open(workload, region), strict=True):
            raw = self._arrays.raw(posted.nbytes)
            copies.append(self._arrays.typed(raw, tuple(posted.shape), workload.dtype_of(operand)))
            copies[-1][...] = posted
        return copies

    def post(self, workload: Task, region: Region, values: list[Array]) -> None:
        for place, value in zip(self.open(workload, region), values, strict=True):
            place[...] = value
