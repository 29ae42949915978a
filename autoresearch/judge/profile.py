"""Hardware counters for a kernel that has passed the full tier, from the backend's profiler.

The profiler starts this module as a program, which contains itself as a worker does.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from autoresearch.errors import Rejection
from autoresearch.judge.lab import Lab
from autoresearch.judge.process.child import child_environment
from autoresearch.judge.process.containment import contain
from autoresearch.judge.values import NORMAL, SecretValues
from autoresearch.kernel import Candidate, Kernel
from autoresearch.loader import Loaded
from autoresearch.task import Task
from autoresearch.trial import Status

_DEADLINE_S = 90


def hardware_counters(lab: Lab, exported: Kernel, workload: Task) -> list[str]:
    """Empty where there is no profiler. Raises `Rejection` if there is one and it fails."""
    if (profiler := lab.backend.profiler()) is None:
        return []
    with tempfile.TemporaryDirectory(dir=lab.crew.scratch) as home:
        log = Path(home, "profile.log")
        private = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), home)
        process = subprocess.Popen(
            [*profiler.command(log), sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=child_environment(private | lab.backend.environment(Path(home))),
            cwd=home,
            start_new_session=True,
        )
        try:
            process.communicate(pickle.dumps((lab.backend, exported, workload)), _DEADLINE_S)
        except subprocess.TimeoutExpired:
            raise Rejection(Status.TIMEOUT, f"the profiler took over {_DEADLINE_S} s") from None
        finally:
            _end(process)
        return profiler.read(log.read_text(errors="replace") if log.is_file() else "")


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(process.pid).children(recursive=True):
                descendant.kill()
        process.kill()
        process.wait()


def _main() -> None:
    signal.alarm(_DEADLINE_S)  # Nobody else would end it if the parent were killed.
    backend, kernel, workload = pickle.load(sys.stdin.buffer)
    runtime, profiler = backend.runtime(), backend.profiler()
    inputs = workload.generate(SecretValues(runtime.arrays, workload.dtype, NORMAL))
    contain([Path(os.environ["HOME"])])
    run = Loaded(kernel, runtime.imports).bind(Candidate(kernel, {}), workload)
    run(*inputs)
    with profiler.recording():
        run(*inputs)
        runtime.arrays.wait()


if __name__ == "__main__":
    _main()
