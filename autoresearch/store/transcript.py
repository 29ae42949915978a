"""Every request to a model, with its prompt and reply, in a run's `requests/`."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from autoresearch.errors import UsageError
from autoresearch.rewrite import Request
from autoresearch.store.files import read_json, replace_file


class Transcript:
    def __init__(self, path: Path) -> None:
        self._path = path

    def __iter__(self) -> Iterator[Request]:
        """Read from disk, oldest first: a night's requests are not kept in memory."""
        paths = sorted(self._path.glob("[0-9]*.json"), key=lambda path: (len(path.name), path))
        return (read_json(path, Request) for path in paths)

    def write(
        self, request: Request, *, prompt: str | None = None, reply: str | None = None
    ) -> None:
        for kind, text in (("prompt.md", prompt), ("reply.md", reply)):
            if text is not None:
                replace_file(self._file(request, kind), text.encode(errors="replace"))
        replace_file(self._file(request, "json"), msgspec.json.encode(request) + b"\n")

    def prompt(self, request: Request) -> str:
        return self._read(self._file(request, "prompt.md"))

    def reply(self, request: Request) -> str:
        return self._read(self._file(request, "reply.md"))

    def _file(self, request: Request, kind: str) -> Path:
        return self._path / f"{request.number:05}.{kind}"

    def _read(self, path: Path) -> str:
        try:
            return path.read_text(encoding="utf-8", errors="replace")
        except OSError as error:
            raise UsageError(f"cannot read {path} ({error.strerror}): restore it") from None
