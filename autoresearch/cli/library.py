"""The library command: shows or clears the kernel library. It needs no device."""

import collections

from autoresearch.cli.arguments import Arguments
from autoresearch.cli.display import Display
from autoresearch.custom.definition import NAME
from autoresearch.errors import UsageError, unknown
from autoresearch.report import wording
from autoresearch.shipped import names
from autoresearch.store.library import VARIABLE, Entry, Library, Unreadable, read_entry
from autoresearch.text import counted

_KEYS = ("task", "clear")


def library(arguments: Arguments) -> int:
    if arguments.flags:
        raise UsageError(f"library takes no {arguments.flags[0]}")
    keys = {key: value.lower() for key, _, value in (o.partition("=") for o in arguments.overrides)}
    for key in keys.keys() - _KEYS:
        raise unknown("key", key, [*_KEYS, "library"])
    if (clear := keys.get("clear", "false")) not in ("true", "false"):
        raise UsageError(f"clear={clear} must be true or false")
    if (chosen := Library.chosen(arguments.paths.get("library"))) is None:
        raise UsageError(f"the library is off: give library=DIR, or change {VARIABLE}")
    task, display = keys.get("task"), Display()
    if task not in (None, *(known := [*names("task"), NAME])) and not chosen.files(task):
        raise unknown("task", str(task), known)
    if clear == "false":
        _show(chosen, task, display)
        return 0
    try:
        display.say(f"{counted(chosen.clear(task), 'kernel')} removed from {chosen.path}")
    except OSError as error:
        raise UsageError(f"cannot clear {chosen.path}: {error.strerror or error}") from None
    return 0


def _show(chosen: Library, task: str | None, display: Display) -> None:
    groups: dict[str, list[Entry]] = collections.defaultdict(list)
    for path in chosen.files(task):
        try:
            entry = read_entry(path)
        except Unreadable as reason:
            display.warning(f"{path.name} is passed over: {reason}")
            continue
        versions = ", ".join(map(" ".join, entry.versions.items()))
        groups[f"{entry.backend} on {entry.device}; {versions}"].append(entry)
    display.say(f"{counted(sum(map(len, groups.values())), 'kernel')} in {chosen.path}")
    for heading, entries in sorted(groups.items()):
        display.say(f"\n{heading}", "bold")
        for entry in sorted(entries, key=lambda e: (e.task, [*e.sizes.values()], e.workload)):
            display.say(f"\n{entry.workload}: {wording.verdict(entry.measurement)}")
            display.field("kernel", f"{entry.kernel} {wording.settings(entry.params)}".strip())
            display.field("load", "gives the kernel" if entry.wins else f"gives {entry.framework}")
            display.field("from", f"{entry.run}, {entry.measured}")
