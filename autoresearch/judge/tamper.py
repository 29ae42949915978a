"""Notices a kernel that has changed the process that it runs in."""

import os
import threading
from collections.abc import Iterable

from autoresearch.errors import Rejection
from autoresearch.trial import Status


class Seal:
    def __init__(self, protected: Iterable[object]) -> None:
        self._before = [(owner, _functions(owner)) for owner in protected]
        self._threads = set(threading.enumerate())

    def check(self) -> None:
        for owner, before in self._before:
            now = vars(owner)
            # A class can also be changed by overriding what it inherits.
            names = before | _functions(owner) if isinstance(owner, type) else before
            for name in names:
                if now.get(name) is not before.get(name):
                    what = f"{getattr(owner, '__name__', owner)}.{name}"
                    raise Rejection(Status.REFUSED, f"it tampered with the judge: replaced {what}")
        if set(threading.enumerate()) - self._threads:
            raise Rejection(Status.REFUSED, "it left a thread running after `run` returned")
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return
        raise Rejection(Status.REFUSED, "it started another process")


def _functions(owner: object) -> dict[str, object]:
    return {name: value for name, value in vars(owner).items() if callable(value)}
