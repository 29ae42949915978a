"""Hears of each launch on the card just before it is made, whatever its language."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import triton
from triton.compiler import CompiledKernel

from . import cuda_cpp, helper, inline

Listener = Callable[[bool], None]
"""Is told whether the launch may overlap the one before it."""


class Launches:
    def __init__(self) -> None:
        self._listener: Listener | None = None
        self._overlaps = False
        describe, launch = CompiledKernel.launch_metadata, helper._CudaFunction.launch

        def noting_overlap(kernel: Any, *rest: Any) -> Any:
            self._overlaps = getattr(kernel.metadata, "launch_pdl", False)  # The hook is not told.
            return describe(kernel, *rest)

        def announced(function: helper._CudaFunction, *settings: Any) -> None:
            if self._listener:
                function.load()  # Loading may wait for the card, so it must not come in between.
                self._announce(settings[-1])
            launch(function, *settings)

        call = inline.InlineModule._call

        def counted(module: inline.InlineModule, *arguments: Any, **keywords: Any) -> object:
            result = call(module, *arguments, **keywords)
            for _ in range(module._shim.inline_launches()):  # Too late, but these never overlap.
                self._announce(False)
            return result

        setattr(inline.InlineModule, "_call", counted)  # noqa: B010
        cuda_cpp.share_builds()
        CompiledKernel.launch_metadata = noting_overlap
        setattr(helper._CudaFunction, "launch", announced)  # noqa: B010 - mypy refuses `=`

    @contextlib.contextmanager
    def heard_by(self, listener: Listener) -> Iterator[None]:
        def hook(_: object) -> None:
            self._announce(self._overlaps)

        self._listener = listener
        triton.knobs.runtime.launch_enter_hook.add(hook)
        try:
            yield
        finally:
            triton.knobs.runtime.launch_enter_hook.remove(hook)
            self._listener = None

    def _announce(self, overlaps: bool) -> None:
        if listener := self._listener:
            self._listener = None  # What it launches itself is not the kernel's.
            try:
                listener(overlaps)
            finally:
                self._listener = listener
