"""Makes repeated work on fixed tensors a CUDA graph, without ever doing it an extra time."""

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch

from autoresearch.model.kit import Piece

T = TypeVar("T")
CALLS_TO_CAPTURE = 3
"""The first compiles, the second shows whether the work waits for the card, the third records."""
_ASIDE = threading.RLock()
"""All models share the stream, and what one queued on it would go into another's capture."""


class Replayed(Generic[T]):
    """Each call does the work once. A replay overwrites the result of the one before."""

    def __init__(
        self, work: Callable[[], T], device: torch.device, pieces: Sequence[Piece], *, capture: bool
    ) -> None:
        self._work, self._device, self._pieces = work, device, pieces
        self._possible = capture and device.type == "cuda"
        self._calls = 0
        self._thread: threading.Thread | None = None
        """That made the last call. Libraries set each thread up too, which cannot be captured."""
        self._graph: torch.cuda.CUDAGraph | None = None
        self._result: T
        self._recorded: list[tuple[Piece, int]] = []

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def __call__(self) -> T:
        if self._graph is not None:
            self._graph.replay()
            for piece, calls in self._recorded:
                piece.calls += calls
            return self._result
        if not self._possible:
            return self._work()
        if self._calls + 1 >= CALLS_TO_CAPTURE and self._thread is threading.current_thread():
            self._capture()
            return self()
        with _aside(self._device):
            if self._calls:
                result, waited = watching_for_waits(self._work)
                if waited:
                    self._give_up("it waits for the card")
            else:
                result = self._work()
        self._calls, self._thread = self._calls + 1, threading.current_thread()
        return result

    def _capture(self) -> None:
        before = [piece.calls for piece in self._pieces]
        try:
            with _aside(self._device) as stream, _uncollected():
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    self._result = self._work()
            self._graph = graph
        except RuntimeError as error:
            self._give_up(str(error).partition("\n")[0])
        for piece, calls in zip(self._pieces, before, strict=True):
            self._recorded.append((piece, piece.calls - calls))
            piece.calls = calls  # Recording a launch does not make it.

    def _give_up(self, cause: str) -> None:
        self._possible = False
        warnings.warn(f"this step runs without a CUDA graph: {cause}", stacklevel=1)


def watching_for_waits(work: Callable[[], T]) -> tuple[T, bool]:
    """Also whether the host waited for the card. To learn that from a capture would spoil it."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return result, any("called a synchronizing" in str(each.message) for each in heard)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@functools.cache
def _lasting_pool(device: torch.device) -> Any:
    return torch.cuda.MemPool()


def _secure_workspaces(device: torch.device) -> None:
    """Has cuBLAS and cuBLASLt take this stream's scratch from memory that is never given back.

    Graphs hold its address, and torch frees it whenever `torch.compile` makes a graph of its own.
    """
    with torch.cuda.use_mem_pool(_lasting_pool(device), device):
        square = torch.zeros(8, 8, dtype=torch.float16, device=device)
        torch.addmm(square[0], square, square @ square)


@contextlib.contextmanager
def _aside(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """The default stream cannot be captured, and libraries set up each stream at its first use."""
    stream, usual = _capture_stream(device), torch.cuda.current_stream(device)
    with _ASIDE:
        stream.wait_stream(usual)
        try:
            with torch.cuda.stream(stream):
                _secure_workspaces(device)
                yield stream
        finally:
            usual.wait_stream(stream)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Freeing an old graph in the middle of a capture would end it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
