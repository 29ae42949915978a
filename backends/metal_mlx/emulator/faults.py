"""Puts a fault that the runtime found into words."""

from . import abi
from .errors import CannotEmulate, KernelFault
from .program import Program

_FAULTS = {
    "read out of bounds": "out-of-bounds read of {buffer}: {bytes}, and it has {length}",
    "write out of bounds": "out-of-bounds write to {buffer}: {bytes}, and it has {length}",
    "index out of bounds": "out-of-bounds index {offset} into {array}, which has {limit} elements",
    "wild pointer": "out-of-bounds access through a pointer that leads to no buffer",
    "misaligned": "misaligned access to {buffer}: {bytes}, which is not a multiple of {limit}",
    "write to input": "write to the input {buffer}: {bytes}",
    "uninitialised": "uninitialised read of {buffer}: {bytes} that nothing has written",
    "poison stored": (
        "uninitialised value stored in {buffer}: {bytes} come from a variable that was never set, "
        "or from an inactive lane"
    ),
    "never written": (
        "output {buffer} was never written in {size} of its {length} bytes, from byte {offset}"
    ),
    "read after write": "race on {buffer}: a read of {bytes} after a write by {other}{unordered}",
    "write after write": "race on {buffer}: a write of {bytes} after a write by {other}{unordered}",
    "write after read": "race on {buffer}: a write of {bytes} after a read by {other}{unordered}",
    "barrier not reached": "divergent barrier: {other} ended without reaching it",
    "different barriers": "divergent barrier: {other} waits at another one",
    "matrix with inactive lanes": (
        "divergent simdgroup matrix operation: it needs all 32 lanes, and {size} are active"
    ),
    "matrix address differs": (
        "divergent simdgroup matrix load or store: the lanes give different addresses or strides"
    ),
    "division by zero": "integer division by zero",
    "division overflow": "integer division overflows",
    "trap": "it reached code that cannot run, such as the end of a function without its return",
    "endless loop": "endless loop: a threadgroup is still running after {fuel} iterations",
}
_LIMITS = {
    "stack overflow": "a thread needs more stack than the 192 KB that it has",
    "spinning": "it waits on an atomic for another thread, and here threads take turns",
    "out of memory": "there is not enough memory to track its accesses",
}


def _line(program: Program, number: int) -> str:
    site = program.sites[number]
    return f"{site.part} line {site.line}: {program.text.line(site.part, site.line)}"


def describe(program: Program, launch: abi.Launch, names: list[str]) -> KernelFault | CannotEmulate:
    fault = launch.fault
    kind = fault.kind.decode()
    elsewhere = fault.other_thread < 0
    other = "another threadgroup" if elsewhere else f"thread {fault.other_thread}"
    array = program.sites[fault.site].array
    message = (_FAULTS | _LIMITS)[kind].format(
        buffer=f"`{names[fault.buffer]}`",
        length=launch.buffers[fault.buffer].size,
        bytes=f"{fault.size} bytes at byte {fault.offset}",
        array=f"`{array}`" if array else "an array or vector",
        other=other,
        unordered="" if elsewhere else ", with no barrier for that memory between them",
        offset=fault.offset,
        size=fault.size,
        limit=fault.limit,
        fuel=launch.fuel,
    )
    if fault.thread >= 0:
        message += f" (thread {fault.thread} of threadgroup {tuple(fault.group)})"
    if fault.site:
        message += f"\n  at {_line(program, fault.site)}"
    if fault.other_site and kind != "barrier not reached":
        message += f"\n  {other} at {_line(program, fault.other_site)}"
    return CannotEmulate(message) if kind in _LIMITS else KernelFault(message)
