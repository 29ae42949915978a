"""Runs code twice: lazily at its own dtypes, to learn where it rounds, and then in float64."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map

from autoresearch.dtypes import DTYPES, DType
from autoresearch.errors import UsageError
from autoresearch.operations import TIE, Jitter, result_error, summing_error

from ..arrays import name_of
from .calls import DTYPE
from .graph import Primitive, graph_of, is_float


@dataclass(frozen=True)
class Step:
    """One call of MLX."""

    name: str
    dtypes: list[mx.Dtype]
    """Of its results. For `DTYPE`, the answer."""
    primitives: list[Primitive] = field(default_factory=list)


class Recorder:
    def __init__(self) -> None:
        self.steps: list[Step] = []

    def __call__(
        self, name: str, function: Callable[..., Any], args: Any, keywords: dict[str, Any]
    ) -> Any:
        def alone(*given: mx.array) -> list[mx.array]:
            each = iter(given)
            own, named = _mapped(lambda _: copy.copy(next(each)), (args, keywords))
            return arrays_in(function(*own, **named))

        keywords.pop("stream", None)
        result = function(*args, **keywords)
        if name == DTYPE:
            self.steps.append(Step(name, [result]))
        elif made := arrays_in(result):
            primitives = graph_of(alone, arrays_in((args, keywords))).primitives
            self.steps.append(Step(name, [each.dtype for each in made], primitives))
        else:
            self.steps.append(Step(name, []))
        return result


class Player:
    def __init__(self, steps: Sequence[Step], jitter: Jitter | None, coarsest: float) -> None:
        """`coarsest` is the largest epsilon among the inputs."""
        self._steps, self._jitter, self._coarsest = iter(steps), jitter, coarsest

    def __call__(
        self, name: str, function: Callable[..., Any], args: Any, keywords: dict[str, Any]
    ) -> Any:
        step = next(self._steps, None)
        if step is None or step.name != name:
            raise UsageError("it takes other steps from call to call: keep no state in it")
        if name == DTYPE:
            return step.dtypes[0]
        if not step.dtypes:
            return function(*args, **keywords)
        if any(each.name == "View" and _has_floats(each) for each in step.primitives):
            raise UsageError("it reinterprets an array's bits, which float64 cannot follow")
        keywords.pop("stream", None)
        if name.startswith("__i") and name != "__invert__":  # Other names must see the change.
            args[0][...] = self._computed(step, function, (copy.copy(args[0]), *args[1:]), {})
            return args[0]
        return self._computed(step, _IN_FLOAT64.get(name, function), args, keywords)

    def _computed(self, step: Step, function: Callable[..., Any], args: Any, keywords: Any) -> Any:
        summing = summing_error(max((each.terms for each in step.primitives), default=1))
        before = summing + self._operand_error(step)
        given = _mapped(lambda each: self._moved(_cast(each, mx.float64), before), (args, keywords))
        try:
            result = _performed(function, given, mx.float64)
        except (ValueError, RuntimeError):  # MLX has some operations in float32 at most.
            result = _performed(function, given, mx.float32)
        result = _mapped(lambda each: _cast(each, mx.float64), result)
        if all(each.is_exact for each in step.primitives):
            return result
        dtypes = iter(step.dtypes)
        return _mapped(lambda each: self._rounded(each, next(dtypes), summing), result)

    def _operand_error(self, step: Step) -> float:
        if any(each.is_choice for each in step.primitives):
            return TIE
        products = [each for each in step.primitives if each.is_product]
        # Attention rounds between its products, and a widened product may be done in half.
        rounds = len(products) > 1 or any(p.outputs[0].dtype == mx.float32 for p in products)
        return self._coarsest / 2 if rounds else 0.0

    def _moved(self, array: mx.array, relative: float, absolute: float = 0.0) -> mx.array:
        """By factors, and not by new values, so that it also works under `vmap` and `grad`."""
        if self._jitter is None or not relative or not is_float(array.dtype):
            return array
        ones = np.ones(array.shape)
        moved = array * widened(self._jitter(ones, relative))
        if absolute:
            moved += mx.sign(array) * widened(self._jitter(ones, 0.0, absolute) - 1)
        return _evaluated(moved)

    def _rounded(self, array: mx.array, dtype: mx.Dtype, summing: float) -> mx.array:
        if self._jitter is None or (kind := kind_of(dtype)) is None:
            return array
        moved = self._moved(array, result_error(kind) + summing, kind.negligible / 2)
        return mx.where(mx.abs(array) > kind.largest, mx.sign(array) * mx.inf, moved)


def arrays_in(tree: object) -> list[mx.array]:
    return [leaf for _, leaf in tree_flatten([tree]) if isinstance(leaf, mx.array)]


def kind_of(dtype: mx.Dtype) -> DType | None:
    """A kernel need not compute in float64 where the operation does."""
    return DTYPES.get(name_of(dtype), DTYPES["float32"]) if is_float(dtype) else None


def widened(array: Any) -> mx.array:
    """Of NumPy's. Left to itself, MLX would narrow float64."""
    array = np.asarray(array)
    return mx.array(array, mx.float64 if array.dtype.kind == "f" else None)


def _performed(function: Callable[..., Any], given: Any, dtype: mx.Dtype) -> Any:
    def in_dtype(leaf: object) -> object:
        if isinstance(leaf, mx.Dtype) and is_float(leaf):
            return dtype
        return _cast(leaf, dtype) if isinstance(leaf, mx.array) else leaf

    args, keywords = tree_map(in_dtype, given)
    return _evaluated(function(*args, **keywords))


def _evaluated(result: Any) -> Any:
    """Now, so that its operands are freed. Under `vmap` that is not allowed."""
    try:
        mx.eval(arrays_in(result))
    except ValueError as error:
        if "function transformations" not in str(error):
            raise
    return result


def _mapped(function: Callable[[mx.array], mx.array], tree: Any) -> Any:
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, mx.array) else leaf, tree)


def _cast(array: mx.array, dtype: mx.Dtype) -> mx.array:
    return array.astype(dtype) if is_float(array.dtype) else array


def _has_floats(primitive: Primitive) -> bool:
    return any(is_float(each.dtype) for each in (*primitive.inputs, *primitive.outputs))


def _rms_norm(x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
    normed = x * mx.rsqrt(mx.square(x).mean(-1, keepdims=True) + eps)
    return normed if weight is None else normed * weight


def _layer_norm(
    x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float
) -> mx.array:
    normed = _rms_norm(x - x.mean(-1, keepdims=True), weight, eps)
    return normed if bias is None else normed + bias


# Given float64, MLX's own still compute in float32.
_IN_FLOAT64: dict[str, Callable[..., Any]] = {"rms_norm": _rms_norm, "layer_norm": _layer_norm}
