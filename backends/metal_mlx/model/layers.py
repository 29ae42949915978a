"""What runs in place of a recognised module. It reads the module's parameters at every call.

Up to `FEW_ROWS`, as in decoding, a product takes in the norm before it, its gate and the residual
after it. With more rows each operation has a kernel of its own.

This Python runs for every layer and token, and a fast Mac waits for it. So all that follows from
an input's shape is decided once, as a plan, and a call only looks its plan up.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import mlx.core as mx

from autoresearch.task import Option

from ..arrays import dtype_name
from .choice import Choice, Run, remembered, workload_of
from .marks import Marked, Product, marked
from .modules import Module, Path, child, descendants
from .recognition import Found, Linear, Mlp, Norm

FEW_ROWS = 8

Shape: TypeAlias = tuple[int, ...]
Offer: TypeAlias = Callable[..., Run | None]
"""The kernel for a task's name with its sizes and options."""


@dataclass(slots=True)
class _Normed:
    """The note on a norm's result."""

    kind: str
    x: mx.array
    """Before the norm, as rows."""
    parameters: Sequence[mx.array | float]
    readers: list[tuple[Linear, Module]]
    expected: Sequence[tuple[Linear, Module]]
    """The readers of the norm's last result. Only a hint of this one's."""
    ready: dict[int, mx.array] | None = None
    """Products that one reader launched for the others, by the module's `id`."""


Plan: TypeAlias = Callable[[Module, mx.array, _Normed | None], Any]


def method_of(found: Found, module: Module, choice: Choice) -> Run:
    """`module` is the twin's, and any inside it have their methods already."""
    original, operation = getattr(type(module), found.method), found.operation
    classes = {path: type(each) for path, each in descendants(module).items()}
    planner = {Linear: _plan_linear, Norm: _plan_norm, Mlp: _plan_mlp}[type(operation)]

    @remembered
    def plan_for(phase: str, shape: Shape, dtype: mx.Dtype, norm: str) -> Plan | None:
        if shape[-1:] != (operation.k,) or dtype != operation.dtype or 0 in shape:
            return None

        def offer(task: str, **values: Option) -> Run | None:
            # The three products before attention have one owner.
            name = found.name.rpartition(".")[0] if task == "fused_qkv" else found.name
            return choice.find(workload_of(task, **values), phase, name)

        return planner(_Site(operation, classes, original, shape, norm, offer))

    def method(self: Module, /, *arguments: Any, **keywords: Any) -> Any:
        if (phase := choice.phase) and len(arguments) == 1 and not keywords and not self._training:
            x = arguments[0]
            note = x.note if type(x) is Marked and type(x.note) is _Normed else None
            norm = note.kind if note else "none"
            if isinstance(x, mx.array) and (plan := plan_for(phase, x.shape, x.dtype, norm)):
                return plan(self, x, note)
        return original(self, *arguments, **keywords)

    return method


@dataclass(frozen=True)
class _Site:
    """A recognised module, given an input of one shape."""

    operation: Any
    classes: dict[Path, type]
    original: Run
    shape: Shape
    norm: str
    """That which made the input."""
    offer: Offer

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def sizes(self, linear: Linear) -> dict[str, Any]:
        return {"m": self.rows, "n": linear.n, "k": linear.k, "dtype": dtype_name(linear.dtype)}

    def fused(self, linear: Linear, **parts: Any) -> Run | None:
        task = "fused_quant_linear" if linear.bits else "fused_linear"
        options = linear.storage | parts | {"norm": self.norm, "bias": bool(linear.biases)}
        return self.offer(task, **self.sizes(linear), **options)


def _plan_norm(site: _Site) -> Plan | None:
    norm: Norm = site.operation
    original, shape, flat = site.original, site.shape, (site.rows, norm.k)
    task = "layernorm" if norm.kind == "layer" else "rmsnorm"
    run = site.offer(task, rows=site.rows, cols=norm.k, dtype=dtype_name(norm.dtype))
    readers: list[tuple[Linear, Module]] = []

    def alone(module: Module, x: mx.array, _: object) -> Any:
        assert run
        weight, *bias = (module[name] for name in norm.parameters)
        weight = 1.0 + weight if norm.kind == "rms_offset" else weight
        return run(x.reshape(flat), weight, *bias, norm.eps).reshape(shape)

    def noted(module: Module, x: mx.array, _: object) -> Any:
        nonlocal readers
        expected, readers = readers, []
        y = alone(module, x, None) if run else original(module, x)
        parameters = (*map(module.__getitem__, norm.parameters), norm.eps)
        return marked(y, _Normed(norm.kind, x.reshape(flat), parameters, readers, expected))

    return noted if site.rows <= FEW_ROWS else alone if run else None


