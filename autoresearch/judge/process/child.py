"""The parent's handle on one child process. It holds the deadlines."""

import contextlib
import json
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

import autoresearch
from autoresearch import plugins
from autoresearch.errors import Rejection, UsageError
from autoresearch.judge.process import channel
from autoresearch.judge.process.containment import Containment
from autoresearch.judge.process.serve import Role
from autoresearch.keys import without_keys
from autoresearch.trial import Status

T = TypeVar("T")

_START_S = 300.0
# Children get only these variables, so no key reaches them whatever its name.
_PASSED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_\w+|TMPDIR|XDG_CACHE_HOME|CC|CXX|CPATH|SDKROOT|DEVELOPER_DIR"
    r"|(DY)?LD_LIBRARY_PATH|LIBRARY_PATH|PYTHON(HOME|USERBASE|NOUSERSITE)|VIRTUAL_ENV|CONDA_PREFIX"
    r"|(CUDA|CUBLAS|CUDNN|NVIDIA|HIP|ROCR|ROCM|HSA|TRITON|TORCHINDUCTOR|PYTORCH|OPENBLAS|MLX)_\w+"
)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH")
_ENTRY = "from autoresearch.judge.process.serve import main; main()"


class StartError(RuntimeError):
    """A child failed before any kernel had run in it."""


@dataclass(frozen=True)
class _Report:
    """The keeper's account of how the child ended."""

    cause: str = "exited"
    code: int = -signal.SIGKILL
    output: str = ""


def child_environment(extra: Mapping[str, str]) -> dict[str, str]:
    passed = {
        name: value
        for name, value in os.environ.items()
        if _PASSED.fullmatch(name) and not _SECRET.search(name)
    }
    # Children run in a scratch folder, and must still find what the parent found.
    paths = [path for entry in sys.path if (path := Path(entry).resolve()) != Path.cwd()]
    paths += [Path(autoresearch.__file__).resolve().parent.parent, *plugins.roots()]
    return passed | {"PYTHONPATH": os.pathsep.join(map(str, paths))} | dict(extra)


class Child:
    """Starts at once and in the background; the first request waits for it."""

    def __init__(
        self,
        role: Role,
        environment: Mapping[str, str],
        scratch: Path,
        most_memory: int,
        descriptors: tuple[int, ...] = (),
    ) -> None:
        self._connection, far = socket.socketpair()
        passed = [far.fileno(), *descriptors]
        orders = {
            "command": [sys.executable, "-P", "-c", _ENTRY, str(far.fileno())],
            "descriptors": passed,
            "most_memory": most_memory,
            "scratch": str(scratch),
        }
        with far:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("keeper.py"), json.dumps(orders)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=passed,
                env=child_environment(environment),
                cwd=role.writable[0] if role.writable else scratch,
                start_new_session=True,  # Ctrl-C is for the parent alone.
            )
        channel.send(self._connection, pickle.dumps(role))
        self._most_memory = most_memory
        self._containment: Containment | None = None
        self._report: _Report | None = None
        self._ending = threading.Lock()
        self.requests = 0

    @property
    def alive(self) -> bool:
        return self._report is None

    def ready(self) -> Containment:
        """Wait for the start. No candidate has run yet, so a failure here is never a kernel's."""
        if self._containment is None:
            try:
                self._containment = self._reply(Containment, _START_S, "starting")
            except Rejection as failure:
                if failure.status is Status.OUT_OF_MEMORY:
                    raise UsageError(f"a worker has too little memory: {failure}") from None
                raise StartError(f"a child process did not start: {failure}") from None
        return self._containment

    def ask(self, returns: type[T], seconds: float, method: str, *arguments: Any) -> T:
        """Call a method of the child's service. Raises `Rejection` however that goes wrong."""
        self.ready()
        self.requests += 1
        with contextlib.suppress(OSError):  # If it has died, the missing reply will say how.
            self._connection.settimeout(seconds)
            channel.send(self._connection, pickle.dumps((method, arguments)))
        return self._reply(returns, seconds, "compiling" if method == "compile" else "running")

    def dismiss(self) -> None:
        """Tell the keeper to end it, without waiting."""
        assert self._keeper.stdin is not None
        self._keeper.stdin.close()

    def end(self) -> _Report:
        with self._ending:
            if self._report is None:
                self.dismiss()
                assert self._keeper.stdout is not None
                with self._keeper.stdout as stream:
                    text = stream.read()
                self._keeper.wait()
                self._connection.close()
                self._report = msgspec.json.decode(text or b"{}", type=_Report)
            return self._report

    def _reply(self, returns: type[T], seconds: float, doing: str) -> T:
        try:
            data = channel.receive(self._connection, time.monotonic() + seconds)
            reply = msgspec.json.decode(data, type=channel.Reply)
            if reply.bad_usage and self._containment is None:
                raise UsageError(reply.message)
            if reply.status is not Status.OK:
                # A compiler quotes what it reads, and a key may also stand in a file.
                raise Rejection(reply.status, without_keys(reply.message))
            return msgspec.json.decode(reply.value, type=returns)
        except TimeoutError:
            self.end()
            raise Rejection(Status.TIMEOUT, f"still {doing} after {seconds:.3g} s") from None
        except (msgspec.DecodeError, UnicodeDecodeError):
            self.end()
            raise Rejection(Status.REFUSED, "it wrote into the worker's channel") from None
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._keeper.wait(1)  # Let the keeper see the exit for itself.
            raise self._death(self.end()) from None

    def _death(self, report: _Report) -> Rejection:
        match report.cause:
            case "memory":
                cap = f"{self._most_memory / 1e9:.3g} GB (judge.memory_gb)"
                return Rejection(Status.OUT_OF_MEMORY, f"it passed the host memory cap of {cap}")
            case "output":
                return Rejection(Status.CRASHED, "it flooded its output, and was ended")
            case "processes":
                return Rejection(Status.CRASHED, "it kept starting processes, and was ended")
            case "dismissed":
                return Rejection(Status.CRASHED, "it broke the worker's channel, and was ended")
        how = f"called exit({report.code})"
        if report.code < 0:
            how = f"died of a signal: {signal.strsignal(-report.code)}"
        return Rejection(Status.CRASHED, f"it {how}\n{without_keys(report.output)}".strip())
