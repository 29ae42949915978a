"""Runs the shipped Metal kernels in this process, with the emulator in place of Metal."""

from dataclasses import dataclass

import numpy as np
import pytest

from autoresearch import catalogue
from autoresearch.backend import Device
from autoresearch.backends.metal_mlx import emulator
from autoresearch.backends.metal_mlx.backend import MetalMlx
from autoresearch.cli import config
from autoresearch.dtypes import DTYPES
from autoresearch.judge.comparator import Errors, Target
from autoresearch.judge.values import NORMAL, SecretValues
from autoresearch.kernel import Candidate, Kernel
from autoresearch.loader import Loaded
from autoresearch.numpy_arrays import NumpyArrays
from autoresearch.task import Task

if reason := emulator.missing():
    pytest.skip(reason, allow_module_level=True)

import mlx.core as mx

TASKS = {name: type(config.default_task(name, "metal_mlx")) for name in catalogue.tasks(MetalMlx())}
KERNELS = {
    f"{task}/{kernel.name.removesuffix('.py')}": kernel
    for task in TASKS
    for kernel in catalogue.shipped_kernels(MetalMlx(), task)
}
QUANTISED = [name for name in KERNELS if name.startswith("quant_matmul/")]
DEVICE = Device("emulator", False, 0, list(DTYPES), {}, {})


class SeededArrays(NumpyArrays):
    def __init__(self):
        self._generator = np.random.default_rng(0)

    def normal(self, count, seed):
        return self._generator.standard_normal(count, np.float32)


@dataclass(frozen=True)
class Case:
    kernel: str
    workload: Task
    params: dict

    @property
    def label(self):
        values = ",".join(map(str, self.params.values()))
        return f"{self.kernel} {self.workload.label.partition(' ')[2]} {values}"


def workload_of(kernel, sizes, dtype="float16", **options):
    task = TASKS[kernel.partition("/")[0]]
    options |= KERNELS[kernel].built_in if kernel in KERNELS else {}
    return task(dtype=dtype, **dict(zip(task.size_names, sizes, strict=True)), **options)


def at_defaults(kernel, sizes, dtype="float16", **options):
    return Case(kernel, workload_of(kernel, sizes, dtype, **options), KERNELS[kernel].defaults)


def covering(configs):
    """A few of `configs`, the first among them, that have every value which any of them has."""
    chosen = [configs[0]]
    unseen = {item for params in configs for item in params.items()} - set(configs[0].items())
    while unseen:
        chosen.append(max(configs, key=lambda params: len(unseen & set(params.items()))))
        unseen -= set(chosen[-1].items())
    return chosen


def draws(workload, distributions):
    """Inputs by distribution, with floats in float64."""
    arrays = SeededArrays()
    for distribution in distributions:
        inputs = workload.generate(SecretValues(arrays, workload.dtype, distribution))
        yield distribution, [x.astype(np.float64) if is_floating(x) else x for x in inputs]


def is_floating(value):
    return isinstance(value, np.ndarray) and value.dtype.kind not in "iu"


def assert_right(run, workload, distribution, inputs):
    xp, dtype = NumpyArrays().xp, getattr(mx, workload.dtype)
    result = run(*(
        x if isinstance(x, float) else mx.array(x, dtype if is_floating(x) else None)
        for x in inputs
    ))  # fmt: skip
    outputs = result if isinstance(result, tuple) else (result,)
    with np.errstate(all="ignore"):
        references = workload.reference(xp, *inputs)
        for operand, output, expected in zip(workload.outputs, outputs, references, strict=True):
            assert (output.shape, output.dtype) == (workload.shape(operand), dtype)
            errors, got = Errors(), np.array(output.astype(mx.float32))
            errors.add(xp, got, Target.of(xp, expected, workload.dtype))
            assert errors.within(), f"{distribution}: {errors.complaint(output.shape, None)}"


class Rig:
    def __init__(self, cache):
        self._emulator = emulator.Emulator(cache)

    def bind(self, case, edit=lambda source: source):
        kernel = KERNELS[case.kernel]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(mx.fast, "metal_kernel", self._emulator.metal_kernel)
            loaded = Loaded(Kernel.parse(kernel.name, edit(kernel.source)), {})
        assert loaded.supports(case.workload, case.params, DEVICE)
        return loaded.bind(Candidate(kernel, case.params), case.workload)

    def check(self, case, distributions=(NORMAL,), edit=lambda source: source, alter=None):
        """Assert that the kernel is right, and return what its last call did.

        `edit` changes its source, and `alter` changes its inputs in place.
        """
        run = self.bind(case, edit)
        for distribution, inputs in draws(case.workload, distributions):
            if alter:
                alter(*inputs)
            self._emulator.reset()
            assert_right(run, case.workload, distribution, inputs)
        return self._emulator.counts
