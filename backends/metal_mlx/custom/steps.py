"""Runs code twice: lazily at its own dtypes, to learn where it rounds, and then in float64."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map

from autoresearch.dtypes import DTYPES, DType
from autoresearch.errors import UsageError
from autoresearch.operations import TIE, Jitter, result_error, summing_error

from ..arrays import dtype_name
from .calls import DTYPE
from .fused import IN_FLOAT64
from .graph import Primitive, graph_of, is_float

_Tree = TypeVar("_Tree")
_ON_SCALARS = frozenset(
    """add clip divide equal full greater greater_equal less less_equal logaddexp maximum minimum
    multiply not_equal power remainder subtract where""".split()
)


@dataclass(frozen=True)
class Step:
    """One call of MLX."""

    name: str
    dtypes: list[mx.Dtype]
    """Of its results. For `DTYPE`, the answer."""
    primitives: list[Primitive] = field(default_factory=list)
    indices: list[tuple[int, int]] = field(default_factory=list)
    """As `Graph.indices` gives them, among the call's arrays."""
    scalar_kind: mx.Dtype | None = None
    """What MLX rounds the Python floats among its arguments to."""


class Recorder:
    def __init__(self) -> None:
        self.steps: list[Step] = []

    def __call__(
        self, name: str, function: Callable[..., Any], args: Any, keywords: dict[str, Any]
    ) -> Any:
        def alone(*given: mx.array) -> list[mx.array]:
            each = iter(given)
            own, named = _mapped(lambda _: copy.copy(next(each)), (args, keywords))
            return arrays_in(_changed(function(*own, **named), name, own))

        keywords.pop("stream", None)
        result = function(*args, **keywords)
        if name == DTYPE:
            self.steps.append(Step(name, [result]))
        elif made := arrays_in(_changed(result, name, args)):
            given = arrays_in((args, keywords))
            graph, dtypes = graph_of(alone, given), [each.dtype for each in made]
            floats = [each.dtype for each in (*made, *given) if is_float(each.dtype)]
            kind = floats[0] if floats and (name[:2] == "__" or name in _ON_SCALARS) else None
            self.steps.append(Step(name, dtypes, graph.primitives, list(graph.indices()), kind))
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
        _require_in_range(step, arrays_in((args, keywords)))
        if name == "__setitem__":
            return function(*args)
        args, keywords = tree_map(lambda leaf: self._scalar(leaf, step), (args, keywords))
        if name.startswith("__i") and name != "__invert__":  # Other names must see the change.
            args[0][...] = self._computed(step, function, (copy.copy(args[0]), *args[1:]), {})
            return args[0]
        return self._computed(step, IN_FLOAT64.get(name, function), args, keywords)

    def _computed(self, step: Step, function: Callable[..., Any], args: Any, keywords: Any) -> Any:
        summing = summing_error(max((each.terms for each in step.primitives), default=1))
        before = summing + self._operand_error(step)
        given = _mapped(lambda each: self._moved(_cast(each, mx.float64), before), (args, keywords))
        widest = mx.float64 if all(each.has_float64 for each in step.primitives) else mx.float32
        try:
            result = _performed(function, given, widest)
        except (ValueError, RuntimeError):  # MLX has some operations in float32 at most.
            result = _performed(function, given, mx.float32)
        result = _mapped(lambda each: _cast(each, mx.float64), result)
        if all(each.is_exact for each in step.primitives):
            return result
        dtypes = iter(step.dtypes)
        return _mapped(lambda each: self._rounded(each, next(dtypes), summing), result)

    def _scalar(self, leaf: object, step: Step) -> object:
        """MLX computes `half * 0.1` with 0.1 in half precision. A kernel may, or may not."""
        if self._jitter is None or step.scalar_kind is None or type(leaf) is not float:
            return leaf
        error = abs(float(np.array(mx.array(leaf, step.scalar_kind).astype(mx.float64))) - leaf)
        if not math.isfinite(error):
            return leaf
        return leaf + error * float(self._jitter(np.ones(1), 1.0)[0] - 1)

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
    named: Any = tree_flatten([tree])
    return [leaf for _, leaf in named if isinstance(leaf, mx.array)]


def kind_of(dtype: mx.Dtype) -> DType | None:
    """A kernel need not compute in float64 where the operation does."""
    return DTYPES.get(dtype_name(dtype), DTYPES["float32"]) if is_float(dtype) else None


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


def _changed(result: object, name: str, args: Sequence[object]) -> object:
    return args[0] if name == "__setitem__" else result


def _require_in_range(step: Step, arrays: list[mx.array]) -> None:
    """MLX checks no index, and the survey finds an input's range by what fails."""
    for place, length in step.indices:
        with _unless_transformed():
            mx.eval(arrays[place])
            index = np.array(arrays[place])
            if index.size and not -length <= int(index.min()) <= int(index.max()) < length:
                raise IndexError(f"an index is out of range for an axis of {length}")


def _evaluated(result: _Tree) -> _Tree:
    """Now, so that its operands are freed."""
    with _unless_transformed():
        mx.eval(arrays_in(result))
    return result


@contextlib.contextmanager
def _unless_transformed() -> Iterator[None]:
    """Under `vmap`, arrays cannot be evaluated."""
    try:
        yield
    except ValueError as error:
        if "function transformations" not in str(error):
            raise


def _mapped(function: Callable[[mx.array], mx.array], tree: Any) -> Any:
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, mx.array) else leaf, tree)


def _cast(array: mx.array, dtype: mx.Dtype) -> mx.array:
    return array.astype(dtype) if is_float(array.dtype) else array


def _has_floats(primitive: Primitive) -> bool:
    return any(is_float(each.dtype) for each in (*primitive.inputs, *primitive.outputs))
