"""The kernel library: winners kept between runs, a file each. docs/library.md describes it."""

import contextlib
import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from autoresearch import __version__
from autoresearch.backend import Device
from autoresearch.kernel import Kernel
from autoresearch.store.files import Versioned, replace_file
from autoresearch.task import Option, Sizes
from autoresearch.trial import Measurement, Params

FORMAT = 1
VARIABLE = "AUTORESEARCH_LIBRARY"
_OFF = ("off", "false", "no", "none", "null", "0")
_ENTRY = re.compile(r"(?P<task>\w+)-[0-9a-f]{32}\.json")
_LOCK_S = 10


def versions_of(device: Device) -> dict[str, str]:
    """All that a measurement depends on. Our own version stands for the judge."""
    return {"autoresearch": __version__} | device.versions


def changed_versions(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A library that only one side knows of, such as an optional baseline's, is no change."""
    return [
        f"{name} {was} (now {now[name]})" for name, was in then.items() if now.get(name, was) != was
    ]


@dataclass(frozen=True, kw_only=True)
class Entry:
    backend: str
    device: str
    versions: dict[str, str]
    task: str
    identity: str
    """The task's, which tells two custom ones apart."""
    options: dict[str, Option]
    dtype: str
    sizes: Sizes
    workload: str
    """Its label."""
    kernel: str
    source: str
    params: Params
    exported: str
    """The form that the full tier passed, with the parameters built in."""
    measurement: Measurement
    framework: str
    """The name, among the measurement's libraries, of the framework's own operation."""
    run: str
    measured: str

    @property
    def file_name(self) -> str:
        where = (self.backend, self.device, self.versions)
        what = (self.identity, self.options, self.dtype, self.sizes)
        key = msgspec.json.encode((FORMAT, where, what), order="sorted")
        return f"{self.task}-{_digest(key)}.json"

    @property
    def setting(self) -> tuple[str, Params]:
        return Kernel.hash_of(self.source), self.params

    @property
    def wins(self) -> bool:
        """Over the framework's own operation, which is what a program would call instead."""
        peers = (peer.speedup for peer in self.measurement.peers if peer.name == self.framework)
        return next(peers, self.measurement.speedup).verdict == "faster"

    def changes(self, versions: Mapping[str, str]) -> list[str]:
        return changed_versions(self.versions, versions)

    def outruns(self, other: Self) -> bool:
        """By the figures of two runs. A ratio to one baseline does not move with the load."""
        own, theirs = self.measurement, other.measurement
        if own.baseline != theirs.baseline:
            return own.time_us < theirs.time_us
        return own.speedup.ratio > theirs.speedup.ratio and own.speedup.low >= theirs.speedup.low


@dataclass(frozen=True)
class _File(Versioned):
    checksum: str
    entry: msgspec.Raw


class Unreadable(Exception):
    """Says why a file of the library is passed over."""


@dataclass(frozen=True)
class Library:
    """Reading takes no lock and never fails. Writing may raise `OSError`."""

    path: Path

    @classmethod
    def chosen(cls, given: str | os.PathLike[str] | None = None) -> Self | None:
        """The one given, or named by the environment, or the user's own. None if that is off."""
        if name := os.fspath(given or os.environ.get(VARIABLE, "").strip()):
            if name.strip().lower() in _OFF:
                return None
            return cls(Path(os.path.abspath(os.path.expanduser(name))))
        caches = (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"))
        cache = next(filter(os.path.isabs, caches), None)  # A service may have no home.
        return cls(Path(cache, "autoresearch", "library")) if cache else None

    def files(self, task: str | None = None) -> list[Path]:
        """Only ours, since the folder may be one that the user keeps other things in."""
        try:
            names = map(_ENTRY.fullmatch, sorted(os.listdir(self.path)))
        except OSError:
            return []
        return [self.path / name[0] for name in names if name and task in (None, name["task"])]

    def entries(self, task: str | None = None) -> Iterator[Entry]:
        for path in self.files(task):
            with contextlib.suppress(Unreadable):
                yield read_entry(path)

    def offer(self, entry: Entry, beaten: Collection[tuple[str, Params]] = ()) -> bool:
        """Keep it unless a better one is there. It has `beaten` those settings in a duel."""
        path = self.path / entry.file_name
        with self._locked():
            with contextlib.suppress(Unreadable):
                held = read_entry(path)
                if held.setting == entry.setting:
                    # Unless it is the baseline, the framework is timed only at the close.
                    new = entry.measurement
                    tells = new.sustained or new.baseline == entry.framework
                    if held.measurement.sustained and not tells:
                        return True
                elif held.setting not in beaten and not entry.outruns(held):
                    return False
            content = msgspec.json.encode(entry)
            file = _File(FORMAT, _digest(content), msgspec.Raw(content))
            replace_file(path, msgspec.json.encode(file) + b"\n")
        return True

    def withdraw(self, entry: Entry) -> None:
        """Unless another job has put something else in its place."""
        path = self.path / entry.file_name
        with self._locked(), contextlib.suppress(Unreadable):
            if read_entry(path).setting == entry.setting:
                path.unlink()

    def clear(self, task: str | None = None) -> int:
        """Returns how many entries went."""
        if not self.files(task):
            return 0
        with self._locked():
            files = self.files(task)
            for path in files:
                path.unlink()
        return len(files)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        import filelock  # It is slow to import, and a program that only reads does not need it.

        # What is in here gets run, so nobody else may write to it.
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(self.path / ".library.lock", timeout=_LOCK_S):
            for draft in self.path.glob(".*-*.json*.draft"):  # Of a writer that was killed.
                draft.unlink()
            yield


def read_entry(path: Path) -> Entry:
    try:
        content = path.read_bytes()
        if msgspec.json.decode(content, type=Versioned).format > FORMAT:
            raise Unreadable("it is from a newer autoresearch")
        file = msgspec.json.decode(content, type=_File)
        if _digest(bytes(file.entry)) != file.checksum:
            raise Unreadable("it is damaged, or was edited")
        return msgspec.json.decode(file.entry, type=Entry)
    except OSError as error:
        raise Unreadable(f"it cannot be read ({error.strerror})") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise Unreadable("it is damaged") from None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