def _plan_linear(site: _Site) -> Plan | None:
    if site.rows > FEW_ROWS:
        return _plan_product(site)
    linear: Linear = site.operation
    original, names = site.original, linear.weights + linear.biases
    flat, shape, wide = (site.rows, linear.k), (*site.shape[:-1], linear.n), (site.rows, linear.n)
    plain, adding = site.fused(linear), site.fused(linear, residual=True)
    together = _plan_three(site)

    def plan(module: Module, x: mx.array, note: _Normed | None) -> Any:
        if note:
            note.readers.append((linear, module))
            if len(note.expected) == 3 and note.expected[0][1] is module:
                note.ready = together(note)
            if note.ready and (ready := note.ready.pop(id(module), None)) is not None:
                return ready.reshape(shape)
        if not (plain or adding):
            return original(module, x)
        first = (note.x if note else x.reshape(flat), *map(module.__getitem__, names))
        last = note.parameters if note else ()
        y = plain(*first, *last).reshape(shape) if plain else original(module, x)
        if not adding:
            return y
        return marked(y, Product(lambda z: adding(*first, z.reshape(wide), *last).reshape(shape)))

    return plan if plain or adding or site.norm != "none" else None


def _plan_three(site: _Site) -> Callable[[_Normed], dict[int, mx.array] | None]:
    q: Linear = site.operation

    @remembered
    def run_for(k: Linear, v: Linear) -> Run | None:
        if q.bits or not (q.kind == k.kind == v.kind and k.n == v.n):
            return None
        sizes = site.sizes(q)
        sizes |= {"n_q": sizes.pop("n"), "n_kv": k.n}
        return site.offer("fused_qkv", **sizes, norm=site.norm, bias=bool(q.biases))

    def together(note: _Normed) -> dict[int, mx.array] | None:
        (first, queries), (k, keys), (v, values) = note.expected
        if first is not q or not (run := run_for(k, v)):
            return None
        results = run(note.x, *_operands(note.expected), *note.parameters)
        return {id(queries): results[0], id(keys): results[1], id(values): results[2]}

    return together


def _plan_product(site: _Site) -> Plan | None:
    linear: Linear = site.operation
    flat, shape, sizes = (site.rows, linear.k), (*site.shape[:-1], linear.n), site.sizes(linear)
    if linear.bits:
        run = site.offer("quant_matmul", **sizes, **linear.storage, strict=True)
        taken, added = linear.weights, linear.biases
    else:
        run = site.offer("gemm", **sizes, layout="linear", bias=bool(linear.biases))
        taken, added = linear.weights + linear.biases, ()
    if not run:
        return None

    def plan(module: Module, x: mx.array, _: object) -> Any:
        y = run(x.reshape(flat), *map(module.__getitem__, taken)).reshape(shape)
        return y + module[added[0]] if added else y

    return plan


def _plan_mlp(site: _Site) -> Plan | None:
    mlp: Mlp = site.operation
    first, *up, down = linears = list(mlp.layers.values())
    original, flat, is_few = site.original, (site.rows, first.k), site.rows <= FEW_ROWS
    is_plain = not any(each.bits or each.biases for each in linears)
    if is_few:
        run = site.fused(first, activation=mlp.activation, gate=bool(up))
    elif is_plain and up and mlp.activation == "silu" and down.n == first.k:
        dtype = dtype_name(first.dtype)
        run = site.offer("swiglu_mlp", m=site.rows, dim=first.k, hidden=first.n, dtype=dtype)
    else:
        return None
    if not run:
        return None
    shape = (*site.shape[:-1], first.n) if is_few else site.shape
    paths = [*mlp.layers, *(path for path in site.classes if path not in mlp.layers)]
    classes = [site.classes[path] for path in paths]

    def plan(module: Module, x: mx.array, note: _Normed | None) -> Any:
        # Since it was recognised, a layer may have been quantised, or given an adapter.
        try:
            parts = [child(module, path) for path in paths]
        except (LookupError, TypeError):
            return original(module, x)
        for part, kind in zip(parts, classes):  # noqa: B905
            if getattr(part, "_training", True) or type(part) is not kind:
                return original(module, x)
        layers = list(zip(linears, parts))  # noqa: B905
        if not is_few:
            return run(x.reshape(flat), *_operands(layers)).reshape(shape)
        _, last = layers.pop()
        if note:
            return last(run(note.x, *_operands(layers), *note.parameters).reshape(shape))
        return last(run(x.reshape(flat), *_operands(layers)).reshape(shape))

    return plan


def _operands(layers: Sequence[tuple[Linear, Module]]) -> list[mx.array]:
    """In every task's order: all the weights, then all the biases."""
    weights = [module[name] for linear, module in layers for name in linear.weights]
    if not layers[0][0].biases:
        return weights
    return weights + [module[linear.biases[0]] for linear, module in layers]
