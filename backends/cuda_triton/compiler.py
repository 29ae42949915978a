"""Compiles a call's Triton kernels for a card, on the host alone, into the shared cache."""

import re
import subprocess
import tempfile
from collections.abc import Mapping
from typing import Any
from unittest.mock import MagicMock

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend

from autoresearch.backend import Device, Run, blank_inputs
from autoresearch.errors import Rejection
from autoresearch.task import Task
from autoresearch.trial import Resources, Status

from .failures import classify
from .standin import StandIn

_MATRIX_INSTRUCTIONS = re.compile(r"\b(mma\.sync|wgmma(?=\.mma_async)|tcgen05\.mma)\b")
_REGISTERS, _REGISTER_GRAIN = 65536, 8
# What one multiprocessor holds, by capability: warps, and blocks.
_RESIDENT = {75: (32, 16), 86: (48, 16), 87: (48, 16), 89: (48, 24), 120: (48, 24), 121: (48, 24)}
_USUALLY_RESIDENT = (64, 32)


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
        assemble = CUDABackend.make_cubin

        def assemble_noting(backend: Any, ptx: str, metadata: dict[str, Any], *rest: Any) -> Any:
            # The cache keeps no PTX, but it does keep the metadata.
            metadata["matrix_instructions"] = sorted(set(_MATRIX_INSTRUCTIONS.findall(ptx)))
            return assemble(backend, ptx, metadata, *rest)

        CUDABackend.make_cubin = assemble_noting

    def aim(self, device: Device) -> None:
        self._card.traits = device.traits

    def compile(self, run: Run, workload: Task) -> Resources:
        self._compiled.clear()
        # Host tensors give the real alignment hints, and cost nothing while untouched.
        run(*blank_inputs(workload, lambda shape, to: torch.empty(shape, dtype=getattr(torch, to))))
        if not self._compiled:
            return Resources()
        shared = max(kernel.metadata.shared for kernel in self._compiled)
        if shared > (limit := self._card.traits["shared_memory"]):
            message = f"it needs {shared} bytes of shared memory, and the card has {limit}"
            raise Rejection(Status.UNFIT, message)
        kernels = list({kernel.kernel: kernel for kernel in self._compiled}.values())
        registers, spills = zip(*(_usage(kernel.kernel) for kernel in kernels), strict=True)
        facts = [kernel.metadata for kernel in kernels]
        occupancy = min(map(self._occupancy, facts, registers))
        # A worker may have compiled it first, and noted nothing.
        noted: list[Any] = [getattr(each, "matrix_instructions", None) for each in facts]
        matrix = None if None in noted else ", ".join(sorted(set().union(*noted)))
        return Resources(max(registers), max(spills), shared, occupancy, matrix)

    def _occupancy(self, metadata: Any, registers: int) -> float:
        capability = self._card.traits["capability"]
        most_warps, most_blocks = _RESIDENT.get(capability, _USUALLY_RESIDENT)
        reserved = 1024 if capability >= 80 else 0
        warps: int = metadata.num_warps
        blocks: int = min(
            most_blocks,
            most_warps // warps,
            _REGISTERS // (32 * warps * max(1, registers + -registers % _REGISTER_GRAIN)),
            (self._card.traits["shared_memory"] + reserved) // max(1, metadata.shared + reserved),
        )
        return blocks * warps / most_warps


def _usage(cubin: bytes) -> tuple[int, int]:
    """Registers a thread, and bytes of its stack, which is where spills go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.findall(r"REG:(\d+) STACK:(\d+)", text)
    return max(int(registers) for registers, _ in found), max(int(stack) for _, stack in found)
