"""What a compiled kernel takes of the card, whatever its language, and whether that fits."""

import functools
import math
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton

from autoresearch.errors import Rejection
from autoresearch.trial import Resources, Status

from .helper import _CudaFunction

_MATRIX_INSTRUCTIONS = re.compile(
    r"\b(mma\.sync|wgmma(?=\.mma_async)|tcgen05\.mma|v_mfma|v_wmma)(?![a-z])"
)
_REGISTERS, _REGISTER_GRAIN = 65536, 8
_MOST_THREADS = 1024
_RESERVED = 1024
"""Bytes of shared memory that the system takes for each block, from capability 80."""
# What one multiprocessor holds, by capability: warps, and blocks.
_RESIDENT = {75: (32, 16), 86: (48, 16), 87: (48, 16), 89: (48, 24), 120: (48, 24), 121: (48, 24)}
_USUALLY_RESIDENT = (64, 32)


@dataclass(frozen=True)
class Launch:
    name: str
    warps: int
    shared: int
    registers: int | None
    stack: int | None
    """Bytes a thread; it is where spills go."""
    matrix_instructions: Sequence[str] | None
    overlaps: bool
    """It may start before the kernel ahead of it ends."""
    waits: bool
    """It has the instruction that waits for that kernel."""


def notes(assembly: str) -> dict[str, Any]:
    """What is worth keeping of PTX, or of AMD's assembly."""
    found: dict[str, Any] = {
        "matrix_instructions": sorted(set(_MATRIX_INSTRUCTIONS.findall(assembly))),
        "waits": "griddepcontrol.wait" in assembly,
    }
    for name, field in {"vgprs": "vgpr_count", "scratch": "private_segment_fixed_size"}.items():
        if number := re.search(rf"\.{field}:\s+(\d+)", assembly):
            found[name] = int(number[1])
    return found


def of_triton(kernel: Any) -> Launch:
    # A worker may have compiled it first, and noted nothing.
    facts = kernel.metadata._asdict()
    if facts["target"].backend == "hip":
        registers, stack = facts.get("vgprs"), facts.get("scratch")
    else:
        registers, stack, _ = _usage(kernel.kernel, facts["name"])
    order = bool(facts.get("launch_pdl")), facts.get("waits", True)
    size = facts["name"], facts["num_warps"], facts["shared"], registers, stack
    return Launch(*size, facts.get("matrix_instructions"), *order)


def of_cuda(
    function: _CudaFunction,
    block: Sequence[int],
    shared: int,
    cluster: Sequence[int],
    overlap: bool,
) -> Launch:
    name, threads = function.name, math.prod(block)
    registers, stack, static = _usage(function.binary.cubin, name)
    if function.capability >= 90:  # From there on, the system's share is counted in.
        static = max(0, static - _RESERVED)
    bound = re.search(r"\.maxntid ([\d, ]+)", function.directives)
    limits = {
        "the card": _MOST_THREADS,
        "its __launch_bounds__": math.prod(map(int, bound[1].split(","))) if bound else math.inf,
        f"its use of {registers} registers": 32 * _most_warps(registers),
    }
    for cause, limit in limits.items():
        if threads > limit:
            message = f"`{name}` is launched with {threads} threads, and {cause} allows {limit}"
            raise Rejection(Status.UNFIT, message)
    if math.prod(cluster) > 1 and function.capability < 90:
        raise Rejection(Status.UNFIT, f"`{name}` is launched in clusters, which need capability 90")
    noted = notes(function.binary.ptx)
    size = name, -(-threads // 32), static + shared, registers, stack
    return Launch(*size, noted["matrix_instructions"], overlap, noted["waits"])


def summed_up(launches: Sequence[Launch], traits: dict[str, int]) -> Resources:
    if not launches:
        return Resources()
    shared = max(launch.shared for launch in launches)
    if shared > (limit := traits["shared_memory"]):
        message = f"it needs {shared} bytes of shared memory, and the card has {limit}"
        raise Rejection(Status.UNFIT, message)
    noted = [launch.matrix_instructions for launch in launches]
    matrix = {name for names in noted for name in names or ()}
    return Resources(
        max((each.registers for each in launches if each.registers is not None), default=None),
        max((each.stack for each in launches if each.stack is not None), default=None),
        shared,
        min(_occupancy(launch, traits) for launch in launches) if traits["capability"] else None,
        None if None in noted else ", ".join(sorted(matrix)),
        launches[0].overlaps,
    )


def _most_warps(registers: int) -> int:
    """Each quarter of a multiprocessor has its own registers, and holds whole warps."""
    return 4 * (_REGISTERS // 4 // (32 * max(1, registers + -registers % _REGISTER_GRAIN)))


def _occupancy(launch: Launch, traits: dict[str, int]) -> float:
    most_warps, most_blocks = _RESIDENT.get(traits["capability"], _USUALLY_RESIDENT)
    reserved = _RESERVED if traits["capability"] >= 80 else 0
    blocks = min(
        most_blocks,
        min(most_warps, _most_warps(launch.registers or 0)) // launch.warps,
        (traits["shared_memory"] + reserved) // max(1, launch.shared + reserved),
    )
    return blocks * launch.warps / most_warps


@functools.lru_cache(16)
def _usage(cubin: bytes, name: str) -> tuple[int, int, int]:
    """Registers a thread, bytes of its stack, and bytes of static shared memory."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.search(rf"Function {re.escape(name)}:\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", text)
    assert found, text
    return int(found[1]), int(found[2]), int(found[3])
