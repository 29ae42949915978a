"""Finds a model's products, norms and MLPs by what they compute.

A module's parameters suggest what it might be. It is that if its graph equals the graph of that
operation on the same parameters. No name of a class, a child or a parameter counts.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from autoresearch.dtypes import DTYPES

from ..arrays import dtype_name
from .expression import Expression, expression_of
from .modules import Module, Path, child, copy_of, descendants, named
from .witness import operations_behind

_METHODS = ("__call__", "as_linear")
"""The second is MLX's name for an embedding's use as the head."""
_PROBES = ((1, 1), (3, 8209))
"""The axes before the last. A model may take another path for one token, or for very many."""
_FORMATS = {4: "affine4", 8: "affine8"}
_GROUP_SIZES = (32, 64, 128)
_ACTIVATIONS = {"silu": nn.silu, "gelu": nn.gelu, "gelu_tanh": nn.gelu_approx, "relu": nn.relu}


@dataclass(frozen=True, eq=False)
class Linear:
    n: int
    k: int
    dtype: mx.Dtype
    weights: tuple[str, ...]
    """The names of its weight, and if that is quantised, of its scales and offsets."""
    biases: tuple[str, ...]
    """One name, or none."""
    bits: int = 0
    group_size: int = 0

    @property
    def storage(self) -> dict[str, Any]:
        """The options of a task that say how the weight is stored."""
        return {"format": _FORMATS[self.bits], "group_size": self.group_size} if self.bits else {}

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for products that can share a launch."""
        return self.k, self.dtype, len(self.biases), self.bits, self.group_size


@dataclass(frozen=True)
class Norm:
    kind: str
    """As the fused tasks' option `norm`."""
    k: int
    dtype: mx.Dtype
    parameters: tuple[str, ...]
    eps: float


@dataclass(frozen=True)
class Mlp:
    """`down(activation(first(x)) * up(x))`, where there may be no `up`."""

    activation: str
    layers: dict[Path, Linear]
    """`first`, any `up`, and `down`."""
    k: int
    dtype: mx.Dtype


@dataclass(frozen=True)
class Found:
    name: str
    module: Module
    method: str
    operation: Linear | Norm | Mlp


def recognise(model: Module) -> list[Found]:
    """Products and norms come first."""
    modules = named(model)
    found = [
        Found(name, module, method, operation)
        for name, module in modules
        for method in _METHODS
        if hasattr(module, method) and (operation := _leaf(module, method))
    ]
    linears = {
        id(each.module): each.operation
        for each in found
        if isinstance(each.operation, Linear) and each.method == "__call__"
    }
    for name, module in modules:
        if mlp := _mlp(module, linears):
            found.append(Found(name, module, "__call__", mlp))
    return found


class _Probe:
    """Traces a copy of a module, with its parameters as inputs."""

    def __init__(self, module: Module, method: str) -> None:
        self._module, self._method = module, method
        self._parameters = dict(tree_flatten(module.parameters()))
        self._own = functools.cache(self._trace_own)

    def computes(self, function: Callable[..., mx.array], k: int, dtype: mx.Dtype) -> bool:
        """`function` takes the module and `x`."""
        return all(
            (own := self._own((*lead, k), dtype))
            and own == self._trace(function, (*lead, k), dtype)
            for lead in _PROBES
        )

    def numbers(self, k: int, dtype: mx.Dtype) -> Sequence[float]:
        own = self._own((*_PROBES[0], k), dtype)
        return own.numbers if own else ()

    def _trace_own(self, shape: tuple[int, ...], dtype: mx.Dtype) -> Expression | None:
        return self._trace(lambda module, x: getattr(module, self._method)(x), shape, dtype)

    def _trace(
        self, function: Callable[..., mx.array], shape: tuple[int, ...], dtype: mx.Dtype
    ) -> Expression | None:
        def traced(x: mx.array, *values: mx.array) -> mx.array | None:
            twin = copy_of(self._module, {})
            twin.eval()
            twin.update(tree_unflatten(list(zip(self._parameters, values, strict=True))))
            before = _state(twin)
            result = function(twin, x)
            # A module that keeps something of a call does more than compute its result.
            return result if _state(twin) == before else None

        return expression_of(traced, [mx.zeros(shape, dtype), *self._parameters.values()])


