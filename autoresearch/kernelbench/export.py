"""`export format=kernelbench`: each winner as a `ModelNew` file, for KernelBench's evaluator."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import ClassVar

from autoresearch.backend import Backend
from autoresearch.custom.definition import Input
from autoresearch.custom.source import needed_for
from autoresearch.custom.tasks import PlainTask
from autoresearch.export.best import file_text, standalone
from autoresearch.export.destination import write_files
from autoresearch.export.rename import globals_of, renamed
from autoresearch.exporting import Request, Say, Winner
from autoresearch.kernel import Kernel
from autoresearch.kernelbench.solution import SOLUTION, is_problem
from autoresearch.report import wording


@dataclass(frozen=True)
class KernelBenchExport:
    keys: ClassVar[tuple[str, ...]] = ("out",)
    backend: Backend

    def write(self, winners: Sequence[Winner], request: Request, say: Say) -> bool:
        out, files = request.paths["out"], dict[str, str]()
        lines = []
        for winner in winners:
            workload = winner.workload
            if not is_problem(workload):
                say(f"{workload.label}: left out: it is not a problem in KernelBench's form")
                continue
            stem = re.sub(r"[^\w-]", "_", PurePath(workload.definition.file).stem)
            names = (f"{stem}{f'.{n}' * (n > 1)}.py" for n in range(1, len(files) + 2))
            name = next(name for name in names if name not in files)
            files[name] = self._text(winner, workload)
            lines.append(f"{out / name}: {wording.verdict(winner.measurement)}")
        if files:
            write_files(out, files)
        for line in lines:
            say(line)
        return bool(files)

    def _text(self, winner: Winner, workload: PlainTask) -> str:
        """Being a `Model`, it draws the same weights under the evaluator's seed."""
        problem, device = workload.definition, winner.device
        source = standalone(winner.candidate, workload, self.backend, device).kernel.source
        # The evaluator may run this file among the problem's own names.
        taken = (globals_of(problem.source).own | {SOLUTION}) - {"run", "supports"}
        source = renamed(source, {n: f"_kernel_{n}" for n in taken & globals_of(source).own})
        given = [one.name for one in workload.plain.inputs if not one.attribute]
        passed = "".join(f"            {_argument(one)},\n" for one in workload.plain.inputs)
        solution = (
            f"class {SOLUTION}(Model):\n"
            f"    def forward({', '.join(['self', *given])}):\n"
            f"        return run(\n{passed}        )\n"
        )
        whole = "\n\n".join([source, needed_for(problem.source, ["Model"]), solution])
        versions = ", ".join(f"{name} {version}" for name, version in device.versions.items())
        header = [
            f"A solution of {problem.file}, checked as {workload.label}.",
            f"On {device.name} ({versions}): {wording.verdict(winner.measurement)}.",
            "Forward only. Inputs that the kernel does not serve go to the problem's own code.",
        ]
        return file_text(Kernel.parse(problem.file, whole), self.backend, header)


def _argument(one: Input) -> str:
    if one.attribute:
        owner, _, name = one.attribute.rpartition(".")
        plain = all(map(str.isidentifier, one.attribute.split(".")))
        found = f"getattr(self.get_submodule({owner!r}), {name!r})"
        # A tensor that wants a gradient would go to the framework, and the evaluator times with it.
        return f"{f'self.{one.attribute}' if plain else found}.detach()"
    if one.axes is None:
        return one.name
    # The evaluator casts every input to its floating-point type, labels and masks too.
    integer = "float" not in str(one.dtype)
    return f"{one.name}{f'.to(torch.{one.dtype})' * integer}.contiguous()"
