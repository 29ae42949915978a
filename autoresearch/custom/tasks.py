"""The `Task` of a `Definition`. Its class is made anew in each process that meets it."""

import ast
import dataclasses
import functools
import itertools
import math
from abc import ABC
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from autoresearch.backend import Arrays, Backend, Run
from autoresearch.custom import drawing, tolerance
from autoresearch.custom.definition import EAGER, NAME, Definition, Input, Plain
from autoresearch.custom.source import executed, needed_for
from autoresearch.dtypes import DTYPES, TF32
from autoresearch.kernel import Kernel
from autoresearch.loader import Loaded
from autoresearch.operations import Blank, Jitter, Operation
from autoresearch.store.files import TASK_DEFINITION, TASK_SOURCE, as_json
from autoresearch.task import (
    Array,
    Constant,
    Expected,
    Operand,
    Scalar,
    Sizes,
    Task,
    Tolerance,
    Values,
)

_RAGGED = (33, 13, 19, 11, 23, 17, 29)
_LONG_ROW, _LONG, _PAST_A_GRID = 781, 4097, 70001
_MOST_ROWS = 131
"""An interpreter takes as long over a short row as over a long one."""
_TF32 = Tolerance(TF32, "TF32 in convolutions, which the framework itself uses")


@dataclass(frozen=True, kw_only=True)
class CustomTask(Task, ABC):
    name = NAME
    definition: ClassVar[Definition]
    backend: ClassVar[Backend]
    judge_options = ("library_calls",)

    library_calls: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return _rebuilt, (self.definition, self.backend, fields)

    @property
    def identity(self) -> str:
        return self.definition.identity

    @property
    def label(self) -> str:
        return super().label.replace(NAME, f"{NAME} {self.definition.title}", 1)

    @property
    def description(self) -> str:
        own = ast.get_docstring(ast.parse(self.definition.source))
        return own or f"`{self.definition.title}`, from {self.definition.file}."

    @property
    def own_baselines(self) -> tuple[str, ...]:
        return self.definition.baselines

    @property
    def files(self) -> dict[str, bytes]:
        stored = as_json(self.definition)
        return {TASK_SOURCE: self.definition.source.encode(), TASK_DEFINITION: stored}

    @property
    def warnings(self) -> list[str]:
        flaws = [f"a wrong kernel may pass: {flaw.message}" for flaw in self.definition.flaws]
        return [*flaws, *self.definition.warnings]


