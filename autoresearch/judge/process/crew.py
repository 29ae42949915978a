"""All the child processes of a run: the judge, the workers, and the compile pool."""

import contextlib
import os
import queue
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import psutil

from autoresearch import catalogue
from autoresearch.backend import Backend
from autoresearch.errors import Rejection
from autoresearch.judge.bench import Bench
from autoresearch.judge.builder import Builder
from autoresearch.judge.mailbox import create_mailbox
from autoresearch.judge.process.child import Child
from autoresearch.judge.process.serve import Role
from autoresearch.judge.referee import Referee
from autoresearch.loader import Loaded
from autoresearch.task import Task
from autoresearch.trial import Status

T = TypeVar("T")

# Frameworks never unload compiled code, so workers are retired before it adds up.
_BUILDS_PER_COMPILER = 100
_MOST_COMPILERS = 12
_BYTES_PER_COMPILER = 2 << 30
_MOST_CACHED = 4000
UNLIMITED = 1 << 62


def default_compilers() -> int:
    """As many as leave cores for the processes that time, and fit in memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    by_memory = psutil.virtual_memory().available // _BYTES_PER_COMPILER - 2
    return max(1, min((cores or 1) * 3 // 4, by_memory, _MOST_COMPILERS))


def prune(cache: Path, most: int) -> None:
    """A night's builds would fill the disk. One that is wanted again is built again."""
    with contextlib.suppress(OSError):  # Others are writing there; the next time will do.
        if len(entries := list(cache.iterdir())) > most:
            for entry in sorted(entries, key=lambda entry: entry.lstat().st_mtime)[: -most // 2]:
                if entry.is_dir():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()


def library_bench(backend: Backend, mailbox: int, expected: Sequence[Task]) -> Bench:
    """A library's imports, a compiler's above all, take seconds that nobody need wait for."""
    bench = Bench(backend, mailbox)
    for workload in {workload.name: workload for workload in expected}.values():
        for kernel in catalogue.baselines(backend, workload):
            with contextlib.suppress(Exception):  # It is reported when its turn comes.
                Loaded(kernel, {})
    return bench


@contextlib.contextmanager
def lone_worker(service: Callable[[], object], backend: Backend) -> Iterator[Child]:
    """One contained process, for a command that loads kernels and judges none."""
    with tempfile.TemporaryDirectory(prefix="autoresearch-", ignore_cleanup_errors=True) as name:
        home = Path(name)
        environment = _private_environment(backend, home, home)
        child = Child(Role(service, (home,)), environment, home, most_memory(None))
        try:
            yield child
        finally:
            child.end()


def _private_environment(backend: Backend, home: Path, cache: Path) -> dict[str, str]:
    private = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(home))
    return private | backend.environment(cache)


def most_memory(memory_gb: float | None) -> int:
    return int(memory_gb * 1e9 if memory_gb else psutil.virtual_memory().total / 2)


class Crew:
    def __init__(
        self, backend: Backend, compilers: int, memory_gb: float | None, expected: Sequence[Task]
    ) -> None:
        self._backend = backend
        self._most_memory = most_memory(memory_gb)
        self.scratch = Path(tempfile.mkdtemp(prefix="autoresearch-"))
        self._cache = self.scratch / "cache"
        self._cache.mkdir()
        self._mailbox = create_mailbox(self._cache)
        self._children: dict[Child, Path | None] = {}
        self._builders: weakref.WeakSet[Child] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._closed = False
        self._fenced = True
        self.compilers = compilers
        self.judge = self._trusted(partial(Referee, backend, self._mailbox))
        self._library = self._new_library(expected) if backend.is_present() else None
        self._spare = self._new_worker()
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        for _ in range(compilers):
            self._idle.put(self._new_compiler())
        self._pool = ThreadPoolExecutor(compilers, thread_name_prefix="compile")

    @property
    def library(self) -> Child:
        """The worker that runs baselines. It never loads a candidate."""
        if self._library is None or not self._library.alive:
            self._library = self._new_library()
        return self._library

    @property
    def spare(self) -> Child:
        return self._spare

    def device_processes(self) -> int:
        """How many of ours have the device open."""
        self._spare.ready()
        with self._lock:
            return sum(child.alive for child in self._children if child not in self._builders)

    def fresh_worker(self) -> Child:
        worker, self._spare = self._spare, self._new_worker()
        return worker

    def unfence(self) -> None:
        """Go on without the system's sandbox, which no process can leave. Before any build."""
        self._fenced = False
        self.retire(self.fresh_worker())
        for _ in range(self.compilers):
            self.retire(self._idle.get())
            self._idle.put(self._new_compiler())

    def compile(self, job: Callable[[Child], T]) -> Future[T]:
        """Run `job` with the next free compile worker."""
        return self._pool.submit(self._with_compiler, job)

    def retire(self, child: Child) -> None:
        child.end()
        with self._lock:
            home = self._children.pop(child, None)
        if home:
            shutil.rmtree(home, ignore_errors=True)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            children = list(self._children)
        for child in children:
            child.dismiss()
        self._pool.shutdown(cancel_futures=True)
        for child in children:
            child.end()
        os.close(self._mailbox)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _with_compiler(self, job: Callable[[Child], T]) -> T:
        child = self._idle.get()
        healthy = True
        try:
            return job(child)
        except Rejection as failure:
            healthy = failure.status in (Status.UNFIT, Status.COMPILE_ERROR, Status.NOT_RUN)
            raise
        finally:
            try:
                if not healthy or child.requests >= _BUILDS_PER_COMPILER:
                    self.retire(child)
                    child = self._new_compiler()
                    prune(self._cache, _MOST_CACHED)
            finally:
                self._idle.put(child)

    def _new_library(self, expected: Sequence[Task] = ()) -> Child:
        return self._trusted(partial(library_bench, self._backend, self._mailbox, expected))

    def _new_worker(self) -> Child:
        return self._contained(partial(Bench, self._backend, self._mailbox), (self._mailbox,), 0)

    def _new_compiler(self) -> Child:
        child = self._contained(partial(Builder, self._backend), (), 10)
        self._builders.add(child)
        return child

    def _contained(
        self, service: Callable[[], object], descriptors: tuple[int, ...], niceness: int
    ) -> Child:
        with self._lock:
            if self._closed:
                raise RuntimeError("the run has ended")
            home = Path(tempfile.mkdtemp(dir=self.scratch))
            environment = _private_environment(self._backend, home, self._cache)
            role = Role(service, (home, self._cache), niceness, self._fenced)
            child = Child(role, environment, self.scratch, self._most_memory, descriptors)
            self._children[child] = home
        return child

    def _trusted(self, service: Callable[[], object]) -> Child:
        environment = self._backend.environment(None)
        child = Child(Role(service), environment, self.scratch, UNLIMITED, (self._mailbox,))
        with self._lock:
            self._children[child] = None
        return child
