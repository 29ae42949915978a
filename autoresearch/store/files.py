"""Whole files of a run's folder."""

import secrets
from pathlib import Path
from typing import TypeVar

import msgspec

from autoresearch.errors import UsageError

T = TypeVar("T")

TASK_SOURCE, TASK_DEFINITION = "custom-task.py", "custom-task.json"


def replace_file(path: Path, content: bytes) -> None:
    """Replace a file whole, or not at all. Several processes may do so at once."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is damaged ({error}): restore it") from None