@dataclass(frozen=True, kw_only=True)
class PlainTask(CustomTask):
    """All of this follows from the survey of a function and its example inputs."""

    plain: ClassVar[Plain]
    working_bytes = 112  # Measured: the peak of a careful reference of a batch norm.

    @property
    def inputs(self) -> tuple[Operand | Scalar | Constant, ...]:
        return _inputs(self.plain, self.dtype)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        several = len(self.plain.outputs) > 1
        return tuple(
            Operand(f"out{at}" if several else "out", each.axes, _marked(each.dtype, self.dtype))
            for at, each in enumerate(self.plain.outputs)
        )

    @property
    def multiples(self) -> dict[str, str]:
        return {size.name: str(size.step) for size in self.plain.sizes if size.step > 1}

    @property
    def least(self) -> Sizes:
        return {size.name: size.least for size in self.plain.sizes if size.least > size.step}

    @property
    def most(self) -> Sizes:
        return {size.name: size.most for size in self.plain.sizes if size.most}

    @property
    def flops(self) -> int:
        ratios = [getattr(self, size.name) / size.example for size in self.plain.sizes]
        return round(sum(t.flops * math.prod(map(pow, ratios, t.powers)) for t in self.plain.terms))

    @property
    def unavoidable(self) -> tuple[int, int]:
        """Algebra may save any of the counted work, and a gather reads little of its input."""
        return 0, sum(map(self.bytes_of, self.outputs))

    @property
    def tolerance(self) -> Tolerance | None:
        return _TF32 if self.plain.tf32 else None

    @property
    def ceiling_dtype(self) -> str:
        return TF32 if self.plain.tf32 and self.dtype == "float32" else self.dtype

    @property
    def longest_sum(self) -> int:
        return max(self.sizes.values(), default=1)

    @property
    def chunked(self) -> list[Operand]:
        return super().chunked if self.plain.separable else []

    def generate(self, values: Values) -> tuple[Any, ...]:
        return tuple(
            drawing.array(values, one, self.sizes)
            if one.axes is not None
            else drawing.scalar(values, one.domain)
            if one.literal is None
            else ast.literal_eval(one.literal)
            for one in self.plain.inputs
        )

    def nudged(self, name: str, element: int | float) -> int | float:
        one = next(one for one in self.plain.inputs if one.name == name)
        return drawing.nudged(one, element, self.sizes)

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        return self._expected(inputs, careful=False)

    def careful_reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        return self._expected(inputs, careful=True)

    def evaluate(self, inputs: Sequence[Any], jitter: Jitter | None = None) -> list[Array]:
        """The outputs in float64, for inputs of any sizes."""
        arrays, operation = _loaded(self.backend, self.definition.baselines[0])
        wide, forms = list(inputs), list(inputs)
        for at, one in enumerate(self.plain.inputs):
            if one.dtype is not None:
                forms[at] = Blank(tuple(inputs[at].shape), one.dtype)
            if one.dtype in DTYPES:
                wide[at] = arrays.xp.astype(inputs[at], arrays.xp.float64, copy=False)
        return operation.evaluate(wide, forms, jitter)

    def awkward_sizes(self) -> list[Sizes]:
        ragged = dict(zip(self.size_names, itertools.cycle(_RAGGED), strict=False))
        few = {name: 2 + size % 4 for name, size in ragged.items()}
        last = [name for name in self.size_names if name in self._row_lengths][:1]
        wishes = [ragged | dict.fromkeys(last, _LONG_ROW), dict.fromkeys(ragged, 1), few]
        for at, name in enumerate(self.size_names):
            power = max((term.powers[at] for term in self.plain.terms), default=1)
            if power <= 2:
                wishes.append(few | {name: _PAST_A_GRID if power <= 1 and at < 2 else _LONG})
        small = self.resized(self.valid(wishes[0])).shrunk(1 << 18, 1 << 26).sizes
        return [small, *map(self.valid, wishes[1:])]

    def miniature(self) -> Self:
        counts = {axis for operand in self.array_inputs for axis in operand.axes[:-1]}
        cut = counts.intersection(self.size_names) - self._row_lengths
        fewer = {name: min(self.sizes[name], _MOST_ROWS) for name in cut}
        return self.resized(self.valid(self.sizes | fewer)).shrunk(1 << 14, 1 << 22)

    def shrunk(self, elements: int, flops: int) -> Self:
        """With no array larger than that, if the sizes allow. Rows stay long, and become few."""
        small, floor = self, self.resized(self.valid(dict.fromkeys(self.size_names, 1)))
        # Where fixed weights alone are too many, that is no reason to leave a single row.
        elements, flops = max(elements, floor.largest), max(flops, 4 * floor.flops)
        while small.largest > elements or small.flops > flops:
            sizes = small.sizes
            cuts = {n: self.valid(sizes | {n: size * 2 // 3 or 1}) for n, size in sizes.items()}
            able = [name for name in sizes if cuts[name] != sizes]
            if not able:
                break
            rows = self._row_lengths
            name = max(able, key=lambda n: (sizes[n] > 4, sizes[n] * (1 if n in rows else 16)))
            small = small.resized(cuts[name])
        return small

    @property
    def largest(self) -> int:
        return max(map(self.elements, (*self.array_inputs, *self.outputs)))

    @property
    def _row_lengths(self) -> set[str]:
        return {operand.axes[-1] for operand in self.array_inputs if len(operand.axes) > 1}

    def _expected(self, inputs: Sequence[Any], *, careful: bool) -> tuple[Expected, ...]:
        arrays, _ = _loaded(self.backend, self.definition.baselines[0])
        evaluate = functools.partial(self.evaluate, inputs)
        return tolerance.expected(arrays, evaluate, self.plain, careful=careful)


@functools.lru_cache(256)
def task_class(definition: Definition, backend: Backend) -> type[CustomTask]:
    """Each size has the example's as its default. For a plain task, this runs no code of it."""
    own: dict[str, Any] = {"definition": definition, "backend": backend, "name": NAME}
    fields: list[Any] = []
    if plain := definition.plain:
        bases: tuple[type, ...] = (PlainTask,)
        fields = [(size.name, int, size.example) for size in plain.sizes]
        names = tuple(size.name for size in plain.sizes)
        rank = max(len(one.axes or ()) for one in plain.inputs)
        limits = dict.fromkeys(names, min(300, int(2 ** (20 / max(rank, 1)))))
        own |= {"plain": plain, "size_names": names, "random_limits": limits}
    else:
        written = executed(needed_for(definition.source, [definition.title]))[definition.title]
        bases = (CustomTask, written)
        own["judge_options"] = CustomTask.judge_options + written.judge_options
    return dataclasses.make_dataclass(
        definition.title, fields, bases=bases, namespace=own, frozen=True, kw_only=True
    )


def example(definition: Definition, backend: Backend) -> CustomTask:
    return task_class(definition, backend)(dtype=definition.dtype)


def eager_run(source: str) -> Run:
    return Loaded(Kernel.parse(EAGER, source), {}).function("run")


@functools.lru_cache(8)
def _loaded(backend: Backend, source: str) -> tuple[Arrays, Operation]:
    operations = backend.operations()
    assert operations is not None
    return backend.arrays(), operations.load(lambda: eager_run(source))


@functools.lru_cache(256)
def _inputs(plain: Plain, dtype: str) -> tuple[Operand | Scalar | Constant, ...]:
    return tuple(_declared(one, dtype) for one in plain.inputs)


def _declared(one: Input, dtype: str) -> Operand | Scalar | Constant:
    if one.literal is not None:
        return Constant(one.name, one.literal)
    if one.axes is None:
        return Scalar(one.name, drawing.bounds(one.domain))
    rolls = one.domain.order != "ascending"
    return Operand(one.name, one.axes, _marked(one.dtype, dtype), rolls=rolls)


def _marked(own: str | None, usual: str) -> str | None:
    return None if own == usual else own


def _rebuilt(definition: Definition, backend: Backend, fields: dict[str, Any]) -> CustomTask:
    return task_class(definition, backend)(**fields)
