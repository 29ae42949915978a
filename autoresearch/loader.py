"""Turns a candidate's text into a function, inside a child process."""

import builtins
import functools
import linecache
import sys
import traceback
from collections.abc import Callable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from autoresearch.backend import Device, Run
from autoresearch.kernel import Candidate, Kernel
from autoresearch.task import Task
from autoresearch.trial import Params

_PREFIX = "autoresearch_kernel_"


class Loaded:
    def __init__(self, kernel: Kernel, imports: Mapping[str, object]) -> None:
        """Run the file afresh, giving it `imports` in place of the real modules of those names."""

        def import_(name: str, *args: Any, **keywords: Any) -> object:
            # `import a.b` asks for the package `a`, and `from a.b import c` for `a.b` itself.
            wanted = name if any(args[2:3]) else name.partition(".")[0]
            return imports.get(wanted) or builtins.__import__(name, *args, **keywords)

        self._kernel = kernel
        self._module = ModuleType(_PREFIX + kernel.hash)
        filename = self._module.__file__ = self._module.__name__ + ".py"
        vars(self._module)["__builtins__"] = vars(builtins) | {"__import__": import_}
        # Triton and tracebacks read the source back through these two tables.
        lines = [line + "\n" for line in kernel.source.split("\n")]
        linecache.cache[filename] = (len(kernel.source), None, lines, filename)
        sys.modules[self._module.__name__] = self._module
        exec(compile(kernel.source, filename, "exec", dont_inherit=True), vars(self._module))

    def bind(self, candidate: Candidate, workload: Task, function: str = "run") -> Run:
        keywords = candidate.params | self._kernel.option_keywords(workload)
        return functools.partial(self.function(function), **keywords)

    def function(self, name: str) -> Run:
        found: Run = getattr(self._module, name)
        return found

    def defines(self, function: str) -> bool:
        return hasattr(self._module, function)

    def before(self, suffix: str, notice: Callable[[], None]) -> None:
        """Have `notice` called ahead of each function that an export added with this suffix."""

        def noticed(function: Run, *inputs: Any, **keywords: Any) -> object:
            notice()
            return function(*inputs, **keywords)

        for name, function in list(vars(self._module).items()):
            if name.startswith("_best") and name.endswith(suffix):
                setattr(self._module, name, functools.partial(noticed, function))

    def supports(self, workload: Task, params: Params, device: Device) -> bool:
        if not self._kernel.has_supports:
            return True
        case = SimpleNamespace(
            **workload.sizes,
            **workload.options,
            dtype=workload.dtype,
            device=SimpleNamespace(**device.traits),
        )
        return bool(self._module.supports(case, dict(params)))


def baseline_run(baseline: Kernel, workload: Task) -> Run:
    """Its `run`, loaded afresh, with the real framework and the workload's options."""
    return Loaded(baseline, {}).bind(Candidate(baseline, {}), workload)


def with_mutable_inputs(run: Run, workload: Task) -> Run:
    """`run`, returning all of `Task.results`. In a lazy framework, only that makes its writes."""
    places = [workload.inputs.index(each) for each in workload.results if each.mutable]

    def extended(*inputs: object) -> object:
        result = run(*inputs)
        return (*(result if type(result) is tuple else [result]), *(inputs[at] for at in places))

    return extended if places else run


def explain(error: BaseException) -> str:
    """An exception, with the line of the kernel file that it last passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename.startswith(_PREFIX)]
    where = f"line {lines[-1]}: " if lines else ""
    text = f"{type(error).__name__}: {str(error) or frames[-1].line}"
    if error.__cause__ and str(error.__cause__) not in text:
        text += f"\n{type(error.__cause__).__name__}: {error.__cause__}"
    return where + text
