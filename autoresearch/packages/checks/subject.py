"""The export under test, with the means to make its inputs and call it."""

import functools
import importlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import msgspec

from autoresearch.backend import Inputs, Run, Runtime
from autoresearch.errors import UsageError
from autoresearch.judge import cases
from autoresearch.judge.reference import Reference
from autoresearch.judge.values import NORMAL, SecretValues
from autoresearch.kernel import Candidate, Kernel
from autoresearch.loader import Loaded, with_mutable_inputs
from autoresearch.packages.record import FILE, Operation, Record, Shape
from autoresearch.task import Array, Operand, Scalar, Sizes, Task

_ROOT = __name__.partition(".")[0]


class Export:
    """Reading the record loads no framework, so that the environment can still be set."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.record = msgspec.json.decode((folder / FILE).read_bytes(), type=Record)

    @property
    def subjects(self) -> list["Subject"]:
        return [Subject(self, op, shape) for op in self.record.operations for shape in op.shapes]

    @property
    def runtime(self) -> Runtime:
        return self._rig[0]

    @property
    def on_device(self) -> bool:
        return self._rig[1]

    @functools.cached_property
    def task_classes(self) -> dict[str, type[Task]]:
        folder = self.folder / "checks" / "tasks"
        classes: dict[str, type[Task]] = self._exported.task_classes(folder, self.runtime.arrays)
        return classes

    @functools.cached_property
    def _exported(self) -> ModuleType:
        return importlib.import_module(f"{_ROOT}.exported")

    @functools.cached_property
    def package(self) -> ModuleType:
        on_device = self.on_device  # The rig comes first: it may have to stand in for the device.
        if self.record.variant is None:
            return importlib.import_module(self.record.name)
        # Without the device, the library would find no build for this machine.
        path = self.folder if on_device else self.folder / "build" / self.record.variant
        loaded: ModuleType = importlib.import_module("kernels").get_local_kernel(path)
        return loaded

    @functools.cached_property
    def _rig(self) -> tuple[Runtime, bool]:
        opened: tuple[Runtime, bool] = self._exported.open_rig(self.record.operations[0].device)
        return opened


@dataclass(frozen=True)
class Dealt:
    workload: Task
    arrays: list[Array]
    scalars: dict[str, float]

    @property
    def inputs(self) -> Inputs:
        return self.workload.arguments(self.arrays, self.scalars)


@dataclass(frozen=True)
class Subject:
    """One function at one of its tuned shapes."""

    export: Export
    operation: Operation
    shape: Shape

    @functools.cached_property
    def workload(self) -> Task:
        values: dict[str, Any] = self.shape.values
        return self.export.task_classes[self.operation.name](**values)

    @property
    def function(self) -> Run:
        if self.operation.needs_device and not self.export.on_device:
            raise UsageError(f"only {self.operation.device.name} or its like runs this kernel")
        function: Run = getattr(self.export.package, self.operation.name)
        return function

    @property
    def main_case(self) -> Task:
        """The tuned shape, or without the device a miniature of it."""
        return self.workload if self.export.on_device else self.cases()[0]

    @property
    def small_case(self) -> Task:
        return self.cases()[:2][-1]

    def cases(self) -> list[Task]:
        """As the judge chooses them, within the kernel's range."""
        workload, recorded = self.workload, self.operation.device
        device = replace(recorded, timed=self.export.on_device)
        module = getattr(self.export.package, f"_{self.operation.name}")

        def serves(sizes: Sizes) -> bool:
            traits = SimpleNamespace(**device.traits)
            case = SimpleNamespace(**self.shape.values | sizes, device=traits)
            return workload.valid(sizes) == sizes and bool(module.supports(case, {}))

        found = [cases.nearest(w, workload.sizes, serves) for w in cases.wishes(workload, device)]
        if not (chosen := cases.affordable(workload, found, device)):
            raise UsageError("it serves no size small enough to be checked without the device")
        return chosen

    def baseline(self, place: int) -> tuple[Loaded, Candidate]:
        path = self.export.folder / "checks" / "baselines" / f"{self.operation.name}_{place}.py"
        kernel = Kernel.parse(self.operation.baselines[place], path.read_text(encoding="utf-8"))
        return Loaded(kernel, {}), Candidate(kernel, {})

    def framework(self, case: Task) -> Run:
        loaded, candidate = self.baseline(0)
        return loaded.bind(candidate, case)

    def deal(self, case: Task, distribution: str = NORMAL) -> Dealt:
        values = SecretValues(self.export.runtime.arrays, case.dtype, distribution)
        named = list(zip(case.inputs, case.generate(values), strict=True))
        arrays = [value for operand, value in named if isinstance(operand, Operand)]
        scalars = {operand.name: value for operand, value in named if isinstance(operand, Scalar)}
        return self.copy(Dealt(case, arrays, scalars))

    def copy(self, dealt: Dealt) -> Dealt:
        return Dealt(dealt.workload, list(self._copies(dealt)), dealt.scalars)

    def uses_kernel(self, dealt: Dealt) -> bool:
        answers: list[bool] = []

        def ask(*inputs: Any) -> tuple[()]:
            answers.append(self.export.package.uses_kernel(self.function, *inputs))
            return ()

        self.export.runtime.verify(ask, dealt.inputs, None)
        return answers[0]

    def complaint(self, run: Run, dealt: Dealt) -> str | None:
        """What is wrong with a call of `run`, by the judge's own measure."""
        case, xp = dealt.workload, self.export.runtime.arrays.xp
        outputs = self._results(run, given := self.copy(dealt))
        for operand, before, after in zip(
            case.array_inputs, dealt.arrays, given.arrays, strict=True
        ):
            if not operand.mutable and xp.any((before != after) & (before == before)):
                return f"it changed its input `{operand.name}`"
        layouts = [self.export.runtime.arrays.layout(output) for output in outputs]
        got = [layout and (layout.dtype, layout.shape) for layout in layouts]
        if got != (wanted := [(case.dtype_of(o), case.shape(o)) for o in case.results]):
            return f"its results are {got} and should be {wanted}"
        reference = Reference(xp, self.operation.device.memory_bytes, case, dealt.scalars)
        return reference.complaint(
            dealt.arrays, outputs, lambda: self._results(self.framework(case), self.copy(dealt))
        )

    def _results(self, run: Run, dealt: Dealt) -> list[Array]:
        runtime = self.export.runtime
        result = runtime.verify(with_mutable_inputs(run, dealt.workload), dealt.inputs, None)
        runtime.arrays.wait()
        return list(result) if isinstance(result, tuple) else [result]

    def _copies(self, dealt: Dealt) -> Iterator[Array]:
        case, arrays = dealt.workload, self.export.runtime.arrays
        for operand, array in zip(case.array_inputs, dealt.arrays, strict=True):
            dtype = case.dtype_of(operand)
            raw = arrays.raw(case.bytes_of(operand))
            copy = arrays.typed(raw, case.shape(operand), dtype)
            copy[...] = array
            yield copy
