"""What runs in place of a recognised module. It reads the module's parameters at every call.

Up to `FEW_ROWS`, as in decoding, a product takes in the norm before it, its gate and the residual
after it. With more rows each operation has a kernel of its own.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from autoresearch.task import Task
from autoresearch.tasks.fused_linear import FusedLinear
from autoresearch.tasks.fused_qkv import FusedQkv
from autoresearch.tasks.fused_quant_linear import FusedQuantLinear
from autoresearch.tasks.gemm import Gemm
from autoresearch.tasks.layernorm import LayerNorm
from autoresearch.tasks.quant_matmul import QuantMatmul
from autoresearch.tasks.rmsnorm import RmsNorm
from autoresearch.tasks.swiglu_mlp import SwiGluMlp

from .choice import Choice, Run
from .marks import Product, marked, note_of
from .recognition import Linear, Mlp, Module, Norm, Path, child, dtype_name

FEW_ROWS = 8


@dataclass(slots=True)
class _Normed:
    kind: str
    x: mx.array
    """Before the norm, as rows."""
    parameters: Sequence[mx.array | float] = ()
    readers: list[tuple[object, Module]] = field(default_factory=list)
    expected: Sequence[tuple[object, Module]] = ()
    ready: dict[int, mx.array] = field(default_factory=dict)
    """Products that one reader launched for the others, by the module's `id`."""


class NormCall:
    def __init__(self, norm: Norm, name: str, choice: Choice, original: Run) -> None:
        self._norm, self._choice, self._original = norm, choice, original
        self._kernel = choice.chooser(name, self._workload)

    def __call__(self, module: Module, x: mx.array) -> Any:
        norm = self._norm
        if not (rows := _rows(x, norm)):
            return self._original(module, x)
        flat = x.reshape(rows, norm.k)
        parameters = [*(module[name] for name in norm.parameters), norm.eps]
        is_fused = rows <= FEW_ROWS and norm.readers
        if not is_fused and (run := self._kernel(self._choice.phase, rows)):
            weight = 1.0 + parameters[0] if norm.kind == "rms_offset" else parameters[0]
            y = run(flat, weight, *parameters[1:]).reshape(x.shape)
        else:
            y = self._original(module, x)
        if rows > FEW_ROWS:
            return y
        expected, norm.readers = norm.readers, []
        return marked(y, _Normed(norm.kind, flat, parameters, norm.readers, expected))

    def _workload(self, rows: int) -> Task:
        task = LayerNorm if self._norm.kind == "layer" else RmsNorm
        return task(rows=rows, cols=self._norm.k, dtype=dtype_name(self._norm.dtype))


class LinearCall:
    def __init__(self, linear: Linear, name: str, choice: Choice, original: Run) -> None:
        self._linear, self._choice, self._original = linear, choice, original
        self._plain = choice.chooser(name, self._plain_workload)
        self._fused = choice.chooser(name, functools.partial(_fused_workload, linear))
        self._three = choice.chooser(name.rpartition(".")[0], self._qkv_workload)

    def __call__(self, module: Module, x: mx.array) -> Any:
        linear, phase = self._linear, self._choice.phase
        if not (rows := _rows(x, linear)):
            return self._original(module, x)
        shape = (*x.shape[:-1], -1)
        operands = _operands([(linear, module)])
        if rows > FEW_ROWS:
            if not (run := self._plain(phase, rows)):
                return self._original(module, x)
            if linear.bits and linear.biases:
                return run(x.reshape(rows, -1), *operands[:-1]).reshape(shape) + operands[-1]
            return run(x.reshape(rows, -1), *operands).reshape(shape)

        normed = _read(x, rows, linear, module)
        if len(normed.expected) == 3 and normed.expected[0][1] is module:
            self._launch_three(normed, rows)
        if (ready := normed.ready.pop(id(module), None)) is not None:
            return ready.reshape(shape)
        if run := self._fused(phase, rows, normed.kind, False):
            y = run(normed.x, *operands, *normed.parameters).reshape(shape)
        else:
            y = self._original(module, x)
        if not (adding := self._fused(phase, rows, normed.kind, True)):
            return y

        def plus(residual: mx.array) -> Any:
            return adding(normed.x, *operands, residual.reshape(rows, -1), *normed.parameters)

        return marked(y, Product(plus))

    def _launch_three(self, normed: _Normed, rows: int) -> None:
        layers = [(each, module) for each, module in normed.expected if type(each) is Linear]
        if len(layers) < 3 or self._linear.bits:
            return
        (q, _), (k, _), (v, _) = layers
        if not (q.kind == k.kind == v.kind and k.n == v.n):
            return
        if run := self._three(self._choice.phase, rows, normed.kind, k.n):
            results = run(normed.x, *_operands(layers), *normed.parameters)
            normed.ready = {id(module): y for (_, module), y in zip(layers, results, strict=True)}

    def _plain_workload(self, rows: int) -> Task:
        linear = self._linear
        if linear.bits:
            return QuantMatmul(**_sizes(linear, rows), **linear.storage, strict=True)
        return Gemm(**_sizes(linear, rows), layout="linear", bias=bool(linear.biases))

    def _qkv_workload(self, rows: int, norm: str, n_kv: int) -> Task:
        sizes = _sizes(self._linear, rows)
        n_q, bias = sizes.pop("n"), bool(self._linear.biases)
        return FusedQkv(**sizes, n_q=n_q, n_kv=n_kv, norm=norm, bias=bias)


