"""The main loop of every child process: make the service, then answer the parent's requests."""

import contextlib
import faulthandler
import os
import pickle
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from autoresearch.errors import Rejection, UsageError
from autoresearch.judge.process.channel import Reply, receive, send
from autoresearch.judge.process.containment import Containment, contain
from autoresearch.loader import explain
from autoresearch.trial import Status

_LONGEST_MESSAGE = 3000
# Frameworks raise errors of their own, and most have no type that tells.
_NO_MEMORY = ("out of memory", "can't allocate memory", "unable to allocate")


@dataclass(frozen=True)
class Role:
    """A service that loads candidates has a `seal` and a `classify`, and names `writable`."""

    make_service: Callable[[], Any]
    writable: tuple[Path, ...] | None = None
    """None for a trusted process, which is not contained."""
    niceness: int = 0
    fenced: bool = True
    """False where the system's sandbox was found to break the backend."""


def _failure(error: BaseException, status: Status, text: str) -> Reply:
    if isinstance(error, Rejection):
        status, text = error.status, error.message
    if len(text) > _LONGEST_MESSAGE:
        text = f"{text[: _LONGEST_MESSAGE // 2]}\n...\n{text[-_LONGEST_MESSAGE // 2 :]}"
    return Reply(status=status, message=text.encode(errors="replace").decode())


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(text in str(error).lower() for text in _NO_MEMORY)


def _own_failure(error: BaseException) -> Reply:
    """Of code that is ours or the framework's, where no kernel has had a part."""
    if is_out_of_memory(error):
        return _failure(error, Status.OUT_OF_MEMORY, explain(error).splitlines()[0])
    return _failure(error, Status.CRASHED, traceback.format_exc())


def _success(value: object) -> Reply:
    return Reply(msgspec.Raw(msgspec.json.encode(value)))


def _answer(service: Any, method: str, arguments: tuple[Any, ...], *, sealed: bool) -> Reply:
    own = os.getpid()
    try:
        value = getattr(service, method)(*arguments)
        if sealed and method != "replay":  # The parent's clock is running; the next request checks.
            service.seal.check()
        return _success(value)
    except BaseException as error:
        if not hasattr(service, "classify"):
            return _own_failure(error)
        if isinstance(error, SystemExit):
            return _failure(error, Status.CRASHED, f"it called exit: {explain(error)}")
        status = Status.OUT_OF_MEMORY if isinstance(error, MemoryError) else service.classify(error)
        return _failure(error, status, explain(error))
    finally:
        if os.getpid() != own:  # A kernel's fork must not answer too.
            os._exit(0)


def serve(connection: socket.socket) -> None:
    role: Role = pickle.loads(receive(connection))
    with contextlib.suppress(PermissionError):  # A sandbox around the whole run may forbid it.
        os.nice(role.niceness)
    try:
        service = role.make_service()
    except UsageError as error:
        send(connection, msgspec.json.encode(Reply(message=str(error), bad_usage=True)))
        return
    except Exception as error:
        send(connection, msgspec.json.encode(_own_failure(error)))
        return
    containment = Containment([], [])
    if role.writable is not None:
        containment = contain(role.writable, fenced=role.fenced)
    send(connection, msgspec.json.encode(_success(containment)))
    while True:
        method, arguments = pickle.loads(receive(connection))
        reply = _answer(service, method, arguments, sealed=role.writable is not None)
        send(connection, msgspec.json.encode(reply))


def main() -> None:
    faulthandler.enable(all_threads=False)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    serve(connection)
