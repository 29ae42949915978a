"""Chooses the command, and turns its ending into an exit status."""

import importlib
import shlex
import signal
import sys
from pathlib import Path

from autoresearch import __version__
from autoresearch.cli.arguments import parse
from autoresearch.errors import UsageError
from autoresearch.store.sweep import holds_sweep, stored_command
from autoresearch.text import printable

_MODULES = {"list": "listing"}
_INTERRUPTED = 130


def main(words: list[str]) -> int:
    words = [word.removesuffix("\r") for word in words if word != "\r"]  # A script with CRLF.
    if not words or {"-h", "--help", "help"} & set(words):
        print(Path(__file__).with_name("help.txt").read_text(encoding="utf-8"), end="")
        return 0
    if "--version" in words:
        print(f"autoresearch {__version__}")
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A scheduler's way of saying Ctrl-C.
    try:
        arguments = parse(words)
        if not arguments.sweep and arguments.command in ("search", "model", "submit", "brief"):
            _refuse_a_sweep(arguments.paths.get("run"))
        # Imported only now, so that help and typos are quick.
        from autoresearch.cli.config_dir import use_config_dir

        use_config_dir(arguments.flags)
        name = "sweep" if arguments.sweep else _MODULES.get(arguments.command, arguments.command)
        status: int = getattr(importlib.import_module(f"autoresearch.cli.{name}"), name)(arguments)
    except UsageError as error:
        print(f"error: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def _refuse_a_sweep(folder: Path | None) -> None:
    if folder and holds_sweep(folder):
        raise UsageError(
            f"{folder} is a sweep: name one of its jobs' folders, or go on with all of them by "
            f"python -m autoresearch {shlex.join(stored_command(folder))}"
        )
