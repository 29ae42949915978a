"""Makes a kernel file of a solution in KernelBench's form, a class `ModelNew`."""

import ast
import contextlib
import textwrap
from pathlib import Path
from typing import TypeGuard

from autoresearch.custom.source import needed_for
from autoresearch.custom.tasks import PlainTask, example
from autoresearch.export.rename import globals_of
from autoresearch.task import Task
from autoresearch.templates import template

SOLUTION = "ModelNew"
_TEMPLATE = Path(__file__).with_name("solution.py.j2")


def is_problem(workload: Task) -> TypeGuard[PlainTask]:
    """Whether its file has KernelBench's form, however that was named."""
    if not isinstance(workload, PlainTask) or workload.definition.title != "Model":
        return False
    return {"get_inputs", "get_init_inputs"} <= globals_of(workload.definition.source).own


def as_kernel(source: str, workload: Task) -> str:
    """Any other text comes back as it is. A solution's lines keep their numbers."""
    own: set[str] = set()
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        own = globals_of(source).own  # The screen says what is wrong with it.
    if "run" in own or SOLUTION not in own or not is_problem(workload):
        return source
    problem = example(workload.definition, workload.backend)
    shapes = {operand.name: problem.shape(operand) for operand in problem.array_inputs}
    state = [one for one in workload.plain.inputs if one.attribute]
    arguments = needed_for(workload.definition.source, ["get_init_inputs"])
    added = template(_TEMPLATE).render(
        arguments=textwrap.indent(ast.unparse(ast.parse(arguments)), "    "),
        given=len(workload.plain.inputs) - len(state),
        state={one.attribute: shapes[one.name] for one in state},
        workload=workload,
        declares="supports" in own,
    )
    return f"{source.rstrip()}\n\n\n{added}"
