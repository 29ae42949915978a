"""Verifies and times on the card. A batch is a CUDA graph, so Python's cost stays out of it."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import _disable_current_modes

from autoresearch.backend import Arrays, Inputs, Ledger, Run
from autoresearch.errors import Rejection
from autoresearch.trial import Status

from . import driver, extensions, helper, inline, share, watch
from .arrays import TorchArrays
from .failures import classify
from .launches import Launches

_FLUSH_TIMES_L2 = 4
_LEAST_FLUSH = 1 << (29 if torch.version.hip else 26)
"""Behind the L2 that an AMD card reports lies another cache, of up to 256 MB."""
_FLUSHES = 6
"""One lasts about 70 µs on an H100, and a process that has just woken may need longer to launch."""
_SHARE_OF_MEMORY = 0.45
"""So that a greedy kernel fails by itself, and leaves room for the judge and the baseline."""


@dataclass
class _GraphBatch:
    graph: torch.cuda.CUDAGraph
    outputs: Sequence[object]
    flush: torch.Tensor
    stream: torch.cuda.Stream

    def run(self, repeats: int) -> float:
        torch.cuda.set_stream(self.stream)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # Writing leaves L2 full of dirty lines, as earlier work would; and while the card does
        # it, the host queues the graph, so that the launch is not timed.
        for _ in range(_FLUSHES):
            self.flush.zero_()
        start.record()
        for _ in range(repeats):
            self.graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3


class CardRuntime:
    classify = staticmethod(classify)

    def __init__(self) -> None:
        self.arrays: Arrays = TorchArrays("cuda")
        self.imports: Mapping[str, object] = extensions.imports(nvidia=not torch.version.hip)
        torch.cuda.set_per_process_memory_fraction(_SHARE_OF_MEMORY)
        self._stream = torch.cuda.Stream()  # The default stream cannot be captured.
        torch.cuda.set_stream(self._stream)
        size = _FLUSH_TIMES_L2 * torch.cuda.get_device_properties(0).L2_cache_size
        self._flush = self.arrays.raw(max(size, _LEAST_FLUSH))
        self._launches = Launches()
        # All graphs share the memory pool of this one, so that each reuses the last one's memory.
        self._anchor = torch.cuda.CUDAGraph()
        self._anchor.capture_begin()
        self.arrays.raw(1).zero_()
        self._anchor.capture_end()
        timers = [torch.cuda.Event, torch.cuda.CUDAGraph, _GraphBatch]
        own = [watch, watch.Operations, driver, TorchArrays, Launches, CardRuntime]
        own += [share, helper, helper._CudaFunction, helper.CudaKernel, inline.InlineModule]
        self.protected: Sequence[object] = [torch, torch.cuda, torch.Tensor, *timers, *own]

    def verify(self, run: Run, inputs: Inputs, ledger: Ledger | None) -> object:
        torch.cuda.set_stream(self._stream)
        return self._call(run, inputs, ledger, timed=None)[0]

    def own_shares(self, run: Run, inputs: Inputs, ledger: Ledger) -> tuple[object, list[float]]:
        torch.cuda.set_stream(self._stream)

        def call(bracket: watch.Bracket) -> object:
            ledger.rewind()
            return self._call(run, inputs, ledger, timed=bracket)[0]

        return share.own_shares(call, self._flush)

    def time(
        self, run: Run, slots: Sequence[Inputs], ledgers: Sequence[Ledger | None]
    ) -> _GraphBatch:
        torch.cuda.set_stream(self._stream)
        for inputs, ledger in zip(slots, ledgers, strict=True):
            if ledger and ledger.permits_library:
                # Made during the capture, a guarded buffer could take memory that the library has
                # just freed, and every replay would overwrite its bands. So it is made now.
                self._call(run, inputs, ledger)
                ledger.rewind()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        graph.capture_begin(pool=self._anchor.pool())
        try:
            calls = [self._call(run, *call) for call in zip(slots, ledgers, strict=True)]
            graph.capture_end()
        except RuntimeError as error:
            if "captur" not in str(error).lower():
                raise
            raise Rejection(
                Status.WRONG,
                "its work cannot be captured whole in a CUDA graph: it waits for the device, or "
                f"leaves work on another stream ({str(error).splitlines()[0]})",
            ) from None
        accounted = sum(launches for _, launches in calls)
        if (
            ledgers[0] is not None
            and not ledgers[0].permits_library
            and (nodes := driver.count_nodes(graph.raw_cuda_graph())) > accounted
        ):
            ledgers[0].refuse(f"the card's trace has {nodes} launches, {accounted} of them its own")
        graph.instantiate()
        return _GraphBatch(graph, [output for output, _ in calls], self._flush, self._stream)

    def _call(
        self,
        run: Run,
        inputs: Inputs,
        ledger: Ledger | None,
        timed: watch.Bracket | None = contextlib.nullcontext,
    ) -> tuple[object, int]:
        """The result, and how many launches were the kernel's own or its fills."""
        if ledger is None:
            return run(*inputs), 0
        ledger.launches = 0

        def enter(overlaps: bool) -> None:
            # Later launches follow the kernel's own, and may rely on what those have waited for.
            if not timed and overlaps and not ledger.launches:
                _follow_latecomer(inputs, operations.allocations)
            ledger.launches += 1

        with watch.watching(ledger, "cuda", timed) as operations, self._launches.heard_by(enter):
            result = run(*inputs)
        return result, ledger.launches + operations.fills


def _follow_latecomer(inputs: Inputs, allocations: list[torch.Tensor]) -> None:
    from .latecomer import write_late  # Only NVIDIA's cards come here.

    with _disable_current_modes():
        arrays = [each for each in inputs if isinstance(each, torch.Tensor)]
        write_late([*(array.view(-1).view(torch.uint8) for array in arrays), *allocations])
