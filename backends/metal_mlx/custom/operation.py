"""An operation in plain MLX: traced at its own dtypes, and computed in float64 on the CPU."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from autoresearch.backend import Run
from autoresearch.errors import UsageError
from autoresearch.operations import Blank, Jitter, Trace
from autoresearch.task import Array

from ..arrays import dtype_name, dtype_named
from .calls import intercepted
from .graph import Graph, graph_of
from .steps import Player, Recorder, Step, arrays_in, kind_of, widened


class MlxOperation:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._recorded: tuple[str, list[Step]] = ("", [])

    def trace(self, forms: Sequence[object]) -> Trace:
        results: list[Any] = []

        def whole(*arrays: mx.array) -> list[mx.array]:
            each = iter(arrays)
            inputs = [copy.copy(next(each)) if isinstance(f, Blank) else f for f in forms]
            results.append(self._run(*inputs))
            return [*arrays_in(inputs), *_parts(results[0])]

        with _on_cpu():
            try:
                graph = graph_of(whole, arrays_in(_blanks(forms)))
            except ValueError as error:
                if "Attempting to eval" not in str(error):
                    raise
                raise UsageError(
                    "it evaluates an array, or reads a value in Python, so a call would wait for "
                    "the GPU and cannot be timed: leave out `mx.eval`, and use `mx.where`"
                ) from None
        _require_plain(graph)
        _require_scales(graph)
        outputs, result = graph.outputs[len(graph.inputs) :], results[0]
        plain = type(result) is tuple or isinstance(result, mx.array)
        return Trace(
            [Blank(each.shape, dtype_name(each.dtype)) for each in outputs],
            [each.flops for each in graph.primitives if each.flops],
            "none" if plain else "dict" if isinstance(result, dict) else "sequence",
            chooses=any(each.is_choice for each in graph.primitives),
        )

    def evaluate(
        self, inputs: Sequence[Any], forms: Sequence[object], jitter: Jitter | None
    ) -> list[Array]:
        with _on_cpu():
            blanks = _blanks(forms)
            kinds = (kind_of(each.dtype) for each in arrays_in(blanks))
            coarsest = max((kind.epsilon for kind in kinds if kind), default=0.0)
            if self._recorded[0] != repr(forms):
                with intercepted(recorder := Recorder()):
                    self._run(*blanks)
                self._recorded = repr(forms), recorder.steps
            pairs = zip(inputs, forms, strict=True)
            given = [widened(x) if isinstance(form, Blank) else x for x, form in pairs]
            with intercepted(Player(self._recorded[1], jitter, coarsest)):
                result = self._run(*given)
            outputs = [x.astype(mx.float64) if kind_of(x.dtype) else x for x in _parts(result)]
            mx.eval(outputs)
        return [np.array(each) for each in outputs]


@contextlib.contextmanager
def _on_cpu() -> Iterator[None]:
    """Only there has MLX float64. Compiled functions would hide their steps."""
    mx.disable_compile()
    try:
        with mx.stream(mx.cpu):
            yield
    finally:
        mx.enable_compile()


def _blanks(forms: Sequence[object]) -> list[object]:
    return [mx.zeros(f.shape, dtype_named(f.dtype)) if isinstance(f, Blank) else f for f in forms]


def _parts(result: Any) -> list[mx.array]:
    parts = list(result.values()) if isinstance(result, dict) else result
    parts = list(parts) if isinstance(parts, tuple | list) else [parts]
    for part in (part for part in parts if not isinstance(part, mx.array)):
        raise UsageError(
            f"it returns a value of type {type(part).__name__}: return an array, or a flat tuple"
        )
    return parts


def _require_plain(graph: Graph) -> None:
    """Its outputs begin with its inputs, as they are after the call."""
    count = len(graph.inputs)
    if graph.outputs[:count] != graph.inputs:
        raise UsageError("it changes an input in place: write `x = x + y` for `x += y`")
    if any(graph.shown_by(each) is not None for each in graph.outputs[count:]):
        raise UsageError(
            "it returns an input or a view of one, which takes no kernel: leave that out, or "
            "return `mx.contiguous` of it"
        )
    if any(value.dtype == mx.complex64 for each in graph.primitives for value in each.outputs):
        raise UsageError(
            "it uses complex numbers, for which MLX has no higher precision to check against: "
            "write the real and imaginary parts out"
        )
    if any(each.name == "CustomKernel" for each in graph.primitives):
        raise UsageError(
            "it launches a Metal kernel, which has no float64: write it in MLX's own operations, "
            "and give that kernel as start="
        )


def _require_scales(graph: Graph) -> None:
    """MLX does not check this, and would read past their end."""
    for primitive in graph.primitives:
        if primitive.name in ("QuantizedMatmul", "GatherQMM"):
            _, weights, scales, *_ = primitive.inputs
            if weights.shape[:-1] != scales.shape[:-1]:
                raise ValueError("quantised weights need a row of scales for each of their rows")
