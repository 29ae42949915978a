"""Runs a loaded program over a grid."""

import ctypes
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from . import abi, faults
from .counts import Counts
from .program import Program

FUEL = 1 << 28
"""The loop iterations that one threadgroup may take, over all its threads."""

_RUNTIME_IS_BUSY = threading.Lock()


@dataclass(frozen=True)
class Memory:
    name: str
    array: NDArray[Any]
    role: abi.Role = abi.Role.INPUT
    initialised: bool = True
    float_size: int = 0
    """If not 0, the elements are floats of this size, in which poison is a fault."""

    def buffer(self) -> abi.Buffer:
        start = self.array.ctypes.data
        low, high = byte_bounds(self.array) if self.array.size else (start, start)
        return abi.Buffer(
            low, high - low, start - low, self.role, self.initialised, self.float_size
        )


def run(
    program: Program,
    arguments: list[Memory],
    grid: tuple[int, ...],
    group: tuple[int, ...],
    counts: Counts,
) -> None:
    """Fills the outputs among `arguments` and adds to `counts`, or raises the first fault."""
    memories = arguments + [
        Memory(name, np.empty(size, np.uint8), abi.Role.THREADGROUP, initialised=False)
        for name, size in program.threadgroup_variables
    ]
    buffers = (abi.Buffer * len(memories))(*(memory.buffer() for memory in memories))
    entry = ctypes.cast(program.library.emu_entry, ctypes.c_void_p)
    launch = abi.Launch(entry, buffers, len(buffers), grid, group, FUEL)
    with _RUNTIME_IS_BUSY:
        program.runtime.emu_launch(ctypes.byref(launch))
    if launch.fault.kind:
        raise faults.describe(program, launch, [memory.name for memory in memories])

    counts.launches += 1
    counts.matrix_multiplies += launch.matrix_multiplies
    counts.matrix_loads += launch.matrix_loads
    counts.simd_collectives += launch.simd_collectives
    counts.simdgroup_barriers += launch.simdgroup_barriers
    counts.barriers += launch.barriers
    for memory, buffer in zip(arguments, buffers, strict=False):
        counts.bytes_loaded[memory.name] += buffer.bytes_loaded
        counts.bytes_stored[memory.name] += buffer.bytes_stored
        counts.loads[memory.name] += buffer.loads
