"""Length-prefixed messages over a socket, with a deadline on every byte."""

import socket
import struct
import time

import msgspec

from autoresearch.trial import Status

_HEADER = struct.Struct("<I")
_LONGEST = 1 << 26


class Reply(msgspec.Struct, frozen=True):
    """Sent as JSON: the parent unpickles nothing from a process that runs candidates."""

    value: msgspec.Raw = msgspec.Raw(b"null")
    status: Status = Status.OK
    message: str = ""
    bad_usage: bool = False


def send(connection: socket.socket, payload: bytes) -> None:
    connection.sendall(_HEADER.pack(len(payload)) + payload)


def receive(connection: socket.socket, deadline: float | None = None) -> bytes:
    """Raises `TimeoutError` at the monotonic `deadline`, and `EOFError` if the stream is broken."""
    (size,) = _HEADER.unpack(_read(connection, _HEADER.size, deadline))
    if size > _LONGEST:
        raise EOFError
    return _read(connection, size, deadline)


def _read(connection: socket.socket, size: int, deadline: float | None) -> bytes:
    data = bytearray()
    while len(data) < size:
        if deadline is not None:
            connection.settimeout(max(deadline - time.monotonic(), 1e-3))
        if not (part := connection.recv(min(size - len(data), 1 << 20))):
            raise EOFError
        data += part
    return bytes(data)
