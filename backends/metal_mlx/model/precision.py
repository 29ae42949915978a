"""A model at a higher precision than its own, with the same weights."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_map, tree_map_with_path

from .choice import Run
from .modules import Module, dtype_of, is_float

_ONLY_FLOAT32 = ("gather_mm", "gather_qmm")


@contextlib.contextmanager
def widened(model: Module) -> Iterator[Run]:
    """In float32, or for a model in float32, in float64 on the CPU."""
    wide = mx.float64 if dtype_of(model) == mx.float32 else mx.float32

    def cast(path: str, value: Any) -> Any:
        # Nothing dequantises to float64.
        is_scale = path.endswith(("scales", "biases"))
        return value.astype(mx.float32 if is_scale else wide) if is_float(value) else value

    def call(*arguments: Any, **keywords: Any) -> Any:
        # Only the graph holds the casts, so each is freed once it is used.
        own = model.parameters()
        model.update(tree_map_with_path(cast, own))
        try:
            arguments, named = tree_map(lambda x: cast("", x), (arguments, _but_cache(keywords)))
            return model(*arguments, **keywords | named)
        finally:
            model.update(own)

    with contextlib.ExitStack() as stack:
        if wide == mx.float64:
            stack.enter_context(mx.stream(mx.cpu))
            stack.enter_context(mock.patch.object(mx, "quantized_matmul", _dequantised_product))
            for name in _ONLY_FLOAT32:
                stack.enter_context(mock.patch.object(mx, name, _in_float32(getattr(mx, name))))
        yield call


def _in_float32(function: Run) -> Run:
    def call(*arguments: Any, **keywords: Any) -> Any:
        given = arguments, keywords
        arguments, keywords = tree_map(lambda x: x.astype(mx.float32) if is_float(x) else x, given)
        return function(*arguments, **keywords).astype(mx.float64)

    return call


def _but_cache(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name != "cache"}


def _dequantised_product(
    x: mx.array,
    w: mx.array,
    scales: mx.array,
    biases: mx.array | None = None,
    transpose: bool = True,
    *layout: Any,
    **named: Any,
) -> mx.array:
    weight = mx.dequantize(w, scales, biases, *layout, **named)
    return x @ (weight.swapaxes(-1, -2) if transpose else weight)
