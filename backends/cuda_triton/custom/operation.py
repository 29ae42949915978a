"""An operation in plain PyTorch: traced at its own dtypes, and played in float64."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
)
from torch.utils import _pytree as pytree

from autoresearch.backend import Run
from autoresearch.dtypes import DTYPES, DType
from autoresearch.errors import UsageError
from autoresearch.operations import TIE, Blank, Jitter, Trace, result_error, summing_error

from . import steps
from .tape import Step, Tape, faking, recording, tensors

_TF32 = 2.0**-10
_NARROW = 100
"""A convolution's terms over its results. Past this, cuDNN's serial float64 sums take seconds."""
_SORTS, _FAR = ("sort", "topk"), 1e200
"""These may order zeros and infinities in any way, so for them those stand a little inside."""


@dataclass(frozen=True)
class _Recorded:
    tape: Tape
    inputs: list[Any]
    result: Any


class TorchOperation:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._recorded = functools.lru_cache(8)(self._record)

    def trace(self, forms: Sequence[object]) -> Trace:
        recorded = self._recorded(_Forms(forms))
        result, all_steps = recorded.result, recorded.tape.steps
        parts = list(result.values()) if isinstance(result, dict) else result
        parts = parts if isinstance(parts, tuple | list) else [parts]
        for part in (part for part in parts if not isinstance(part, torch.Tensor)):
            kind = type(part).__name__
            raise UsageError(f"it returns a {kind}: return a tensor, or a flat tuple of them")
        _require_pure(recorded)
        plain = type(result) is tuple or isinstance(result, torch.Tensor)
        return Trace(
            [Blank(tuple(part.shape), _name(part.dtype)) for part in parts],
            [count for step in all_steps if (count := steps.flops(step))],
            "none" if plain else "dict" if isinstance(result, dict) else "sequence",
            any(map(_is_tf32, all_steps)),
            any(map(steps.is_choice, all_steps)),
        )

    def evaluate(
        self, inputs: Sequence[Any], forms: Sequence[object], jitter: Jitter | None
    ) -> list[torch.Tensor]:
        recorded = self._recorded(_Forms(forms))
        pairs = zip(recorded.inputs, inputs, strict=True)
        given = {id(fake): real for fake, real in pairs if isinstance(fake, FakeTensor)}
        kinds = [_kind(each.dtype) for each in tensors(recorded.inputs)]
        coarsest = max((kind.epsilon for kind in kinds if kind), default=0.0)
        player = _Player(next(iter(given.values())).device, jitter, coarsest)
        usual = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            return recorded.tape.play(given, tensors(recorded.result), player)
        finally:
            torch.set_default_dtype(usual)

    def _record(self, forms: "_Forms") -> _Recorded:
        with (fake := faking()):
            inputs = [
                torch.empty(form.shape, dtype=getattr(torch, form.dtype), device="cpu")
                if isinstance(form, Blank)
                else form
                for form in forms.values
            ]
        try:
            with recording(fake) as tape:
                result = self._run(*inputs)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise UsageError(
                f"a shape or a branch in it depends on its inputs' values ({error.func}), so a "
                "call would wait for the device and cannot be timed: use masks and torch.where"
            ) from None
        used = tensors([result, [step.operands for step in tape.steps]])
        if any(getattr(each, "fake_mode", fake) is not fake for each in used):
            raise UsageError(
                "it keeps a tensor from one call for the next, as a cache does: compute that in "
                "each call, or make it an input or a module's buffer"
            )
        return _Recorded(tape, inputs, result)


class _Forms:
    """As a key. Lists have no hash, and 1 equals 1.0."""

    def __init__(self, values: Sequence[object]) -> None:
        self.values, self._text = list(values), repr(list(values))

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Forms) and self._text == other._text


@dataclass(frozen=True)
class _Player:
    device: torch.device
    jitter: Jitter | None
    coarsest: float
    """The largest epsilon among the inputs."""

    def __call__(self, step: Step, args: Any, kwargs: Any) -> Any:
        widen: Callable[[Any, Any], Any] = self._widened
        args, kwargs = pytree.tree_map(widen, (args, kwargs), (step.args, step.kwargs))
        # Real strides may differ from those of the trace.
        operation = torch.reshape if step.name in ("view", "_unsafe_view") else step.operation
        if step.name == "view" and isinstance(args[1], torch.dtype):
            if _kind(args[0].dtype) or _kind(args[1]):
                raise UsageError(
                    "it reinterprets a float's bits, which float64 cannot follow: use arithmetic, "
                    "such as `log2`, `floor` and `exp2`"
                )
            return args[0].contiguous().view(args[1])
        if steps.is_quantising(step):
            operation = functools.partial(_quantised, step)
        if step.name == "convolution" and steps.terms(step) > _NARROW * step.results[0].numel():
            operation = functools.partial(_without_cudnn, step)
        if self.jitter is None:
            return operation(*args, **kwargs)
        if step.name in _SORTS and args[0].is_floating_point():
            keys = args[0].where(args[0] != 0, 1 / _FAR).clamp(-_FAR, _FAR)
            values, places = operation(self._moved(keys, TIE), *args[1:], **kwargs)
            values = values.where(values.abs() < _FAR / 2, values * torch.inf)
            return values.where(values.abs() > 2 / _FAR, values * 0), places
        summing = summing_error(steps.terms(step))
        if before := summing + self._operand_error(step):
            written = args[0] if step.operation._schema.is_mutable else None
            args = pytree.tree_map_only(
                torch.Tensor, lambda x: x if x is written else self._moved(x, before), args
            )
        result = operation(*args, **kwargs)
        if (adding := steps.as_addition(step)) and result.is_floating_point():
            _spoil_collisions(result, adding, args)
        if not steps.is_exact(step):
            for real, fake in zip(tensors(result), step.results, strict=False):
                if kind := _kind(fake.dtype):
                    self._round(real, kind, summing)
        return result

    def _operand_error(self, step: Step) -> float:
        if steps.is_choice(step):
            return TIE
        if _is_tf32(step):
            return _TF32
        # Attention widens to float32 here, but tensor cores take its weights in half precision.
        widened = steps.is_product(step) and step.results[0].dtype == torch.float32
        return self.coarsest / 2 if widened else 0.0

    def _moved(self, array: torch.Tensor, relative: float) -> torch.Tensor:
        assert self.jitter is not None
        moved: torch.Tensor = self.jitter(array, relative) if array.is_floating_point() else array
        return moved

    def _round(self, array: torch.Tensor, kind: DType, summing: float) -> None:
        """In place, since later steps may see it through a view."""
        assert self.jitter is not None
        real = torch.view_as_real(array) if array.is_complex() else array
        moved = self.jitter(real, result_error(kind) + summing, kind.negligible / 2)
        real.copy_(torch.where(real.abs() > kind.largest, real * torch.inf, moved))

    def _widened(self, value: Any, recorded: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _wide(value)
        if isinstance(value, torch.device):
            return self.device
        if isinstance(value, torch.Tensor) and not isinstance(recorded, FakeTensor):
            return value.detach().to(self.device, _wide(value.dtype), copy=True)
        return value


def _quantised(step: Step, *args: Any, **kwargs: Any) -> torch.Tensor:
    wide: torch.Tensor = step.operation(*args, **kwargs)
    return wide.copy_(wide.float().to(step.results[0].dtype).float())


def _without_cudnn(step: Step, *args: Any, **kwargs: Any) -> Any:
    usual, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        return step.operation(*args, **kwargs)
    finally:
        torch.backends.cudnn.enabled = usual


def _spoil_collisions(result: torch.Tensor, adding: steps.Adding, args: Sequence[Any]) -> None:
    """Of unequal values that are written to one place, PyTorch may keep any."""
    *where, values = args[1 : 3 if isinstance(args[1], list | tuple) else 4]
    counts, sums, squares = (adding(torch.zeros_like(result), *where, values**n) for n in range(3))
    # They are all equal only if both their mean and their mean square are the result's.
    equal = sums.isclose(counts * result, TIE, 0) & squares.isclose(counts * result**2, TIE, 0)
    result.masked_fill_(~equal & (counts > 1), torch.nan)


def _require_pure(recorded: _Recorded) -> None:
    inputs = tensors(recorded.inputs)
    if any(each._version for each in inputs):
        raise UsageError("it changes an input in place: work on a clone, and return that")
    shared = {each.untyped_storage()._cdata for each in inputs}
    if any(each.untyped_storage()._cdata in shared for each in tensors(recorded.result)):
        raise UsageError(
            "it returns an input or a view of one, which takes no kernel: leave that out, or "
            "return a `.clone()`"
        )


def _is_tf32(step: Step) -> bool:
    """cuDNN's default. Without it the baseline would be slower than what the user has."""
    return step.name == "convolution" and step.results[0].dtype == torch.float32


def _wide(dtype: torch.dtype) -> torch.dtype:
    return (
        torch.complex128
        if dtype.is_complex
        else torch.float64
        if dtype.is_floating_point
        else dtype
    )


def _kind(dtype: torch.dtype) -> DType | None:
    """A kernel need not compute in float64 where the operation does."""
    real = dtype.to_real()
    return DTYPES.get(_name(real), DTYPES["float32"]) if real.is_floating_point else None


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
