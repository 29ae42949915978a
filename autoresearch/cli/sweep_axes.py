"""From a sweep's command line to Hydra's overrides, and from a job's back to a command line."""

import glob
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from autoresearch.cli import config, resume
from autoresearch.cli.arguments import Arguments, key_of, parse
from autoresearch.cli.launch import is_sweep, value_of
from autoresearch.errors import UsageError
from autoresearch.model import gguf_products
from autoresearch.store.sweep import Job

_LITERAL = ("start", "model", "task.path", "tokens")
"""Hydra never sees their values: it sweeps over their places in a list."""
KNOWN_BY_CONTENT = ("start", "task.path")
_PLACE = "place_of_"
_PLUGINS, _PRESETS = ("hydra/launcher", "hydra/sweeper"), "hydra/preset"
_LONGEST_NAME = 120


@dataclass(frozen=True)
class Axes:
    arguments: Arguments
    literals: dict[str, list[str]]
    stand_ins: list[str]
    """Let Hydra check the keys. Each job then makes these choices on the machine where it runs."""
    as_typed: dict[str, str]
    """Relative paths, by their absolute ones. Jobs keep their names when the whole tree moves."""

    @classmethod
    def of(cls, arguments: Arguments) -> Self:
        literals: dict[str, list[str]] = {}
        as_typed: dict[str, str] = {}
        for key, equals, value in (word.partition("=") for word in arguments.words):
            if equals and (key := key.strip()) in _LITERAL:
                values = [value] if key == "tokens" else _paths(key, value)
                literals.setdefault(key, []).extend(values)
                if key in KNOWN_BY_CONTENT and not os.path.isabs(os.path.expanduser(value)):
                    as_typed |= {v: os.path.relpath(v) for v in values if os.path.isabs(v)}
        stand_ins = [] if arguments.has("backend") else config.with_backend([])
        if arguments.command == "model":
            if "model" not in literals:
                raise UsageError("name the models, such as: -m model model=ORG/A model=ORG/B")
            stand_ins += [f"task={gguf_products.TASK}"] * (not arguments.has("task"))
            stand_ins += config.FOR_A_MODEL[1:]
        elif not arguments.has("task") and "replay" not in arguments.paths:
            raise UsageError(f"name the tasks: task={','.join(config.choices('task'))}")
        return cls(arguments, literals, stand_ins, as_typed)

    @property
    def overrides(self) -> list[str]:
        given = [each for each in self.arguments.overrides if key_of(each) not in _LITERAL]
        swept = {key_of(each) for each in given if is_sweep(each)}
        places = [
            f"+{_PLACE}{key.replace('.', '_')}=choice({','.join(map(str, range(len(values))))})"
            for key, values in self.literals.items()
        ]
        plugins = [value_of(each) for each in given if key_of(each) in _PLUGINS]
        presets = [name for name in plugins if name in config.choices(_PRESETS)]
        chosen = [f"+{_PRESETS}=[{','.join(presets)}]"] * bool(presets)
        return [*self.stand_ins, *(_deferred(each, swept) for each in given), *places, *chosen]

    def job(self, overrides: Sequence[str], number: int = 0) -> Job:
        own, literals = self._split(overrides)
        settings = {key_of(each): value_of(each) for each in own} | literals
        # What a resume may change stays out of the names, unless it tells the jobs apart.
        fixed = {key_of(each) for each in self.arguments.overrides if not is_sweep(each)}
        unnamed = {key for key in fixed if key.lstrip("~").partition(".")[0] in resume.CHANGEABLE}
        named = {
            key: self.as_typed.get(value, value)
            for key, value in settings.items()
            if key not in unnamed
        }
        return Job(_folder_name(named), number, settings)

    def arguments_of(self, overrides: Sequence[str], folder: Path) -> Arguments:
        own, literals = self._split(overrides)
        given = self.arguments
        paths = {key: str(path) for key, path in given.paths.items()} | literals
        words = [f"{key}={value}" for key, value in (paths | {"run": str(folder)}).items()]
        alone = parse([given.command, *words])
        alone.overrides[:0] = own
        alone.flags = [flag for flag in given.flags if flag not in ("-m", "--multirun")]
        alone.in_sweep = True
        return alone

    def _split(self, overrides: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """Hydra's overrides, and the literal values."""
        places = {f"{_PLACE}{key.replace('.', '_')}": key for key in self.literals}
        own, literals = [], {}
        for override in overrides:
            if key := places.get(key_of(override)):
                literals[key] = self.literals[key][int(value_of(override))]
            elif override not in self.stand_ins:
                own.append(override)
        return own, literals


def _deferred(override: str, swept: set[str]) -> str:
    """Hydra would look for a fixed key in a swept group before it has chosen from that group."""
    key, _, value = override.partition("=")
    if key_of(override).partition(".")[0] in swept and key_of(override) not in swept:
        return f"{key}=choice({value or repr('')})"
    return override


def _paths(key: str, text: str) -> list[str]:
    path = os.path.expanduser(text)
    if os.path.exists(path) or os.path.exists(path.rpartition(":")[0]):  # FILE.py:FUNCTION
        return [os.path.abspath(path)]
    if re.search(r"[*?[]", path):
        if not (found := glob.glob(path, recursive=True)):
            raise UsageError(f"{key}={text} matches no file: check the pattern")
        return sorted(map(os.path.abspath, found), key=_natural)
    if "," in text:
        repeated = " ".join(f"{key}={part}" for part in text.split(","))
        raise UsageError(f"{key}= is taken literally: to sweep over several, write {repeated}")
    return [text]  # A name on a hub, or else the job will say that it is missing.


def _natural(path: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))]


def _folder_name(settings: dict[str, str]) -> str:
    def joined(values: dict[str, str]) -> str:
        return ",".join(sorted(f"{key}={value}" for key, value in values.items()))

    name = joined(settings)
    files = {key: Path(settings[key]).name for key in _LITERAL if key in settings}
    safe = re.sub(r"[^\w.,=+-]", "_", joined(settings | files))
    safe = safe.encode()[:_LONGEST_NAME].decode(errors="ignore")
    if safe == name:
        return name
    return f"{safe}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"
