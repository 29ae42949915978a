"""One command at a time has a device, whoever on this machine started it.

It is held from before the first process touches the device until the last has gone, since a check,
or memory that merely stays allocated, would disturb another's timing too. The lock is the kernel's
own, so it ends with its holder, however that ends.
"""

import contextlib
import fcntl
import os
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from autoresearch.backend import Backend, Slot
from autoresearch.errors import UsageError

FOLDER = "AUTORESEARCH_LOCKS"
_SHARED = "/tmp"  # Not TMPDIR, which differs between users and between a scheduler's jobs.
_POLL_S = 0.2
_held: dict[str, Slot] = {}


@contextlib.contextmanager
def lease(
    backend: Backend, tell: Callable[[str], None], model: str | None = None
) -> Iterator[Slot | None]:
    """Waits for a device, and points child processes at it. None if there is no hardware.

    Figures compare only within one model of device: `model` if there is one, or else the first's.
    """
    if backend.name in _held:
        yield _held[backend.name]
    elif slots := backend.slots():
        alike = [slot for slot in slots if slot.model == model]
        alike = alike or [slot for slot in slots if slot.model == slots[0].model]
        with contextlib.ExitStack() as undo:
            slot = _held[backend.name] = _wait(backend, alike, tell, undo)
            undo.callback(_held.pop, backend.name)
            if len(slots) > 1:
                undo.enter_context(variables(slot.environment))
            yield slot
    else:
        yield None


@contextlib.contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _wait(
    backend: Backend, slots: Sequence[Slot], tell: Callable[[str], None], undo: contextlib.ExitStack
) -> Slot:
    told = False
    while True:
        taken = []
        for slot in slots:
            with contextlib.ExitStack() as attempt:
                if not _lock(slot, attempt):
                    taken.append(slot)
                elif len(slots) == 1 or not backend.is_busy(slot):
                    undo.enter_context(attempt.pop_all())
                    return slot
        # Other programs are on all of them, and may never leave. The run warns of that.
        if not taken and _lock(slots[0], undo):
            return slots[0]
        if taken and not told:
            held = ", ".join(f"{slot.name} is held by {_holder(slot)}" for slot in taken)
            tell(f"waiting for a device, at no cost to the budget: {held}")
            told = True
        time.sleep(_POLL_S * random.uniform(0.5, 1))


def _path(slot: Slot) -> Path:
    folder = os.path.expanduser(os.environ.get(FOLDER) or _SHARED)
    return Path(folder, f"autoresearch-{slot.name}.lock")


def _lock(slot: Slot, undo: contextlib.ExitStack) -> bool:
    """An empty folder is locked: any user may open it, and systemd's cleaning of /tmp spares it."""
    path = _path(slot)
    try:
        if not os.path.lexists(path):
            usual = os.umask(0o022)
            try:
                path.mkdir(parents=True, exist_ok=True)
            finally:
                os.umask(usual)
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        undo.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise UsageError(
            f"cannot lock the device through {path} ({error.strerror}): set {FOLDER} to a folder "
            "on a local disk that all of this machine's users can write to"
        ) from None
    return True


def _holder(slot: Slot) -> str:
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        found = _path(slot).stat()
        file = f"{os.major(found.st_dev):02x}:{os.minor(found.st_dev):02x}:{found.st_ino}"
        for words in map(str.split, Path("/proc/locks").read_text().splitlines()):
            if words[1] == "FLOCK" and words[5] == file:
                return f"process {words[4]} of {psutil.Process(int(words[4])).username()}"
    return "another process"
