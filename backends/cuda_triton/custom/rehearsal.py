"""Finds what would go wrong only on a card, by a call in which the meta device stands for one."""

import re
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autoresearch.errors import UsageError
from autoresearch.operations import Blank

from ..dispatch_mode import DispatchMode
from .hosting import call_on
from .tape import tensors

_FILE = "<operation>"
_ASKS = re.compile(r"is_available|is_cuda|device_count|device\.type")
"""Such code would take another path on a real card."""
_REGISTERS = re.compile(r"^@(\w+\.)*(custom_op|triton_op)\(", re.MULTILINE)
"""Each load of such a file would also free the last one's operation, which is still in use."""
_NO_AUTOCAST = ".*CUDA is not available.*Disabling"
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
_MIX = "mixes tensors of the host and of the card: make each with device=x.device, or pass it in"
_LEAVES = "brings values to the host, so a call would wait for the card: keep them on x.device"


def rehearse(source: str, forms: Sequence[object]) -> list[str]:
    """Warnings about the eager baseline `source`. It raises if that could not run on a card."""
    if _REGISTERS.search(source):
        raise UsageError(
            "it defines a `torch.library` operation, whose steps cannot be followed: take the "
            "decorator off, and call the plain function"
        )
    if _ASKS.search(source):
        return []
    stage = _Stage(source.split("\n"))
    try:
        with warnings.catch_warnings(), torch.no_grad(), _Calls(stage):
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", _NO_AUTOCAST, UserWarning)
            namespace: dict[str, Any] = {"__name__": __name__}
            exec(compile(source, _FILE, "exec", dont_inherit=True), namespace)
            stage.copies.clear()  # Those of the file itself are made only once.
            with _Steps(stage):
                namespace["run"](*map(_on_stage, forms))
    except UsageError:
        raise
    except UserWarning:
        raise UsageError(
            "its autocast acts only on a card, so the dtypes there are not those that the host "
            "finds: write the casts out, as in `x.bfloat16() @ w.bfloat16()`"
        ) from None
    except Exception:  # Not every step exists on the meta device, and that proves nothing.
        pass
    return [
        f"`{line}` copies from the host in each call, which a CUDA graph cannot hold, so `eager` "
        "will not be timed on a card: use a Python number, a slice, a tensor that is made there "
        "(torch.full, torch.arange), or an input"
        for line in stage.copies[:1]
    ]


class _Stage:
    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self.copies: list[str] = []

    def copied(self) -> None:
        self.copies.append(self._line())

    def refusal(self, reason: str) -> UsageError:
        return UsageError(f"on a card, `{self._line()}` {reason}")

    def _line(self) -> str:
        frame = [each for each in traceback.extract_stack() if each.filename == _FILE][-1]
        return self._lines[(frame.lineno or 1) - 1].strip()


class _Calls(TorchFunctionMode):
    """Sends to the meta device what asks for a card. Python data gets there without a step."""

    def __init__(self, stage: _Stage) -> None:
        super().__init__()
        self._stage = stage

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = call_on("meta", func, args, kwargs)
        if func in _FROM_DATA:
            if result.is_meta and not tensors(args[func is torch.Tensor.new_tensor :]):
                self._stage.copied()
        elif func in _INDEXING and args[0].is_meta:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(each, list | tuple | range) for each in index):
                self._stage.copied()
        return result


class _Steps(DispatchMode):
    def __init__(self, stage: _Stage) -> None:
        super().__init__()
        self._stage = stage

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        operands = tensors((args, kwargs))
        hosted = [each for each in operands if not each.is_meta]
        if name in ("_to_copy", "copy_"):
            target = args[0].device if name == "copy_" else kwargs.get("device", args[0].device)
            if operands[-1].is_meta and target.type != "meta":
                raise self._stage.refusal(_LEAVES)
            # `x[0] = 1.0` is a copy of a number here, and a fill on a card.
            if target.type == "meta" and any(each.dim() or name != "copy_" for each in hosted):
                self._stage.copied()
        elif 0 < len(hosted) < len(operands):
            indexes = name in ("index", "index_put", "index_put_") and args[0].is_meta
            indices = {id(each) for each in args[1]} if indexes else set()
            # A card takes single numbers and indices from the host, and nothing else.
            if any(each.dim() and id(each) not in indices for each in hosted):
                raise self._stage.refusal(_MIX)
            if any(each.dim() for each in hosted):
                self._stage.copied()
        return func(*args, **kwargs)


def _on_stage(form: object) -> object:
    if not isinstance(form, Blank):
        return form
    return torch.empty(form.shape, dtype=getattr(torch, form.dtype), device="meta")
