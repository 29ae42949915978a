"""The main loop of every child process: make the service, then answer the parent's requests."""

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
from autoresearch.judge.loader import explain
from autoresearch.judge.process.channel import Reply, receive, send
from autoresearch.judge.process.containment import Containment, contain
from autoresearch.trial import Status

_LONGEST_MESSAGE = 3000


@dataclass(frozen=True)
class Role:
    """A service that loads candidates has a `seal` and a `classify`, and names `writable`."""

    make_service: Callable[[], Any]
    writable: tuple[Path, ...] | None = None
    """None for a trusted process, which is not contained."""
    niceness: int = 0


def _failure(error: BaseException, status: Status, text: str) -> Reply:
    if isinstance(error, Rejection):
        status, text = error.status, error.message
    if len(text) > _LONGEST_MESSAGE:
        text = f"{text[: _LONGEST_MESSAGE // 2]}\n...\n{text[-_LONGEST_MESSAGE // 2 :]}"
    return Reply(status=status, message=text.encode(errors="replace").decode())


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
            return _failure(error, Status.CRASHED, traceback.format_exc())
        if isinstance(error, SystemExit):
            return _failure(error, Status.CRASHED, f"it called exit: {explain(error)}")
        status = Status.OUT_OF_MEMORY if isinstance(error, MemoryError) else service.classify(error)
        return _failure(error, status, explain(error))
    finally:
        if os.getpid() != own:  # A kernel's fork must not answer too.
            os._exit(0)


def serve(connection: socket.socket) -> None:
    role: Role = pickle.loads(receive(connection))
    os.nice(role.niceness)
    try:
        service = role.make_service()
    except UsageError as error:
        send(connection, msgspec.json.encode(Reply(message=str(error), bad_usage=True)))
        return
    containment = Containment([], []) if role.writable is None else contain(role.writable)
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
