"""A user's PyTorch file: its example inputs, and a module's state as further inputs."""

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _device

from autoresearch.backend import Run
from autoresearch.errors import UsageError
from autoresearch.operations import Blank, Example, Reading, UserFile

from .hosting import OnHost
from .operation import TorchOperation
from .rehearsal import rehearse
from .tape import Step, faking, recording, tensors

_MOST_REAL_BYTES = 1 << 27
_SAMPLE_ELEMENTS = 1 << 22
_MODULE = "_module"
_INIT = "get_init_inputs"
_NORMS = (torch.nn.modules.batchnorm._NormBase,)
_RUNNING = ("running_mean", "running_var", "num_batches_tracked")
_Named = list[tuple[str, Any]]


class TorchOperations:
    def __init__(self) -> None:
        if not torch.cuda.is_available():
            _stay_on_host()

    def seed(self) -> None:
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)
        torch.compiler.set_stance("force_eager")  # The file may compile, but not for the host.
        torch.set_float32_matmul_precision("highest")

    def load(self, make: Callable[[], Run]) -> TorchOperation:
        with OnHost():
            return TorchOperation(make())

    def read(self, file: UserFile) -> Reading:
        operation, notes = file.namespace[file.operation], list(_warnings())
        inputs = _examples(file.examples, file.namespace)
        count = len(inputs)
        if not isinstance(operation, torch.nn.Module | type):
            return Reading(
                inputs, "", lambda n: f"{file.operation}({file.call(n)})", (), notes, rehearse
            )
        making = file.operation
        if isinstance(operation, type):
            _require_module(operation)
            making += _arguments(operation, file.namespace)
        built: list[torch.nn.Module] = []

        def state() -> _Named:
            built[:] = [eval(making, file.namespace)]
            return _state(built[0])

        inputs += _examples(state, file.namespace, of_module=True)
        attributes = [name for name, _ in inputs[count:]]

        def call(names: Sequence[str]) -> str:
            state = ", ".join(map("{!r}: {}".format, attributes, names[count:]))
            given = file.call(names[:count])
            arguments = f"(), dict({given})" if "=" in given else f"({given},)" if given else "()"
            return f"torch.func.functional_call({_MODULE}, {{{state}}}, {arguments})"

        prelude = _prelude(making, file.namespace, built[0], lazily=isinstance(operation, type))
        return Reading(inputs, prelude, call, ("dict",), notes, rehearse)


_hosted: list[OnHost] = []


def _stay_on_host() -> None:
    if not _hosted:
        _hosted.append(OnHost().__enter__())


def _warnings() -> Iterator[str]:
    if _device.CURRENT_DEVICE is not None:
        yield (
            "the file's default device holds only for its examples: inside the operation, make "
            "tensors with device=x.device"
        )
    if torch.get_float32_matmul_precision() != "highest":
        torch.set_float32_matmul_precision("highest")
        yield (
            "the file turns TF32 on for products, but the baselines and the kernel are held to "
            "float32, so your own code may be faster than either"
        )


def _require_module(kind: type) -> None:
    if not issubclass(kind, torch.nn.Module):
        name = kind.__name__
        mend = f"{name}.apply" if issubclass(kind, torch.autograd.Function) else f"{name}(...)"
        raise UsageError(f"{name} is no nn.Module: write `operation = {mend}`")


def _arguments(kind: type, namespace: dict[str, Any]) -> str:
    if _INIT in namespace:
        return f"(*{_INIT}())"
    try:
        inspect.signature(kind).bind()
    except TypeError:
        name = kind.__name__
        raise UsageError(f"{name} needs arguments: write `operation = {name}(...)`") from None
    return "()"


def _is_read(module: torch.nn.Module, name: str) -> bool:
    counts = isinstance(module, _NORMS) and name == _RUNNING[-1]
    return not (counts or (name in _RUNNING and _is_untracked(module)))


def _is_untracked(module: torch.nn.Module) -> bool:
    """In training, a norm writes its running statistics, and its result does not read them."""
    return isinstance(module, _NORMS) and module.training and module.running_mean is not None


def _state(module: torch.nn.Module) -> _Named:
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for prefix, part in module.named_modules():
        for name, value in (part._parameters | part._buffers | vars(part)).items():
            if isinstance(value, torch.Tensor) and _is_read(part, name):
                found.setdefault(id(value), (f"{prefix}.{name}".lstrip("."), value))
    return list(found.values())


def _has_loose_tensors(module: torch.nn.Module) -> bool:
    """Those in lists and dicts are no part of its state, and stay as it makes them."""
    return any(
        tensors(value)
        for part in module.modules()
        for name, value in vars(part).items()
        if name not in ("_parameters", "_buffers") and not isinstance(value, torch.Tensor)
    )


def _prelude(
    making: str, namespace: dict[str, Any], module: torch.nn.Module, *, lazily: bool
) -> str:
    """Its own weights are never used, so where it can be, it is built without them."""
    lines = ["import torch", "", f"{_MODULE} = {making}"]
    if lazily and not _has_loose_tensors(module):
        with contextlib.suppress(Exception), torch.device("meta"):
            eval(making, namespace)
            lines[2:] = ['with torch.device("meta"):', f"    {lines[2]}"]
    for prefix, part in module.named_modules():
        if _is_untracked(part):
            norm = f"{_MODULE}.get_submodule({prefix!r})"
            lines += [f"{norm}.{name} = None" for name in _RUNNING]
    return "\n".join(lines)


def _examples(
    make: Callable[[], _Named], namespace: dict[str, Any], *, of_module: bool = False
) -> _Named:
    named, samples = _sampled(make) or (None, None)
    for each in namespace.values():
        if isinstance(each, functools._lru_cache_wrapper):
            each.cache_clear()  # It would hand out the fake tensors again.
    if named is None or samples is None:
        named = make()
        samples = [value for _, value in named if isinstance(value, torch.Tensor)]
    each = iter(samples)
    return [
        (name, _example(value, next(each), name if of_module else None))
        if isinstance(value, torch.Tensor)
        else (name, tuple(value) if isinstance(value, torch.Size) else value)
        for name, value in named
    ]


def _sampled(make: Callable[[], _Named]) -> tuple[_Named, list[torch.Tensor]] | None:
    """For examples too large to make: the same steps on fewer elements, if that can be done."""
    try:
        with recording(faking()) as tape:
            named = make()
        fakes = [value for _, value in named if isinstance(value, torch.Tensor)]
        if sum(each.numel() * each.itemsize for each in fakes) <= _MOST_REAL_BYTES:
            return None
        ranks = (each.dim() for step in tape.steps for each in step.results)
        longest = int(_SAMPLE_ELEMENTS ** (1 / max([2, *ranks])))

        def shortened(step: Step, args: Any, kwargs: Any) -> Any:
            def cut(value: Any) -> Any:
                is_shape = isinstance(value, list) and not tensors(value)
                return [min(size, longest) for size in value] if is_shape else value

            return step.operation(*map(cut, args), **kwargs)

        return named, tape.play({}, fakes, shortened)
    except Exception:
        return None


def _example(tensor: torch.Tensor, sample: torch.Tensor, attribute: str | None) -> Example:
    blank = Blank(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
    sample = sample.detach().cpu()
    if sample.is_floating_point() and sample.numel() > _SAMPLE_ELEMENTS:
        sample = sample.reshape(-1)[:: sample.numel() // _SAMPLE_ELEMENTS | 1]
    wide = torch.float64 if sample.is_floating_point() else sample.dtype
    return Example(blank, sample.to(wide).numpy(), attribute)
