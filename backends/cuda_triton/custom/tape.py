"""Records the ATen operations that some code makes on fake tensors, to play them on real ones."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from ..dispatch_mode import DispatchMode
from .hosting import OnHost

# Probing sizes fails on purpose, and often.
logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
_PUTS = (torch.ops.aten.index_put, torch.ops.aten.index_put_)


@dataclass(frozen=True)
class Step:
    operation: Any
    args: Any
    kwargs: Any
    result: Any

    @property
    def name(self) -> str:
        return str(self.operation.overloadpacket.__name__)

    @property
    def operands(self) -> list[torch.Tensor]:
        return tensors((self.args, self.kwargs))

    @property
    def results(self) -> list[torch.Tensor]:
        return tensors(self.result)


Perform = Callable[[Step, Any, Any], Any]
"""Gets a step with its real arguments, and gives its real result."""


@dataclass
class Tape:
    """It keeps each fake tensor alive, so that its `id` stands for it."""

    steps: list[Step] = field(default_factory=list)

    def play(
        self, given: dict[int, torch.Tensor], wanted: Sequence[torch.Tensor], perform: Perform
    ) -> list[torch.Tensor]:
        """`given` has the real tensors for the inputs. Others are freed after their last use."""
        values, keep = dict(given), {id(each) for each in wanted}
        last = {id(t): at for at, s in enumerate(self.steps) for t in (*s.results, *s.operands)}
        for at, step in enumerate(self.steps):
            args, kwargs = pytree.tree_map_only(
                FakeTensor, lambda fake: values[id(fake)], (step.args, step.kwargs)
            )
            made = tensors(perform(step, args, kwargs))
            values.update(zip(map(id, step.results), made, strict=False))
            for key in {id(each) for each in (*step.operands, *step.results)} - keep:
                if last[key] == at:
                    values.pop(key, None)
        return [values[id(each)] if isinstance(each, FakeTensor) else each for each in wanted]


class _Recorder(DispatchMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _PUTS:
            _check_masks(*args[:2])
        result = func(*args, **(kwargs or {}))
        if tensors(result):
            self._tape.steps.append(Step(func, args, kwargs or {}, result))
        return result


def _check_masks(target: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> None:
    """A fake tensor takes a mask of any shape, so their sizes would seem independent."""
    axis = 0
    for index in indices:
        if index is None or index.dtype != torch.bool:
            axis += 1
        elif index.shape != target.shape[axis : (axis := axis + index.dim())]:
            raise IndexError(f"a mask of {list(index.shape)} indexes {list(target.shape)}")


def tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def faking() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


@contextlib.contextmanager
def recording(fake: FakeTensorMode) -> Iterator[Tape]:
    """As on the host, and without fused kernels: the steps then exist in float64 anywhere."""
    tape, fused = Tape(), torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with (
            torch.compiler.set_stance("force_eager"),  # Compiled code would crash on fake tensors.
            sdpa_kernel(SDPBackend.MATH),
            torch.no_grad(),
            OnHost(),
            fake,
            _Recorder(tape),
        ):
            yield tape
    finally:
        torch.backends.mkldnn.enabled = fused
