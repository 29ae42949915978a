"""Writes an export into a folder, and replaces only what an earlier export wrote there."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from autoresearch.errors import UsageError

MANIFEST = ".export.json"
_FORMAT = 1


@dataclass(frozen=True)
class _Manifest:
    format: int
    files: dict[str, list[str]]
    """The hashes that each may have: two, if an export was cut short."""


def write_files(out: Path, files: Mapping[str, str | bytes]) -> None:
    """`files` are by their paths in `out`. If any is in the way, nothing is changed."""
    contents = {name: c.encode() if isinstance(c, str) else c for name, c in files.items()}
    new = {name: [_hash(content)] for name, content in contents.items()}
    try:
        old = _earlier(out)
        both = {name: old.get(name, []) + new.get(name, []) for name in old | new}
        for name, hashes in both.items():
            _require_own(out, name, hashes, listed=name in old)
        _keep_manifest(out, both)
        for name in old.keys() - new.keys():
            (out / name).unlink(missing_ok=True)
        for name, content in contents.items():
            _replace(out / name, content)
        _keep_manifest(out, new)
    except OSError as error:
        raise UsageError(f"cannot write to {out} ({error.strerror}): give another out=") from None


def _earlier(out: Path) -> dict[str, list[str]]:
    if not (out / MANIFEST).exists():
        # A new clone has only hidden files.
        if out.exists() and any(not entry.name.startswith(".") for entry in out.iterdir()):
            raise UsageError(f"{out} holds files that no export wrote: give a new or empty out=")
        return {}
    try:
        manifest = msgspec.json.decode((out / MANIFEST).read_bytes(), type=_Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{out / MANIFEST} is damaged ({error}): give another out=") from None
    if manifest.format > _FORMAT:
        raise UsageError(f"{out} is from a newer autoresearch: upgrade, or give another out=")
    return manifest.files


def _require_own(out: Path, name: str, hashes: list[str], *, listed: bool) -> None:
    path = out / name
    if Path(os.path.realpath(path)) != out.resolve() / name or Path(name).is_absolute():
        raise UsageError(f"{path} is reached by a link, or lies outside {out}: give another out=")
    if path.exists() and not (path.is_file() and _hash(path.read_bytes()) in hashes):
        how = "was changed since it was exported" if listed else "is not an export's"
        raise UsageError(f"{path} {how}: move it away, or give another out=")


def _keep_manifest(out: Path, files: dict[str, list[str]]) -> None:
    _replace(out / MANIFEST, msgspec.json.format(msgspec.json.encode(_Manifest(_FORMAT, files))))


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