class MlpCall:
    def __init__(
        self, mlp: Mlp, name: str, choice: Choice, original: Run, classes: Mapping[Path, type]
    ) -> None:
        """`classes` has that of each module inside."""
        self._mlp, self._choice, self._original, self._classes = mlp, choice, original, classes
        first, *up, down = mlp.layers.values()
        self._opening = first
        parts = {"activation": mlp.activation, "gate": bool(up)}
        self._first = choice.chooser(name, functools.partial(_fused_workload, first, **parts))
        self._whole = choice.chooser(name, self._whole_workload)
        is_plain = not any(layer.bits or layer.biases for layer in mlp.layers.values())
        self._is_swiglu = is_plain and up and mlp.activation == "silu" and down.n == first.k

    def __call__(self, module: Module, x: mx.array) -> Any:
        mlp, phase = self._mlp, self._choice.phase
        if not ((rows := _rows(x, self._opening)) and self._is_unchanged(module)):
            return self._original(module, x)
        layers = [(each, child(module, path)) for path, each in mlp.layers.items()]
        if rows <= FEW_ROWS:
            normed = _read(x, rows, mlp, module)
            if run := self._first(phase, rows, normed.kind, False):
                hidden = run(normed.x, *_operands(layers[:-1]), *normed.parameters)
                return layers[-1][1](hidden.reshape(*x.shape[:-1], -1))
        elif self._is_swiglu and (run := self._whole(phase, rows)):
            return run(x.reshape(rows, -1), *_operands(layers)).reshape(x.shape)
        return self._original(module, x)

    def _is_unchanged(self, module: Module) -> bool:
        """Since it was recognised, a layer may have been quantised, or given an adapter."""
        try:
            for path, kind in self._classes.items():
                if type(inner := child(module, path)) is not kind or inner.training:
                    return False
        except LookupError:
            return False
        return True

    def _whole_workload(self, rows: int) -> Task:
        first = self._opening
        return SwiGluMlp(m=rows, dim=first.k, hidden=first.n, dtype=dtype_name(first.dtype))


def _rows(x: mx.array, taker: Linear | Norm) -> int:
    """0 for an input that is not the kind it was recognised with."""
    return x.size // taker.k if x.dtype == taker.dtype and x.shape[-1:] == (taker.k,) else 0


def _read(x: mx.array, rows: int, reader: object, module: Module) -> _Normed:
    if normed := note_of(x, _Normed):
        normed.readers.append((reader, module))
        return normed
    return _Normed("none", x.reshape(rows, -1))


def _operands(layers: Sequence[tuple[Linear, Module]]) -> list[mx.array]:
    """In every task's order: all the weights, then all the biases."""
    weights = [module[name] for linear, module in layers for name in linear.weights]
    return weights + [module[name] for linear, module in layers for name in linear.biases]


def _sizes(linear: Linear, rows: int) -> dict[str, Any]:
    return {"m": rows, "n": linear.n, "k": linear.k, "dtype": dtype_name(linear.dtype)}


def _fused_workload(linear: Linear, rows: int, norm: str, residual: bool, **parts: Any) -> Task:
    task = FusedQuantLinear if linear.bits else FusedLinear
    options = linear.storage | parts | {"norm": norm, "residual": residual}
    return task(**_sizes(linear, rows), **options, bias=bool(linear.biases))
