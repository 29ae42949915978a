"""Gives a Metal kernel, which MLX cannot differentiate, the gradient of MLX's own operation."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx


def with_gradient(run: Callable[..., Any], framework: Callable[..., Any], *inputs: Any) -> Any:
    """`run(*inputs)`. MLX does not tell a function whether a gradient is being taken."""
    places = [place for place, each in enumerate(inputs) if isinstance(each, mx.array)]
    others = [None if place in places else each for place, each in enumerate(inputs)]

    def merged(arrays: Sequence[mx.array]) -> list[Any]:
        each = iter(arrays)
        return [next(each) if place in places else other for place, other in enumerate(others)]

    def gradients(primals: Any, cotangents: Any, _: Any) -> list[mx.array]:
        arrays = _listed(primals)

        def of_floats(*floats: mx.array) -> list[mx.array]:
            each = iter(floats)
            results = framework(*merged([next(each) if _is_float(x) else x for x in arrays]))
            return [*filter(_is_float, _listed(results))]

        floats, weights = ([*filter(_is_float, _listed(x))] for x in (arrays, cotangents))
        found = iter(mx.vjp(of_floats, floats, weights)[1])
        return [next(found) if _is_float(x) else mx.zeros_like(x) for x in arrays]

    function = mx.custom_function(lambda *arrays: run(*merged(arrays)))
    function.vjp(gradients)
    return function(*(inputs[place] for place in places))


def _listed(arrays: Any) -> list[mx.array]:
    return list(arrays) if isinstance(arrays, tuple | list) else [arrays]


def _is_float(array: mx.array) -> bool:
    return mx.issubdtype(array.dtype, mx.floating)
