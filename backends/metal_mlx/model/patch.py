"""A twin of a model, with kernels in it.

The twin's arrays are the model's own memory. Each of its modules that is replaced gets a subclass
of its own, so the model, MLX, mlx-lm and every other model in the process stay as they are.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import mlx.core as mx

from autoresearch.model.kit import Kit, Piece
from autoresearch.model.scenario import DECODE, FORWARD, PREFILL
from autoresearch.task import Task

from .attention import AttentionCall, attends
from .choice import Choice, Find, Run
from .layers import LinearCall, MlpCall, NormCall
from .recognition import Found, Linear, Module, Norm, descendants

_RUN_TIME_SIZES = ("m", "rows", "batch", "seq")


class Twin:
    """A base of the twin's class."""

    original: Module


def with_kit(
    model: Module, found: Sequence[Found], kit: Kit, run_of: Callable[[Piece], Run]
) -> Module:
    def find(workload: Task, phase: str, name: str) -> Run | None:
        piece = kit.find(workload, phase)
        # On other weights it would be right, but nothing says that it would be faster.
        return run_of(piece) if piece and _fixed(piece.workload) == _fixed(workload) else None

    return twin_of(model, found, find, [phase for phase in kit.sites if kit.key(phase)])


def twin_of(model: Module, found: Sequence[Found], find: Find, phases: Collection[str]) -> Module:
    """`phases` are those that have kernels."""
    copies: dict[int, Module] = {}
    twin, choice = copy.deepcopy(model, copies), Choice(find)
    for module in {id(each): each for each in twin.modules()}.values():
        kind = type(module)
        bases = (kind, Twin) if module is twin else (kind,)
        module.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})
    for each in found:
        module = copies[id(each.module)]
        _replace(module, each.method, _call_of(each, module, choice), choice, unary=True)
    for name, module in {id(each[1]): each for each in twin.named_modules()}.values():
        if attends(original := type(module).__call__):
            _replace(module, "__call__", AttentionCall(name, choice, original), choice, unary=False)
    _tell_phases(type(twin), choice, phases)
    type(twin).original = property(lambda _: model)
    return twin


def _call_of(found: Found, module: Module, choice: Choice) -> Run:
    operation = found.operation
    shared = found.name, choice, getattr(type(module), found.method)
    if isinstance(operation, Linear):
        return LinearCall(operation, *shared)
    if isinstance(operation, Norm):
        return NormCall(dataclasses.replace(operation, readers=[]), *shared)
    return MlpCall(operation, *shared, {path: type(m) for path, m in descendants(module).items()})


def _replace(module: Module, method: str, call: Run, choice: Choice, *, unary: bool) -> None:
    original = getattr(type(module), method)

    def replaced(self: Module, *arguments: Any, **keywords: Any) -> Any:
        if (
            choice.phase
            and not self.training  # A kernel has no gradient.
            and (not unary or (len(arguments) == 1 and not keywords and _is_array(arguments[0])))
        ):
            return call(self, *arguments, **keywords)
        return original(self, *arguments, **keywords)

    setattr(type(module), method, functools.wraps(original)(replaced))


def _tell_phases(root: Any, choice: Choice, phases: Collection[str]) -> None:
    inner, device = root.__call__, mx.Device(mx.gpu if mx.metal.is_available() else mx.cpu)

    @functools.wraps(inner)  # mlx-lm reads the signature.
    def call(model: Module, *arguments: Any, **keywords: Any) -> Any:
        phase = FORWARD if FORWARD in phases else _phase_of([*arguments, *keywords.values()])
        choice.phase = phase if phase in phases and mx.default_device() == device else None
        try:
            return inner(model, *arguments, **keywords)
        finally:
            choice.phase = None

    root.__call__ = call


def _phase_of(arguments: Sequence[Any]) -> str:
    """By the tokens, or by their embeddings."""
    lengths = (x.shape[1] for x in arguments if _is_array(x) and x.ndim > 1 and x.size)
    return DECODE if next(lengths, 0) == 1 else PREFILL


def _is_array(value: object) -> bool:
    return isinstance(value, mx.array)


def _fixed(workload: Task) -> dict[str, int]:
    return {name: size for name, size in workload.sizes.items() if name not in _RUN_TIME_SIZES}