def _state(module: Module) -> object:
    leaves: Any = tree_flatten([{**vars(each), **each} for each in module.modules()])
    # An array that is changed in place is the same object, at the end of another graph.
    arrays = [value for _, value in leaves if isinstance(value, mx.array)]
    return [(name, id(value)) for name, value in leaves], operations_behind(arrays)


def _leaf(module: Module, method: str) -> Linear | Norm | None:
    arrays = {name: value for name, value in module.items() if isinstance(value, mx.array)}
    dtypes = {value.dtype for value in arrays.values()} - {mx.uint32}
    if descendants(module) or len(dtypes) != 1 or dtype_name(dtype := dtypes.pop()) not in DTYPES:
        return None
    vectors = tuple(name for name, value in arrays.items() if value.ndim == 1)
    matrices = [name for name, value in arrays.items() if value.ndim == 2]
    if len(vectors) + len(matrices) != len(arrays) or not all(x.size for x in arrays.values()):
        return None
    probe = _Probe(module, method)
    if matrices:
        for linear in _linears(arrays, matrices, vectors, dtype):
            forms = (functools.partial(_product, linear, at_once) for at_once in (False, True))
            if any(probe.computes(form, linear.k, dtype) for form in forms):
                return linear
        return None
    k = arrays[vectors[0]].size
    kinds = {1: ("rms", "rms_offset"), 2: ("layer",)}.get(len(vectors), ())
    guesses = itertools.product(kinds, itertools.permutations(vectors), probe.numbers(k, dtype))
    norms = (Norm(kind, k, dtype, names, float(eps)) for kind, names, eps in guesses)
    return next((n for n in norms if probe.computes(functools.partial(_normed, n), k, dtype)), None)


def _linears(
    arrays: dict[str, mx.array], matrices: list[str], vectors: tuple[str, ...], dtype: mx.Dtype
) -> Iterator[Linear]:
    if len(matrices) not in (1, 3) or len(vectors) > 1:
        return
    for names in itertools.permutations(matrices):
        n, width = arrays[names[0]].shape
        if any(arrays[name].size != n for name in vectors):
            continue
        if len(names) == 1:
            yield Linear(n, width, dtype, names, vectors)
        elif arrays[names[0]].dtype == mx.uint32:
            for bits, group_size in itertools.product(_FORMATS, _GROUP_SIZES):
                if (k := width * 32 // bits) == group_size * arrays[names[1]].shape[1]:
                    yield Linear(n, k, dtype, names, vectors, bits, group_size)


def _product(linear: Linear, at_once: bool, module: Module, x: mx.array) -> mx.array:
    weights, biases = (
        [module[name] for name in names] for names in (linear.weights, linear.biases)
    )
    if at_once:
        return mx.addmm(biases[0], x, weights[0].T)
    if linear.bits:
        w, scales, offsets = weights
        y = mx.quantized_matmul(x, w, scales, offsets, True, linear.group_size, linear.bits)
    else:
        y = x @ weights[0].T
    return y + biases[0] if biases else y


def _normed(norm: Norm, module: Module, x: mx.array) -> mx.array:
    weight, *bias = (module[name] for name in norm.parameters)
    if bias:
        return mx.fast.layer_norm(x, weight, bias[0], norm.eps)
    return mx.fast.rms_norm(x, 1.0 + weight if norm.kind == "rms_offset" else weight, norm.eps)


def _mlp(module: Module, linears: dict[int, Linear]) -> Mlp | None:
    inner = descendants(module).items()
    layers = {path: linears[id(each)] for path, each in inner if id(each) in linears}
    if len(layers) not in (2, 3):
        return None
    probe = _Probe(module, "__call__")
    for paths in itertools.permutations(layers):
        chosen = {path: layers[path] for path in paths}
        first, *up, down = chosen.values()
        if down.k != first.n or any((each.n, each.kind) != (first.n, first.kind) for each in up):
            continue
        for mlp in (Mlp(activation, chosen, first.k, first.dtype) for activation in _ACTIVATIONS):
            if probe.computes(functools.partial(_through, mlp), first.k, first.dtype):
                return mlp
    return None


def _through(mlp: Mlp, module: Module, x: mx.array) -> mx.array:
    first, *up, down = (child(module, path) for path in mlp.layers)
    hidden = _ACTIVATIONS[mlp.activation](first(x))
    result: mx.array = down(hidden * up[0](x) if up else hidden)
    return result
