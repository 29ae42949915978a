"""The ways to run a model's step. All else about the loop is the same for each of them."""

import contextlib
import itertools
import sys
import types
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch._dynamo.exc import TorchDynamoException
from torch.utils import _pytree as pytree

from autoresearch.model.kit import Kit, Piece
from autoresearch.model.scenario import PREFILL
from autoresearch.text import in_one_line

from .replay import Replayed
from .rewriting import Rewriter

T = TypeVar("T")
COMPILED, TUNED = "torch.compile", "torch.compile, coordinate descent"
_OPTIONS: dict[str, dict[str, Any]] = {COMPILED: {}, TUNED: {"coordinate_descent_tuning": True}}
_COPIES = itertools.count()


def settings(phase: str) -> list[str]:
    """The best first. The tuning pays on products of few rows, and would take long on a prefill."""
    return [COMPILED] if phase == PREFILL else [TUNED, COMPILED]


def is_compiled(module: torch.nn.Module) -> bool:
    """By `torch.compile` of it or of its `forward`, or by its own `compile()`."""
    calls = vars(module).get("forward"), module._compiled_call_impl
    wrapped = isinstance(module, torch._dynamo.OptimizedModule)
    return wrapped or any(hasattr(call, "_torchdynamo_orig_callable") for call in calls)


@dataclass(frozen=True)
class Way:
    backend: str | Callable[..., Any] | None = None
    """For `torch.compile`; None to run eagerly."""
    options: dict[str, Any] | None = None
    pieces: Sequence[Piece] = ()
    capture: bool = True
    forgiving: bool = False
    """Whether a call that cannot be compiled is run as it is, which a proof must not allow."""

    @classmethod
    def of_setting(cls, name: str) -> "Way":
        return cls("inductor", _OPTIONS[name] or None)

    @classmethod
    def of_kit(cls, kit: Kit, phase: str, *, inductor: bool) -> "Way":
        """What the kernels leave is compiled at the best setting."""
        backend = Rewriter(kit, phase, inductor=inductor, options=_OPTIONS[settings(phase)[0]])
        return cls(backend, pieces=list(kit.pieces.values()), capture=inductor)

    def compile(self, function: Callable[..., T], *, dynamic: bool | None) -> Callable[..., T]:
        if self.backend is None:
            return function
        copy = _copy(function)
        compiled = torch.compile(copy, backend=self.backend, options=self.options, dynamic=dynamic)
        return _or_else(compiled, function) if self.forgiving else compiled

    def replayed(self, work: Callable[[], T], device: torch.device) -> Replayed[T]:
        return Replayed(work, device, self.pieces, capture=self.capture)


@contextlib.contextmanager
def inference() -> Iterator[None]:
    """One mode for all calls, whatever the caller's, since each would be compiled apart."""
    lean: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if "transformers" in sys.modules:
        from .masks import only_where_needed

        lean = only_where_needed()
    with torch.inference_mode(False), torch.no_grad(), lean:
        yield


def _or_else(compiled: Callable[..., T], plain: Callable[..., T]) -> Callable[..., T]:
    refused: set[Hashable] = set()

    def call(*args: Any) -> T:
        if refused and _shapes(args) in refused:
            return plain(*args)
        try:
            return compiled(*args)
        except TorchDynamoException as error:
            cause = in_one_line(error)
        result = plain(*args)  # If the inputs are at fault, the model says so in its own words.
        refused.add(_shapes(args))
        warnings.warn(f"this call takes the original path: {cause}", stacklevel=1)
        return result

    return call


def _shapes(args: object) -> Hashable:
    leaves, structure = pytree.tree_flatten(args)
    return repr(structure), *(each.shape for each in leaves if isinstance(each, torch.Tensor))


def _copy(function: Any) -> Any:
    """Dynamo keeps its builds, its limit on them and the sizes it has seen by a function's code."""
    name = f"{function.__name__}_{next(_COPIES)}"
    return types.FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)
