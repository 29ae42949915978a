"""An append-only file of JSON lines that survives being cut off at any byte."""

import os
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from autoresearch.errors import UsageError

T = TypeVar("T")


class Journal(Generic[T]):
    def __init__(self, path: Path, kind: type[T]) -> None:
        """Read the records. An unfinished last line is dropped at the next `append`."""
        self._path = path
        self._end = 0
        self._unterminated = False
        self.records: list[T] = []
        lines = path.read_bytes().split(b"\n") if path.exists() else []
        for number, line in enumerate(lines, start=1):
            last = number == len(lines)
            try:
                if line.strip():
                    self.records.append(msgspec.json.decode(line, type=kind))
                    self._unterminated = last
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                if last:
                    break
                raise UsageError(
                    f"{path}, line {number}, is damaged ({error}): mend or remove that line"
                ) from None
            self._end += len(line) + (not last)

    def append(self, record: T) -> None:
        line = b"\n" * self._unterminated + msgspec.json.encode(record) + b"\n"
        with self._path.open("ab") as file:
            file.truncate(self._end)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._end += len(line)
        self._unterminated = False
        self.records.append(record)
