"""What a backend supplies so that plain code in its framework can be a task.

Like a `Runtime`, these objects import the framework, and live only in child processes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from autoresearch.backend import Run
from autoresearch.dtypes import DTYPES, DType
from autoresearch.task import Array, roundings_of_sum

TIE = 1e-10
"""A relative error that reorders equal values, and no others."""
_SINGLE = DTYPES["float32"].epsilon
_LONGEST_CHAIN = 1 << 16
"""No kernel adds more than this one after another, however long the sum."""


def summing_error(terms: int) -> float:
    """Of a sum in float32 in any order, relative to each term and to the result."""
    return _SINGLE * roundings_of_sum(min(terms, _LONGEST_CHAIN)) if terms > 1 else 0.0


def result_error(kind: DType) -> float:
    """Of one step: its rounding, and a device's fast division, root or exponential."""
    return kind.epsilon / 2 + 2 * _SINGLE


@dataclass(frozen=True)
class Blank:
    """An array without its values."""

    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Example:
    """An array among the example inputs."""

    blank: Blank
    sample: Array
    """In NumPy: its values, or those of a smaller array that was made in the same way."""
    attribute: str | None = None
    """Its dotted name, if it is part of a module's state."""


@dataclass(frozen=True)
class UserFile:
    namespace: dict[str, Any]
    """The file's globals, once it has run."""
    operation: str
    examples: Callable[[], list[tuple[str, object]]]
    """Makes the example inputs anew, each with the name of its argument."""
    call: Callable[[Sequence[str]], str]
    """For the names of those inputs, the text of the arguments in a call of the operation."""


@dataclass(frozen=True)
class Reading:
    inputs: list[tuple[str, object]]
    """By name, each an `Example` or a Python value. A module's state follows its arguments."""
    prelude: str
    """Statements that follow the user's own in a baseline."""
    call: Callable[[Sequence[str]], str]
    """For the inputs' final names, an expression that calls the operation."""
    names: Sequence[str] = ()
    """The globals which that expression uses, beside the operation and the framework."""
    warnings: Sequence[str] = ()
    rehearse: Callable[[str, Sequence[object]], Sequence[str]] | None = None
    """For the eager baseline's file and a call's forms: warnings of what only the device would
    show, or a `UsageError` if it could not run there."""


@dataclass(frozen=True)
class Trace:
    outputs: list[Blank]
    flops: list[int]
    """Of each step that computes."""
    container: Literal["none", "sequence", "dict"] = "none"
    """What the outputs come in, unless that is a plain tuple."""
    tf32: bool = False
    """Whether the framework itself computes a step in TF32."""
    chooses: bool = True
    """Whether a step may give the places of some values, as a sort or an argmax does."""


class Jitter(Protocol):
    def __call__(self, array: Array, relative: float, absolute: float = 0.0) -> Array:
        """A float64 array with random errors of about that size, as if it had been rounded."""


class Operation(Protocol):
    """`forms` are a call's inputs, with a `Blank` for each array."""

    def trace(self, forms: Sequence[object]) -> Trace:
        """Computes nothing. Raises if the sizes do not suit; `UsageError` if no sizes would."""

    def evaluate(
        self, inputs: Sequence[Any], forms: Sequence[object], jitter: Jitter | None
    ) -> list[Array]:
        """The outputs for the engine's arrays, with all floats in float64.

        It applies `jitter` wherever an honest kernel may round, the same way in each call. If it
        cannot see the steps, then to the inputs, at their dtype's epsilon.
        """


class Operations(Protocol):
    def seed(self) -> None:
        """Make the examples the same in each survey."""

    def read(self, file: UserFile) -> Reading: ...

    def load(self, make: Callable[[], Run]) -> Operation:
        """`make` runs the eager baseline's file, and gives its `run`."""
