"""All that a call of a CUDA C++ kernel file asks of the card, in a form that needs no Python."""

import msgspec

SCRATCH = "scratch"
"""The one buffer in which all of a call's allocations lie, but for its results."""


class Pointer(msgspec.Struct, frozen=True, tag=True):
    buffer: str
    """The name of an input or an output, or `SCRATCH`."""
    offset: int


class Integer(msgspec.Struct, frozen=True, tag=True):
    bits: int
    value: int


class Opaque(msgspec.Struct, frozen=True, tag=True):
    """A float or a structure."""

    content: bytes


class TensorMap(msgspec.Struct, frozen=True, tag=True):
    """The arguments of cuTensorMapEncodeTiled."""

    element: int
    start: Pointer
    shape: list[int]
    strides: list[int]
    box: list[int]
    steps: list[int]
    modes: tuple[int, int, int, int]
    """Interleaving, swizzle, promotion to L2, and what lies beyond the edges."""


Argument = Pointer | Integer | Opaque | TensorMap
Triple = tuple[int, int, int]


class Launch(msgspec.Struct, frozen=True, tag=True):
    module: int
    """A place in `Recording.modules`."""
    name: str
    grid: Triple
    block: Triple
    shared: int
    cluster: Triple
    overlap: bool
    arguments: list[Argument]


class Fill(msgspec.Struct, frozen=True, tag=True):
    start: Pointer
    size: int
    pattern: bytes
    """Of one, two or four bytes."""


class Call(msgspec.Struct, frozen=True):
    scratch_bytes: int
    steps: list[Launch | Fill]


class Module(msgspec.Struct, frozen=True):
    source: str
    macros: dict[str, str]
    cubin: bytes


class Recording(msgspec.Struct, frozen=True):
    modules: list[Module]
    calls: dict[int, Call]
    """By the place of each workload that is served, among those asked for."""
