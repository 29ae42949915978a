"""Runs one child process, and sees that nothing of it outlives the parent.

The parent holds the other end of our standard input, which therefore closes however the parent
ends. The keeper also caps the child's memory and swallows its output. Last, it prints a report.

It runs as a script, and so imports nothing of the project.
"""

import contextlib
import ctypes
import functools
import json
import os
import select
import shutil
import subprocess
import sys
import time

import psutil

_TAIL_BYTES = 2000
_MOST_OUTPUT = 1 << 26
_MOST_PROCESSES = 64
_POLL_S = 0.05
_PR_SET_CHILD_SUBREAPER = 36
_RUSAGE_WORDS, _PHYS_FOOTPRINT = 12, 9  # Of macOS's `rusage_info_v0`.


class _Keeper:
    def __init__(self, command: list[str], descriptors: list[int], most_memory: int) -> None:
        if sys.platform == "linux":  # Orphans then come to us, even those that left the session.
            _libc().prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._output, writer = os.pipe()
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=writer,
            stderr=writer,
            pass_fds=descriptors,
            process_group=0,
        )
        for descriptor in (writer, *descriptors):
            os.close(descriptor)
        self._most_memory = most_memory
        self._family = [psutil.Process(self._child.pid)]
        self._tail = b""
        self._printed = 0

    def watch(self) -> str:
        """Returns why the child must end."""
        sources = [0, self._output]
        next_census = next_weighing = time.monotonic()
        while self._child.poll() is None:
            ready = select.select(sources, [], [], _POLL_S)[0]
            if 0 in ready:
                return "dismissed"
            if ready and not self._read_output():
                sources.remove(self._output)
            if self._printed > _MOST_OUTPUT:
                return "output"
            now = time.monotonic()
            if now > next_census:
                self._family, next_census = psutil.Process().children(recursive=True), now + 1
                if len(self._family) > _MOST_PROCESSES:
                    return "processes"
            if now > next_weighing:
                next_weighing = now + _POLL_S
                if sum(map(_private_bytes, self._family)) > self._most_memory:
                    return "memory"
        return "exited"

    def end(self, cause: str) -> dict[str, object]:
        # On macOS orphans do not come to us, so they must be found while their parent lives.
        family = [*self._family, *psutil.Process().children(recursive=True)]
        with contextlib.suppress(OSError):  # macOS says EPERM if only zombies are left.
            os.killpg(self._child.pid, 9)
        self._child.kill()
        self._child.wait()
        while family:
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(family, timeout=1)
            family = psutil.Process().children(recursive=True)
        while select.select([self._output], [], [], 0)[0] and self._read_output():
            pass
        output = self._tail.decode(errors="replace")
        return {"cause": cause, "code": self._child.returncode, "output": output}

    def _read_output(self) -> bool:
        data = os.read(self._output, 1 << 16)
        self._printed += len(data)
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        return bool(data)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _private_bytes(process: psutil.Process) -> int:
    if sys.platform == "darwin":  # What is resident leaves out compressed memory and the GPU's.
        usage = (ctypes.c_uint64 * _RUSAGE_WORDS)()
        if _libc().proc_pid_rusage(process.pid, 0, usage) == 0:
            return int(usage[_PHYS_FOOTPRINT])
    try:
        memory = process.memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))


def _main() -> None:
    orders = json.loads(sys.argv[1])
    keeper = _Keeper(orders["command"], orders["descriptors"], orders["most_memory"])
    report = keeper.end(keeper.watch())
    try:
        os.write(1, json.dumps(report).encode())
    except BrokenPipeError:  # The parent was killed, and cannot tidy up.
        shutil.rmtree(orders["scratch"], ignore_errors=True)


if __name__ == "__main__":
    _main()
