"""Tasks as `torch.library` operations, which Inductor calls and fuses around.

An operation names a task and its options, but no kernel. So one graph serves every length of
prompt, and Inductor's caches serve every set of kernels.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from autoresearch import catalogue
from autoresearch.backend import Run
from autoresearch.loader import baseline_run
from autoresearch.task import Operand, Task

from ..backend import CudaTriton

CHOOSER: ContextVar[Callable[[Task], Run]] = ContextVar("chooser")
"""Says what runs a workload. It is set while a rewritten graph runs."""

_LIBRARY = torch.library.Library("autoresearch", "FRAGMENT")


def operation(workload: Task) -> Any:
    """It takes the task's inputs, at any sizes, and returns its outputs."""
    return _defined(_unsized(workload))


def is_ours(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target.namespace == _LIBRARY.ns


def framework(workload: Task) -> Run:
    """The task as torch computes it."""
    return _baseline(_unsized(workload))


def sizes_of(task: Task, shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """Read off the shapes of its array inputs."""
    sizes: dict[str, Any] = {}
    for operand, shape in zip(task.array_inputs, shapes, strict=True):
        sizes = dict(zip(operand.axes, shape, strict=True)) | sizes
    return {name: sizes[name] for name in task.size_names}


def axes(operand: Operand, sizes: dict[str, Any]) -> tuple[Any, ...]:
    """Its shape at `sizes`, which may be symbolic."""
    return tuple(sizes[axis] if axis in sizes else int(axis) for axis in operand.axes)


def _unsized(workload: Task) -> Task:
    return workload.resized(dict.fromkeys(workload.size_names, 2))


@functools.cache
def _baseline(task: Task) -> Run:
    return baseline_run(catalogue.baselines(CudaTriton(), task)[0], task)


@functools.cache
def _defined(task: Task) -> Any:
    options = [f"{key}_{value}".lower() for key, value in task.changed_options.items()]
    name = "_".join([task.name, *options, task.dtype])
    places = [place for place, each in enumerate(task.inputs) if isinstance(each, Operand)]

    @functools.lru_cache(1024)
    def workload(*shapes: torch.Size) -> Task:
        return task.resized(sizes_of(task, shapes))

    def call(*inputs: Any) -> Any:
        run = CHOOSER.get()(workload(*(inputs[place].shape for place in places)))
        results: Any = run(*inputs)
        if isinstance(results, tuple):
            return tuple(each.contiguous() for each in results)
        return results.contiguous()

    def fake(*inputs: Any) -> Any:
        sizes = sizes_of(task, [inputs[place].shape for place in places])
        results = tuple(inputs[0].new_empty(axes(output, sizes)) for output in task.outputs)
        return results if len(results) > 1 else results[0]

    returns = ", ".join(["Tensor"] * len(task.outputs))
    _LIBRARY.define(f"{name}({_parameters(task)}) -> ({returns})")
    _LIBRARY.impl(name, call, "CompositeExplicitAutograd")
    torch.library.register_fake(f"autoresearch::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.autoresearch, name).default


def _parameters(task: Task) -> str:
    parameters = []
    for place, each in enumerate(task.inputs):
        if not isinstance(each, Operand):
            parameters.append(f"float {each.name}")
        else:
            parameters.append(f"Tensor{f'(a{place}!)' if each.mutable else ''} {each.name}")
    return ", ".join(parameters)
