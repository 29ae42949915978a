"""The two failures that are not faults of ours: the user's set-up, and a kernel."""

import difflib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from autoresearch.trial import Status

if TYPE_CHECKING:
    from autoresearch.task import Task


class UsageError(Exception):
    """Bad usage or set-up. The message is one line that names the cause and the mend."""


class TooLarge(UsageError):
    """A workload cannot be judged in the memory that the device has free."""

    def __init__(self, message: str, fits: Callable[["Task"], bool]) -> None:
        super().__init__(message)
        self.fits = fits


class Rejection(Exception):
    """A kernel failed. It becomes a trial's status, and never ends a run."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message


def unknown(what: str, given: str, choices: Iterable[str]) -> UsageError:
    """The error for a name that is not among `choices`, with the nearest one."""
    names = sorted(choices)
    nearest = difflib.get_close_matches(given.lower(), names, n=1, cutoff=0.3)
    hint = f": did you mean '{nearest[0]}'?" if nearest else ""
    return UsageError(f"unknown {what} {given!r}{hint} (choices: {', '.join(names)})")
