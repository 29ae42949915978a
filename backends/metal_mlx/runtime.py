"""Compiles, verifies and times Metal kernels, on a Mac and in the emulator alike."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from autoresearch.backend import Arrays, Call, Device, Inputs, Ledger, Run, blank_inputs
from autoresearch.errors import Rejection
from autoresearch.numpy_arrays import NumpyArrays
from autoresearch.task import Task
from autoresearch.trial import Resources, Status

from . import arrays, failures, guards, recipe, timing, watch
from .arrays import UnifiedArrays, dtype_named, to_mlx, to_numpy
from .gpu import Gpu
from .recipe import Graph, Launch, Recipe
from .timing import GraphBatch, Timer

# MLX would let a greedy kernel push the whole machine into swap.
_CALL_SHARE_OF_MEMORY = 0.45


class MetalCompiler:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.imports = watch.imports(gpu.build_only or gpu.metal_kernel)
        self.classify = functools.partial(failures.classify, gpu)

    def aim(self, device: Device) -> None:
        pass

    def compile(self, run: Run, workload: Task) -> Resources:
        """On a Mac this finds only what the record shows: the first call compiles."""
        inputs = blank_inputs(workload, lambda shape, dtype: mx.zeros(shape, dtype_named(dtype)))
        recorded = watch.record(run, list(inputs))
        if self._gpu.build_only:
            recorded.build()
        matrices = any(launch.multiplies_matrices for launch in recorded.launches)
        return Resources(matrix_instructions="simdgroup_matrix" * matrices)


class MetalRuntime:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._timer = Timer(gpu.clock, gpu.memory_bytes) if gpu.clock else None
        self.arrays: Arrays = UnifiedArrays()
        self.imports = watch.imports(gpu.metal_kernel)
        self.classify = functools.partial(failures.classify, gpu)
        modules = [mx, mx.fast, arrays, guards, recipe, timing, watch]
        classes = [mx.array, watch.Sealed, Launch, Recipe, Timer, GraphBatch, MetalRuntime]
        self.protected: Sequence[object] = [*modules, *classes, UnifiedArrays, NumpyArrays]

    def verify(self, run: Run, inputs: Inputs, ledger: Ledger | None) -> object:
        if ledger is None:
            return call(run, inputs, library=True).result()
        recorded = self._record(run, to_mlx(inputs), ledger)
        return _evaluated(recorded.build(None if self._gpu.checks_memory else guards.guarded))

    def time(
        self, run: Run, slots: Sequence[Inputs], ledgers: Sequence[Ledger | None]
    ) -> GraphBatch:
        if self._timer is None:
            raise RuntimeError("an emulator's time is never a kernel's speed")
        calls: list[Callable[[], Graph]] = [
            self._record(run, inputs, ledger).build
            if ledger
            else functools.partial(_library_graph, run, inputs)
            for inputs, ledger in zip(map(to_mlx, slots), ledgers, strict=True)
        ]
        return GraphBatch(self._timer, calls)

    def _record(self, run: Run, inputs: list[Any], ledger: Ledger) -> Recipe:
        recorded = watch.record(run, inputs)
        wanted, most = recorded.allocated_bytes, self._gpu.memory_bytes * _CALL_SHARE_OF_MEMORY
        if wanted > most:
            message = f"one call allocates {wanted / 1e9:.3g} GB, and may have {most / 1e9:.3g}"
            raise Rejection(Status.OUT_OF_MEMORY, message)
        ledger.rewind()
        ledger.vouch(wanted)
        ledger.launches = len(recorded.launches)
        return recorded


def call(run: Run, inputs: Inputs, *, library: bool) -> Call:
    given = to_mlx(inputs)

    def launch() -> Graph:
        return _library_graph(run, given) if library else watch.record(run, given).build()

    return Call(launch, lambda: _evaluated(launch()))


def _library_graph(run: Run, inputs: list[Any]) -> Graph:
    result: Any = run(*inputs)
    results = list(result) if isinstance(result, tuple) else [result]
    return Graph(results, results)


def _evaluated(graph: Graph) -> object:
    mx.eval(graph.results)
    mx.synchronize()  # A fault may be reported only after the results are.
    return tuple(map(to_numpy, graph.results))
