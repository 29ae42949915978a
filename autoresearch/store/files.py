"""Whole files of a run's folder."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from autoresearch.errors import UsageError

T = TypeVar("T")

TASK_SOURCE, TASK_DEFINITION = "custom-task.py", "custom-task.json"


@dataclass(frozen=True)
class Versioned:
    """What any release can read of a record, whatever else has changed."""

    format: int


def replace_file(path: Path, content: bytes) -> None:
    """Replace a file whole, or not at all. Several processes may do so at once."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def as_json(record: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record))


def read_json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is damaged ({error}): restore it") from None


def read_versioned(path: Path, kind: type[T], newest: int) -> T:
    if read_json(path, Versioned).format > newest:
        raise too_new(path.parent)
    return read_json(path, kind)


def too_new(folder: Path) -> UsageError:
    return UsageError(f"{folder} is from a newer autoresearch: upgrade to open it")
