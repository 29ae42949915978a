"""Compiles, verifies and times C kernels."""

import ctypes
import functools
import hashlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil

from autoresearch.backend import Arrays, Device, Inputs, Layout, Ledger, Run, blank_inputs
from autoresearch.errors import Rejection
from autoresearch.numpy_arrays import NumpyArrays
from autoresearch.task import Array, Task
from autoresearch.trial import Resources, Status

from . import helper, watch
from .watch import Sealed, Watch, plain

_FLUSH_BYTES = 8 << 20
_OTHER_CODE = ("dlopen", "dlmopen", "dlsym", "dlvsym", "dl_iterate_phdr", "cblas_", "sgemm")
_THREADS = ("pthread_create", "thrd_create", "GOMP_", "dispatch_")


class CArrays(NumpyArrays):
    def layout(self, value: object) -> Layout | None:
        return super().layout(plain(value))


@dataclass(frozen=True)
class Language:
    """Any that compiles to a shared library. Kernels import `function` from `module`."""

    module: str
    function: str
    build: Callable[[str, dict[str, object], str], None]
    """From a source and its macros to a path. Raises `RuntimeError` with the compiler's words."""

    def imports(self, stand_in: Callable[..., object]) -> Mapping[str, object]:
        public = SimpleNamespace(**{self.function: functools.cache(stand_in)})
        return {"numpy": Watch(), self.module: public}


C = Language("autoresearch.backends.cpu_c", "c_function", helper.build_c)


def _built(language: Language, source: str, defines: Mapping[str, object]) -> Path:
    """The shared library for `source`, named by its content so that no stale code can run."""
    digest = hashlib.sha256(repr((source, sorted(defines.items()))).encode()).hexdigest()
    path = Path(os.environ["XDG_CACHE_HOME"], f"{digest}.so")
    if not path.exists():
        draft = f"{path}.{os.getpid()}"
        try:
            language.build(source, dict(defines), draft)
        except RuntimeError as error:
            raise Rejection(Status.COMPILE_ERROR, str(error)) from None
        wanted = subprocess.run(["nm", "-u", draft], capture_output=True, text=True, check=True)
        for symbol in (word.lstrip("_") for word in wanted.stdout.split()):
            if symbol.startswith(_OTHER_CODE):
                raise Rejection(Status.REFUSED, f"not a kernel: it calls a library ({symbol})")
            if symbol.startswith(_THREADS):
                raise Rejection(Status.REFUSED, f"kernels run on one thread, but it uses {symbol}")
        os.replace(draft, path)
    return path


def _classify(error: BaseException) -> Status:
    return Status.RUNTIME_ERROR


class CCompiler:
    classify = staticmethod(_classify)

    def __init__(self, language: Language = C) -> None:
        def build_only(source: str, name: str, **defines: object) -> Callable[..., None]:
            _built(language, source, defines)
            return lambda *_: None

        self.imports = language.imports(build_only)

    def aim(self, device: Device) -> None:
        pass

    def compile(self, run: Run, workload: Task) -> Resources:
        run(*blank_inputs(workload, lambda shape, dtype: np.empty(shape, dtype).view(Sealed)))
        return Resources()


def _watched_function(
    language: Language, /, source: str, name: str, **defines: object
) -> Callable[..., None]:
    function = ctypes.CDLL(str(_built(language, source, defines)))[name]
    function.restype = None

    def launch(*arguments: Any) -> None:
        if Watch.ledger:
            Watch.ledger.launches += 1
        function(*(helper.c_argument(plain(argument)) for argument in arguments))

    return launch


def _call(run: Run, inputs: Inputs, ledger: Ledger | None) -> object:
    if ledger is None:
        return run(*inputs)
    ledger.rewind()
    Watch.ledger = ledger
    try:
        return plain(run(*(x.view(Sealed) if isinstance(x, np.ndarray) else x for x in inputs)))
    finally:
        Watch.ledger = None


@dataclass
class _Loop:
    calls: list[Callable[[], object]]
    flush: Array
    outputs: Sequence[object] = ()

    def run(self, repeats: int) -> float:
        self.flush += 1
        start, start_busy = time.perf_counter(), time.process_time()
        for _ in range(repeats):
            self.outputs = ()  # Freed first, so that NumPy reuses the memory as kernels do.
            self.outputs = [call() for call in self.calls]
        # Work spread over threads is charged in full.
        return max(time.perf_counter() - start, time.process_time() - start_busy)


class CRuntime:
    classify = staticmethod(_classify)

    def __init__(self, language: Language = C) -> None:
        self.arrays: Arrays = CArrays()
        self.imports = language.imports(functools.partial(_watched_function, language))
        own = [helper, watch, Watch, Sealed, CArrays, NumpyArrays, _Loop]
        self.protected: Sequence[object] = [np, *own]
        self._flush = np.ones(_FLUSH_BYTES // 8, np.int64)
        self._threads = psutil.Process().num_threads()

    def verify(self, run: Run, inputs: Inputs, ledger: Ledger | None) -> object:
        result = _call(run, inputs, ledger)
        # On macOS the system's own libraries start threads at any time.
        if ledger and sys.platform == "linux" and psutil.Process().num_threads() > self._threads:
            raise Rejection(Status.REFUSED, "it left a thread running after `run` returned")
        return result

    def time(self, run: Run, slots: Sequence[Inputs], ledgers: Sequence[Ledger | None]) -> _Loop:
        pairs = zip(slots, ledgers, strict=True)
        return _Loop([functools.partial(_call, run, *pair) for pair in pairs], self._flush)


def open_rig(device: Device) -> tuple[CRuntime, bool]:
    """For an export's own checks."""
    return CRuntime(), True
