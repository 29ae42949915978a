"""Compiles a call's kernels for a card, on the host alone, into the shared cache."""

import contextlib
from collections.abc import Mapping
from typing import Any
from unittest.mock import MagicMock

import torch
import triton
from triton.backends import backends

from autoresearch.backend import Device, Run, blank_inputs
from autoresearch.errors import Rejection
from autoresearch.task import Task
from autoresearch.trial import Resources, Status

from . import cuda_cpp, extensions, helper, resources
from .failures import classify
from .hollow import HollowLibrary
from .standin import StandIn

# The stage of each of Triton's compilers that takes assembly.
_ASSEMBLERS = {"nvidia": "make_cubin", "amd": "make_hsaco"}


class _Inert:
    """For streams and events: nothing runs, in any order. A class, since annotations name them."""

    def __new__(cls, *_: object, **__: object) -> Any:
        return MagicMock()


class CardCompiler:
    classify = staticmethod(classify)

    def __init__(self) -> None:
        self.imports: Mapping[str, object] = {}
        self._card = StandIn()
        self._device: Device
        self._launches: list[resources.Launch] = []
        self._uninterpreted: str | None = None
        """The language of a launch that only a card can run."""
        for name in ("Event", "Stream", "current_stream", "default_stream", "stream"):
            setattr(torch.cuda, name, _Inert)
        self._intercept_triton()
        self._intercept_cuda_cpp()
        extensions.skip_launches(lambda: setattr(self, "_uninterpreted", "CUDA C++"))

    def aim(self, device: Device) -> None:
        self._device = device
        self._card.imitate(device.traits, device.versions.get("architecture"))
        capability = device.traits["capability"]
        self.imports = {**cuda_cpp.imports(capability), **extensions.imports(nvidia=capability > 0)}
        helper.cuda_kernel.cache_clear()

    def compile(self, run: Run, workload: Task) -> Resources:
        self._launches, self._uninterpreted = [], None
        # Host tensors give the real alignment hints, and cost nothing while untouched.
        blank = blank_inputs(
            workload, lambda shape, to: torch.empty(shape, dtype=getattr(torch, to))
        )
        with HollowLibrary() if workload.permits_library else contextlib.nullcontext():
            run(*blank)
        used = resources.summed_up(self._launches, self._device.traits)
        if hasty := next((one for one in self._launches if one.overlaps and not one.waits), None):
            raise Rejection(
                Status.WRONG,
                f"`{hasty.name}` may start before the kernel ahead of it ends, and never waits for "
                "it: execute `griddepcontrol.wait` (in Triton, `gdc_wait`) before touching memory",
            )
        if self._uninterpreted and not self._device.timed:
            message = f"compiled, but only a card can run {self._uninterpreted}"
            if self._launches:
                message += (
                    f" ({used.registers} registers, {used.spill_bytes} bytes spilled, "
                    f"{used.shared_bytes} shared)"
                )
            raise Rejection(Status.NOT_RUN, message)
        return used

    def _intercept_triton(self) -> None:
        launch = triton.JITFunction.run

        def compile_only(function: Any, *args: Any, **keywords: Any) -> Any:
            kernel = launch(function, *args, **keywords | {"warmup": True})
            self._launches.append(resources.of_triton(kernel))
            if function.is_gluon():
                self._uninterpreted = "Gluon"
            return kernel

        triton.JITFunction.run = compile_only
        for vendor in _ASSEMBLERS.keys() & backends.keys():
            _note_assembly(backends[vendor].compiler, _ASSEMBLERS[vendor])

    def _intercept_cuda_cpp(self) -> None:
        def compile_only(function: helper._CudaFunction, grid: object, *rest: Any) -> None:
            self._launches.append(resources.of_cuda(function, *rest))
            self._uninterpreted = "CUDA C++"

        cuda_cpp.share_builds()
        setattr(helper._CudaFunction, "launch", compile_only)  # noqa: B010 - mypy refuses `=`
        setattr(helper, "cuda_call", lambda *_: None)  # noqa: B010


def _note_assembly(compiler: type, stage: str) -> None:
    """The cache keeps no assembly, but it does keep the metadata."""
    assemble = getattr(compiler, stage)

    def noting(*arguments: Any) -> Any:
        place = next(n for n, argument in enumerate(arguments) if isinstance(argument, str))
        assembly, metadata = arguments[place : place + 2]
        metadata.update(resources.notes(assembly))
        return assemble(*arguments)

    static = isinstance(vars(compiler)[stage], staticmethod)
    setattr(compiler, stage, staticmethod(noting) if static else noting)
