"""Recorded calls as one file of C++, for ggml's CUDA backend.

It holds the machine code that NVRTC makes, as in the search. ggml's build could not make the same
of the source: it has another dialect and fast arithmetic, and its Hopper target lacks `wgmma`.
"""

import json
import math
import struct
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import jinja2

from autoresearch.exporting import Winner
from autoresearch.text import printable

from ..recording import SCRATCH, Argument, Call, Fill, Integer, Launch, Module, Opaque, Pointer
from . import LOG, OFF

_HOLE = "\0"
_BUFFERS = {name: f"call.{name}" for name in ("x", "w", "y", SCRATCH)}
_PORTABLE_CLUSTER = 8
_LARGEST_SIZE = 1 << 40


@dataclass(frozen=True)
class Matrix:
    """A type and shape of weights, on a model of card."""

    capability: int
    processors: int
    format: str
    n: int
    k: int

    @classmethod
    def of(cls, winner: Winner) -> Self:
        traits, sizes = winner.device.traits, winner.workload.sizes
        kind = str(winner.workload.options["format"])
        return cls(traits["capability"], traits["processors"], kind, sizes["n"], sizes["k"])


@dataclass(frozen=True)
class Product:
    matrix: Matrix
    winner: Winner
    calls: dict[int, Call]
    """By the count of tokens."""
    modules: list[Module]
    unfuses: bool
    """Whether it gains more than ggml does by fusing a product with its neighbours."""
    description: str


@dataclass
class _Function:
    number: int
    shared: int = 0
    large_clusters: bool = False


@dataclass
class _Range:
    """Counts of tokens whose calls differ only in numbers that are linear in the count."""

    least: int
    most: int
    text: str
    numbers: list[int]
    """At `least`, one for each hole in the text."""
    slopes: list[int] = field(default_factory=list)

    def extend(self, count: int, text: str, numbers: list[int]) -> bool:
        if (count, text) != (self.most + 1, self.text):
            return False
        rises = [now - first for now, first in zip(numbers, self.numbers, strict=True)]
        if self.slopes and rises != [slope * (count - self.least) for slope in self.slopes]:
            return False
        self.most, self.slopes = count, self.slopes or rises
        return True

    @property
    def body(self) -> str:
        formulas = []
        for number, slope in zip(self.numbers, self.slopes or [0] * len(self.numbers), strict=True):
            constant = number - slope * self.least
            terms = [str(constant)] * bool(constant), ["m" if slope == 1 else f"{slope} * m"]
            formulas.append(" + ".join(terms[0] + terms[1]) if slope else str(constant))
        parts = zip(self.text.split(_HOLE), [*formulas, ""], strict=True)
        return "".join(part + formula for part, formula in parts)


class _Writer:
    def __init__(self) -> None:
        self.modules: dict[bytes, tuple[int, Module, int]] = {}
        """Each with its number, and the capability that it is for."""
        self.functions: dict[tuple[int, str], _Function] = {}
        self._numbers: list[int] = []

    def ranges(self, product: Product) -> list[_Range]:
        found: list[_Range] = []
        for count, call in sorted(product.calls.items()):
            self._numbers = []
            text = "\n".join(self._statements(product, call))
            if not (found and found[-1].extend(count, text, self._numbers)):
                found.append(_Range(count, count, text, self._numbers))
        return found

    def _statements(self, product: Product, call: Call) -> Iterator[str]:
        if call.scratch_bytes:
            yield f"call.reserve({self._holes(call.scratch_bytes)});"
        for step in call.steps:
            if isinstance(step, Fill):
                start, size = self._pointer(step.start), self._holes(step.size)
                value = int.from_bytes(step.pattern, "little")
                yield f"call.fill({start}, {size}, {len(step.pattern)}, {value:#x}u);"
            else:
                yield self._launch(product, step)

    def _launch(self, product: Product, launch: Launch) -> str:
        module = product.modules[launch.module]
        entry = len(self.modules), module, product.matrix.capability
        key = self.modules.setdefault(module.cubin, entry)[0], launch.name
        function = self.functions.setdefault(key, _Function(len(self.functions)))
        function.shared = max(function.shared, launch.shared)
        function.large_clusters |= math.prod(launch.cluster) > _PORTABLE_CLUSTER
        sizes = [self._list(each) for each in (launch.grid, launch.block, launch.cluster)]
        shape = ", ".join([*sizes, self._holes(launch.shared), str(launch.overlap).lower()])
        arguments = "".join(f",\n    {self._argument(each)}" for each in launch.arguments)
        return f"call.launch({function.number}, {{{shape}}}{arguments});"

    def _argument(self, argument: Argument) -> str:
        if isinstance(argument, Pointer):
            return self._pointer(argument)
        if isinstance(argument, Integer):
            return f"int{argument.bits}_t({self._holes(argument.value)})"
        if isinstance(argument, Opaque):
            content = ", ".join(map(hex, argument.content))
            return f"Bytes<{len(argument.content)}>{{{{{content}}}}}"
        start = self._pointer(argument.start)
        lists = argument.shape, argument.strides, argument.box, argument.steps, argument.modes
        return f"call.tensor_map({argument.element}, {start}, {', '.join(map(self._list, lists))})"

    def _pointer(self, pointer: Pointer) -> str:
        return f"{_BUFFERS[pointer.buffer]} + ({self._holes(pointer.offset)})"

    def _list(self, numbers: Sequence[int]) -> str:
        return f"{{{self._holes(*numbers)}}}"

    def _holes(self, *numbers: int) -> str:
        """What is too large for a size is written as it is, since a formula might overflow."""
        self._numbers += [number for number in numbers if abs(number) < _LARGEST_SIZE]
        return ", ".join(_HOLE if abs(n) < _LARGEST_SIZE else f"{n % 2**64}ull" for n in numbers)


def _comment(text: str) -> str:
    """A line that ended in a backslash would take the next one with it."""
    lines = [printable(line).rstrip() for line in text.strip("\n").splitlines()]
    closed = [line + " //" * line.endswith(("\\", "??/")) for line in lines]
    return "\n".join(f"// {line}".rstrip() for line in closed)


def _string(text: str) -> str:
    plain = text.encode("ascii", "backslashreplace").decode()
    return json.dumps(printable(plain)).replace("?", r"\?")


def _words(content: bytes) -> str:
    padded = content + bytes(-len(content) % 8)
    words = (f"{word:#x}," if word else "0," for (word,) in struct.iter_unpack("<Q", padded))
    return textwrap.fill(" ".join(words), 120, initial_indent="    ", subsequent_indent="    ")


def render(products: Sequence[Product]) -> str:
    writer = _Writer()
    ranges = [(product, each) for product in products for each in writer.ranges(product)]
    sources = list(dict.fromkeys(module.source for _, module, _ in writer.modules.values()))
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"comment": _comment, "string_literal": _string, "words": _words}
    template = Path(__file__).with_name("kernels.cu.j2").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        products=products,
        ranges=ranges,
        modules=list(writer.modules.values()),
        functions=writer.functions,
        sources=sources,
        log=LOG,
        off=OFF,
    )
