"""Compiles a call's Triton kernels for a card, on the host alone, into the shared cache."""

import re
import subprocess
import tempfile
from collections.abc import Mapping
from typing import Any
from unittest.mock import MagicMock

import torch
import triton

from autoresearch.backend import Device, Run
from autoresearch.errors import Rejection
from autoresearch.task import Task
from autoresearch.trial import Resources, Status

from .failures import classify
from .standin import StandIn


class TritonCompiler:
    classify = staticmethod(classify)

    def __init__(self) -> None:
        self.imports: Mapping[str, object] = {}
        self._card = StandIn({})
        for name in ("Event", "Stream", "current_stream", "default_stream", "stream"):
            setattr(torch.cuda, name, lambda *_, **__: MagicMock())  # Nothing runs, in any order.
        self._compiled: list[Any] = []
        launch = triton.JITFunction.run

        def compile_only(*args: Any, **keywords: Any) -> Any:
            self._compiled.append(launch(*args, **keywords | {"warmup": True}))
            return self._compiled[-1]

        triton.JITFunction.run = compile_only

    def aim(self, device: Device) -> None:
        self._card.traits = device.traits

    def compile(self, run: Run, workload: Task) -> Resources:
        self._compiled.clear()
        # Host tensors give the real alignment hints, and cost nothing while untouched.
        dtype = getattr(torch, workload.dtype)
        run(
            *(
                torch.empty(workload.shape(o), dtype=dtype) if o.axes else 1.0
                for o in workload.inputs
            )
        )
        if not self._compiled:
            return Resources()
        shared = max(kernel.metadata.shared for kernel in self._compiled)
        if shared > (limit := self._card.traits["shared_memory"]):
            message = f"it needs {shared} bytes of shared memory, and the card has {limit}"
            raise Rejection(Status.UNFIT, message)
        usage = [_usage(cubin) for cubin in {kernel.kernel for kernel in self._compiled}]
        registers, spills = map(max, zip(*usage, strict=True))
        return Resources(registers, spills, shared)


def _usage(cubin: bytes) -> tuple[int, int]:
    """Registers a thread, and bytes of its stack, which is where spills go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.findall(r"REG:(\d+) STACK:(\d+)", text)
    return max(int(registers) for registers, _ in found), max(int(stack) for _, stack in found)
