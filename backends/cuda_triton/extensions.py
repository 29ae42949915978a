"""What workers add to `load_inline`: a dry call where there is no card, or an excuse."""

import os
import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from autoresearch.errors import Rejection
from autoresearch.trial import Status

from . import inline

_INSTEAD = "or give its __global__ functions to cuda_kernel, which needs no toolkit"


@dataclass(frozen=True)
class _Module:
    """Stands for `torch.utils.cpp_extension`."""

    nvidia: bool

    @property
    def load_inline(self) -> object:
        if not self.nvidia:
            raise Rejection(Status.NOT_RUN, "load_inline needs an NVIDIA card")
        if not inline.find_nvcc():
            raise Rejection(Status.NOT_RUN, f"load_inline needs nvcc: set CUDA_HOME, {_INSTEAD}")
        if not os.path.isfile(os.path.join(sysconfig.get_path("include"), "Python.h")):
            raise Rejection(Status.NOT_RUN, "load_inline needs Python's headers: install them")
        return inline.load_inline


def imports(*, nvidia: bool) -> Mapping[str, object]:
    return {"torch.utils.cpp_extension": _Module(nvidia)}


def skip_launches(skipped: Callable[[], None]) -> None:
    """From now on only an extension's host code runs. `skipped` hears of a call that launches."""

    def dry(module: inline.InlineModule, function: Any, *arguments: Any, **keywords: Any) -> object:
        module._shim.inline_begin(None, 1)
        try:
            result = function(*arguments, **keywords)
        except RuntimeError as error:  # It may well insist that its tensors are on a card.
            reason = f"compiled, but its C++ stops without a card: {error}".splitlines()[0]
            raise Rejection(Status.NOT_RUN, reason) from None
        if module._shim.inline_launches():
            skipped()
        return result

    setattr(inline.InlineModule, "_call", dry)  # noqa: B010 - mypy refuses `=`
