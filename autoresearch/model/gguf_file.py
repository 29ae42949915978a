"""The tables at the head of a GGUF file, or of a split one's parts.

The types and their sizes are the `gguf` package's. Its reader is not used: that makes arrays for
every word of the vocabulary, which takes seconds, and gives up at a type that it does not know.
"""

import hashlib
import math
import mmap
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autoresearch.errors import UsageError

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")
_MOST_AXES, _ALIGNMENT = 4, 32
# Real ones are a few MB. Without a bound, a damaged count would walk through all the weights.
_LONGEST_HEAD, _LONGEST_TEXT = 1 << 28, 100
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


@dataclass(frozen=True)
class Tensor:
    name: str
    """Safe to show on one line."""
    type: str
    block: int | None
    """The weights that are stored together: 1 if unquantised, None if the type is unknown."""
    axes: tuple[int, ...]
    """In ggml's order, which starts with a row's length; with no ones at the end."""
    path: Path
    offset: int
    bytes: int


@dataclass(frozen=True)
class Contents:
    paths: list[Path]
    metadata: dict[str, Any]
    """Without the arrays."""
    tensors: list[Tensor]

    def fingerprint(self) -> str:
        """Of the table and a little of the weights, however they are split."""
        tensors = sorted(self.tensors, key=lambda tensor: tensor.name)
        digest = hashlib.sha256(repr([(t.name, t.type, t.axes) for t in tensors]).encode())
        for tensor in tensors[:: 1 + len(tensors) // _SAMPLES]:
            with tensor.path.open("rb") as file:
                file.seek(tensor.offset)
                digest.update(file.read(min(tensor.bytes, _SAMPLE_BYTES)))
        return digest.hexdigest()[:16]


def is_gguf(path: Path) -> bool:
    return _start(path).startswith(_MAGIC)


def likely_cause(path: Path) -> str:
    """Of a file's not being GGUF: a remark in brackets, or nothing."""
    start = _start(path)
    if start.startswith(b"version https://git-lfs"):
        return " (it is a Git LFS pointer, and `git lfs pull` fetches the model)"
    if not any(start):
        return " (it starts with zeros, as an unfinished one does)" if start else " (it is empty)"
    return ""


def read(path: Path) -> Contents:
    """The whole model, given any of its parts."""
    path = Path(os.path.abspath(path))  # Not resolved: a link's name tells the other parts.
    if re.search("[\ud800-\udfff]", str(path)):
        raise UsageError(f"the path {path} is not UTF-8: rename it, or link to it")
    given = _read_part(path)
    count = given.metadata.get("split.count")
    parts = list(_parts(given, count)) if isinstance(count, int) and count > 1 else [given]
    tensors = [tensor for part in parts for tensor in part.tensors]
    if (listed := parts[0].metadata.get("split.tensors.count") or len(tensors)) != len(tensors):
        raise UsageError(
            f"the parts of {path} hold {len(tensors)} tensors, and should hold {listed}: fetch "
            "them again, all from one source"
        )
    return Contents([part.paths[0] for part in parts], parts[0].metadata, tensors)


def _parts(given: Contents, count: int) -> Iterator[Contents]:
    path = given.paths[0]
    named = _PART.fullmatch(path.name)
    if not named or int(named[3]) != count or not 0 < int(named[2]) <= count:
        raise UsageError(
            f"{path} is one of {count} parts, and its name does not tell the others: name them "
            f"NAME-00001-of-{count:05}.gguf and so on"
        )
    for place in range(count):
        other = path.with_name(f"{named[1]}-{place + 1:05}-of-{count:05}.gguf")
        if not os.path.isfile(other):
            raise UsageError(f"part {place + 1} of {count} is missing: there is no file {other}")
        part = given if other == path else _read_part(other)
        if (part.metadata.get("split.no"), part.metadata.get("split.count")) != (place, count):
            raise UsageError(f"{other} is not part {place + 1} of {count}: fetch it again")
        yield part


def _start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(32)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _read_part(path: Path) -> Contents:
    if not is_gguf(path):
        raise UsageError(f"{path} is not a GGUF file{likely_cause(path)}: fetch it again")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        head = _Head(path, data)
        try:
            return head.contents()
        except RecursionError:
            raise head.damaged("its arrays nest without end") from None


class _Head:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, len(_MAGIC)
        self._end = len(data)

    def damaged(self, fault: str) -> UsageError:
        return UsageError(f"{self._path} is damaged ({fault}): fetch or convert it again")

    def contents(self) -> Contents:
        version = self._number("I")
        if version and not version & 0xFFFF:
            raise UsageError(
                f"{self._path} is big-endian, and the kernels read little-endian blocks: use the "
                "usual build of the model"
            )
        if version not in _VERSIONS:
            raise UsageError(
                f"{self._path} is GGUF version {version}, and only 2 and 3 can be read: convert "
                "the model again"
            )
        tensors, keys = self._count(), self._count()
        metadata = {self._text(): self._value(self._number("I")) for _ in range(keys)}
        table = [self._entry() for _ in range(tensors)]
        alignment = metadata.get("general.alignment", _ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self.damaged("its alignment is not a power of two")
        start = self._at + -self._at % alignment
        return Contents([self._path], metadata, self._placed(table, start))

    def _placed(
        self, table: list[tuple[str, tuple[int, ...], int, int]], base: int
    ) -> list[Tensor]:
        import gguf  # Only this command needs it.

        size, tensors = len(self._data), []
        starts = sorted({base + offset for *_, offset in table})
        ends = dict(zip(starts, [*starts[1:], size], strict=False))
        known = {kind.value: (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
        for name, axes, number, offset in table:
            start = base + offset
            kind, block, block_bytes = known.get(number, (f"number {number}", None, 0))
            if block and axes[0] % block:
                raise self.damaged(f"the rows of {name} are not whole blocks of {kind}")
            length = math.prod(axes) // block * block_bytes if block else ends[start] - start
            tensors.append(Tensor(name, kind, block, axes, self._path, start, max(length, 0)))
        if (needed := max((t.offset + t.bytes for t in tensors), default=0)) > size:
            raise UsageError(
                f"{self._path} is truncated: it has {size:,} bytes, and its tensors need "
                f"{needed:,}; fetch it again"
            )
        return tensors

    def _entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name, rank = self._text(), self._number("I")
        if rank > _MOST_AXES:
            raise self.damaged(f"{name} has {rank} axes")
        axes = [self._number("Q") for _ in range(rank)] or [1]
        while axes[1:] and axes[-1] == 1:
            axes.pop()
        return name, tuple(axes), self._number("I"), self._number("Q")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._text()
        if kind != _ARRAY:
            return self._number(self._code(kind))
        kind, count = self._number("I"), self._count()
        if kind == _STRING:
            for _ in range(count):
                self._skip(_LENGTH.unpack_from(self._data, self._skip(_LENGTH.size))[0])
        elif kind == _ARRAY:
            for _ in range(count):
                self._value(_ARRAY)
        else:
            self._skip(count * struct.calcsize(self._code(kind)))
        return None

    def _code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"a value has the unknown type {kind}")
        return _SCALARS[kind]

    def _text(self) -> str:
        start = self._skip(self._number("Q"))
        raw = self._data[start : min(self._at, start + _LONGEST_TEXT)]
        text = raw.decode(errors="backslashreplace")
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)

    def _count(self) -> int:
        count: int = self._number("Q")
        self._at = self._skip(count)  # Each takes a byte at least, so an absurd one fails now.
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self._data, self._skip(struct.calcsize(code)))[0]

    def _skip(self, length: int) -> int:
        """Returns where it was."""
        start, self._at = self._at, self._at + length
        if self._at > _LONGEST_HEAD:
            raise self.damaged("a length in its header is absurd")
        if self._at > self._end:
            raise UsageError(f"{self._path} is truncated inside its header: fetch it again")
        return start
