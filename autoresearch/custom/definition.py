"""All that is known of a custom task, as plain data. A run keeps it, and so needs no new survey."""

import ast
import hashlib
from dataclasses import dataclass
from typing import Literal

FORMAT = 1
NAME = "custom"
EAGER = "eager"
"""The name of the baseline that is the user's own code."""


@dataclass(frozen=True)
class Domain:
    """The values that an input may take, and the example's own."""

    mean: float = 0.0
    spread: float = 0.0
    low: float | None = None
    high: float | None = None
    caps: tuple[str, ...] = ()
    """Of indices: arithmetic on the sizes, none of which a value exceeds."""
    special: str | None = None
    """A value apart from the rest, such as -100 or -inf, which JSON has no number for."""
    special_share: float = 0.0
    order: Literal["any", "ascending", "permutation"] = "any"
    large: float = 1.0
    small: float = 1e-3
    """How many times the example's values the large and the small ones are."""
    whole_rows: bool = False
    """Whether a row may be `special` throughout, or nowhere."""


@dataclass(frozen=True)
class Input:
    name: str
    axes: tuple[str, ...] | None = None
    """None for a Python value."""
    dtype: str | None = None
    domain: Domain = Domain()
    attribute: str | None = None
    """Its dotted name, if it is part of a module's state."""
    literal: str | None = None
    """The text of a Python value that never varies."""


@dataclass(frozen=True)
class Output:
    axes: tuple[str, ...]
    dtype: str


@dataclass(frozen=True)
class Size:
    name: str
    example: int
    step: int = 1
    least: int = 1
    most: int | None = None


@dataclass(frozen=True)
class Term:
    """So many FLOPs at the example's sizes, growing with these powers of them."""

    flops: int
    powers: tuple[int, ...]


@dataclass(frozen=True)
class Plain:
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    sizes: tuple[Size, ...]
    terms: tuple[Term, ...]
    tf32: bool = False
    chooses: bool = True
    """As in `Trace`."""
    separable: bool = False
    """Whether each row of the outputs depends only on the same row of the inputs."""

    @property
    def is_arithmetic(self) -> bool:
        """Its axes are evaluated, and its names written into files, even from a stranger's run."""
        names = [one.name for one in self.inputs] + [size.name for size in self.sizes]
        caps = [cap for one in self.inputs for cap in one.domain.caps]
        axes = [axis for one in self.inputs for axis in one.axes or ()]
        axes += [axis for output in self.outputs for axis in output.axes]
        words = {word for text in axes + caps for word in text.replace("(", "").split(" ")}
        known = {*(size.name for size in self.sizes), "+", "-", "*", "//"}
        return all(map(str.isidentifier, names)) and all(
            word in known or word.removeprefix("-").isdecimal()
            for word in (each.removesuffix(")") for each in words)
        )


@dataclass(frozen=True)
class Flaw:
    """A reason why the judge could not tell right from wrong."""

    kind: Literal["random", "undefined", "constant", "tiny", "ignored", "disagrees"]
    message: str


@dataclass(frozen=True)
class Definition:
    format: int
    file: str
    source: str
    title: str
    """The name of the operation, or of the task's class."""
    dtype: str
    baselines: tuple[str, ...]
    """Kernel files, the user's own code first."""
    plain: Plain | None = None
    """None for a task that is written as ours are."""
    flaws: tuple[Flaw, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def identity(self) -> str:
        return identity_of(self.source, self.title)


def identity_of(source: str, title: str) -> str:
    """Comments and layout do not count."""
    text = f"{title}\n{ast.unparse(ast.parse(source))}"
    return f"{NAME}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
