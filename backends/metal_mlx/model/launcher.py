"""How a model calls a kernel: cheaply in decoding, and elsewhere so that it has a gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from autoresearch import catalogue
from autoresearch.backend import Backend
from autoresearch.kernel import Candidate
from autoresearch.loader import Loaded
from autoresearch.model.kit import Piece
from autoresearch.model.scenario import DECODE
from autoresearch.task import Task

from ..gpu import Gpu
from .choice import Run
from .modules import arrays_in, is_float


class Launcher:
    def __init__(self, backend: Backend, gpu: Gpu) -> None:
        self._backend, self._is_emulated = backend, gpu.metal_kernel is not mx.fast.metal_kernel
        self.framework = functools.cache(self._framework)

    def __call__(self, piece: Piece, phase: str) -> Run:
        if phase != DECODE:
            return _with_gradient(piece.run, functools.partial(self.framework, piece.workload))
        # A replay skips the kernel's Python, and MLX's writing of its source. Only in decoding do
        # shapes recur: MLX keeps a trace of each.
        return piece.run if self._is_emulated else mx.compile(piece.run)

    def _framework(self, workload: Task) -> Run:
        baseline = catalogue.baselines(self._backend, workload)[0]
        return Loaded(baseline, {}).bind(Candidate(baseline, {}), workload)


def _with_gradient(run: Run, framework: Callable[[], Run]) -> Run:
    """MLX takes gradients of a model in any mode, and does not tell the model that it does."""

    def call(*inputs: Any) -> Any:
        given = [x for x in inputs if isinstance(x, mx.array)]
        numbers = inputs[len(given) :]

        def gradients(arrays: Sequence[mx.array], cotangents: Any, _: Any) -> list[mx.array]:
            def of_floats(*floats: mx.array) -> list[mx.array]:
                each = iter(floats)
                merged = (next(each) if is_float(x) else x for x in arrays)
                return arrays_in(framework()(*merged, *numbers))

            found = iter(mx.vjp(of_floats, [*filter(is_float, arrays)], arrays_in(cotangents))[1])
            return [next(found) if is_float(x) else mx.zeros_like(x) for x in arrays]

        function = mx.custom_function(lambda *arrays: run(*arrays, *numbers))
        function.vjp(gradients)
        return function(*given)

    return call
