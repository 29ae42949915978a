"""A twin of a model, with kernels in it.

The twin's arrays are the model's own memory. Each of its modules that is replaced gets a subclass
of its own, so the model, MLX, mlx-lm and every other model in the process stay as they are.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import mlx.core as mx

from autoresearch.model.kit import Kit, Piece
from autoresearch.model.scenario import DECODE, FORWARD, PREFILL
from autoresearch.task import Task

from . import attention, layers
from .choice import Choice, Find, Run
from .modules import Module, copy_of, named
from .recognition import Found

_RUN_TIME_SIZES = ("m", "rows", "batch", "seq")


class Twin:
    """A base of the twin's class."""

    original: Module


def with_kit(
    model: Module, found: Sequence[Found], kit: Kit, launcher: Callable[[Piece, str], Run]
) -> Module:
    launch = functools.cache(launcher)

    @functools.lru_cache(1024)
    def run_of(workload: Task, phase: str) -> Run | None:
        # On other weights a kernel would be right, but nothing says that it would be faster.
        alike = [site for site in kit.sites[phase] if _fixed(site) == _fixed(workload)]
        piece = dataclasses.replace(kit, sites={phase: alike}).find(workload, phase)
        return launch(piece, phase) if piece else None

    phases = [phase for phase in kit.sites if kit.key(phase)]
    return twin_of(model, found, lambda workload, phase, _: run_of(workload, phase), phases)


def twin_of(model: Module, found: Sequence[Found], find: Find, phases: Collection[str]) -> Module:
    """`phases` are those that have kernels."""
    copies: dict[int, Module] = {}
    twin, choice = copy_of(model, copies), Choice(find)
    if phases:
        for name, module in named(twin):
            if method := attention.method_of(name, module, choice):
                _give(module, "__call__", method)
        for each in found:
            module = copies[id(each.module)]
            _give(module, each.method, layers.method_of(each, module, choice))
    _give(twin, "__call__", _telling_phases(type(twin).__call__, choice, phases), Twin)
    type(twin).original = property(lambda _: model)
    return twin


def _give(module: Module, name: str, method: Run, *bases: type) -> None:
    kind = type(module)
    method = functools.wraps(getattr(kind, name))(method)  # mlx-lm reads the signature.
    members = {"__module__": kind.__module__, name: method}
    object.__setattr__(module, "__class__", type(kind.__name__, (kind, *bases), members))


def _telling_phases(inner: Run, choice: Choice, phases: Collection[str]) -> Run:
    device = mx.Device(mx.gpu if mx.metal.is_available() else mx.cpu)

    def call(model: Module, /, *arguments: Any, **keywords: Any) -> Any:
        phase = FORWARD if FORWARD in phases else _phase_of([*arguments, *keywords.values()])
        is_open = phase in phases and not model.training and mx.default_device() == device
        choice.phase = phase if is_open else None
        try:
            return inner(model, *arguments, **keywords)
        finally:
            choice.phase = None

    return call


def _phase_of(arguments: Sequence[Any]) -> str:
    """By the tokens, or by their embeddings."""
    arrays = (x for x in arguments if isinstance(x, mx.array))
    return (
        DECODE if next((x.shape[1] for x in arrays if x.ndim > 1 and x.size), 0) == 1 else PREFILL
    )


def _fixed(workload: Task) -> dict[str, int]:
    return {name: size for name, size in workload.sizes.items() if name not in _RUN_TIME_SIZES}
