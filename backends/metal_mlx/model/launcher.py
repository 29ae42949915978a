"""How a model calls a kernel: cheaply in decoding, and elsewhere so that it has a gradient."""

import functools
from typing import Any

import mlx.core as mx

from autoresearch import catalogue
from autoresearch.backend import Backend
from autoresearch.loader import baseline_run
from autoresearch.model.kit import Piece
from autoresearch.model.scenario import DECODE
from autoresearch.task import Task

from ..export.operation import with_gradient
from ..gpu import Gpu
from .choice import Run


class Launcher:
    def __init__(self, backend: Backend, gpu: Gpu) -> None:
        self._backend, self._is_emulated = backend, gpu.metal_kernel is not mx.fast.metal_kernel
        self.framework = functools.cache(self._framework)

    def __call__(self, piece: Piece, phase: str) -> Run:
        if phase != DECODE:

            def framework(*inputs: Any) -> Any:
                return self.framework(piece.workload)(*inputs)

            return functools.partial(with_gradient, piece.run, framework)
        # A replay skips the kernel's Python, and MLX's writing of its source. Only in decoding do
        # shapes recur: MLX keeps a trace of each.
        return piece.run if self._is_emulated else mx.compile(piece.run)

    def _framework(self, workload: Task) -> Run:
        return baseline_run(catalogue.baselines(self._backend, workload)[0], workload)
