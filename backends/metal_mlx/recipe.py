"""What one call of a kernel asked for. The judge builds MLX's graph from it, again and again."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import mlx.core as mx

from autoresearch.errors import Rejection
from autoresearch.judge.guards import no_launch, not_new
from autoresearch.trial import Status

_ORDER = itertools.count()


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    sources: tuple["Value", ...] = ()
    order: int = field(default_factory=_ORDER.__next__)


@dataclass(frozen=True, eq=False)
class Value:
    """One of the arrays that a step makes."""

    step: Step
    shape: tuple[int, ...]
    dtype: mx.Dtype
    place: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Input(Step):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class Plain(Step):
    """A constant, a fill or a view."""

    make: Callable[..., mx.array]
    filled_bytes: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Launch(Step):
    kernel: Callable[..., Sequence[mx.array]]
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[mx.Dtype, ...]
    init_value: float | None
    keywords: Mapping[str, object]
    multiplies_matrices: bool
    """Going by its text: Apple's compiler tells nothing of what it made."""
    assumes_contiguous: tuple[Value, ...]
    """The sources that MLX will not make contiguous, and whose strides the kernel ignores."""

    def __call__(self, inputs: list[mx.array], **changes: object) -> Sequence[mx.array]:
        """The launch as it was written, but for `changes`."""
        written = {"output_shapes": self.shapes, "init_value": self.init_value, **self.keywords}
        return self.kernel(inputs=inputs, output_dtypes=self.dtypes, **(written | changes))


Launcher: TypeAlias = Callable[[Launch, list[mx.array]], Sequence[mx.array]]


@dataclass(frozen=True)
class Graph:
    results: list[mx.array]
    written: list[mx.array]
    """All that its launches write. Holding them keeps MLX from using their memory again."""


class Recipe:
    def __init__(self, inputs: Mapping[Step, mx.array], results: Sequence[Value]) -> None:
        """Only what `results` depend on counts, as in MLX itself."""
        self._inputs, self._results = inputs, results
        steps = _ancestors(results)
        self._steps = sorted(steps - inputs.keys(), key=lambda step: step.order)
        self.launches = [step for step in self._steps if isinstance(step, Launch)]
        if any(isinstance(step, Input) for step in self._steps):
            message = "its result comes from a remembered array: one of an earlier call's"
            raise Rejection(Status.WRONG, message)
        if not self.launches:
            raise no_launch()
        if any(_viewed(result) in inputs for result in results):
            raise not_new()
        unchecked = (value for launch in self.launches for value in launch.assumes_contiguous)
        if any(_viewed(value) in inputs for value in unchecked):
            raise Rejection(
                Status.REFUSED,
                "with ensure_row_contiguous=False it would misread a strided input: use the "
                "input's `_strides`, or leave the default, which costs a contiguous one nothing",
            )

    @property
    def allocated_bytes(self) -> int:
        filled = sum(step.filled_bytes for step in self._steps if isinstance(step, Plain))
        return filled + sum(
            math.prod(shape) * dtype.size
            for launch in self.launches
            for shape, dtype in zip(launch.shapes, launch.dtypes, strict=True)
        )

    def build(self, launcher: Launcher | None = None) -> Graph:
        made: dict[Step, Sequence[mx.array]] = {step: [x] for step, x in self._inputs.items()}
        written: list[mx.array] = []
        step: Any
        for step in self._steps:
            sources = [made[value.step][value.place] for value in step.sources]
            if isinstance(step, Launch):
                made[step] = launcher(step, sources) if launcher else step(sources)
                written += made[step]
            else:
                made[step] = [step.make(*sources)]
        return Graph([made[value.step][value.place] for value in self._results], written)


def _ancestors(values: Sequence[Value]) -> set[Step]:
    found: set[Step] = set()
    waiting = list(values)
    while waiting:
        if (step := waiting.pop().step) not in found:
            found.add(step)
            waiting += step.sources
    return found


def _viewed(value: Value) -> Step:
    """The step that made the memory which `value` shows."""
    while isinstance(value.step, Plain) and value.step.sources:
        value = value.step.sources[0]
    return value.step
