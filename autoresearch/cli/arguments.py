"""Splits a command line into what is ours and what is Hydra's."""

import difflib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from autoresearch.errors import UsageError, unknown
from autoresearch.keys import refuse_keys

# The paths and free text that each command takes. Hydra neither parses nor interpolates them.
_LITERAL = {
    "search": ("run", "start", "replay", "library"),
    "check": ("kernel",),
    "brief": ("run",),
    "submit": ("run", "kernel", "start", "note", "library"),
    "export": ("run", "checkout", "out"),
    "model": ("model", "run", "library"),
    "library": ("library",),
    "report": ("run",),
    "doctor": (),
    "list": ("kernel",),
}
STORED_PATHS = ("llm.templates", "backend.ggml", "task.path")
_FROM_A_FILE = ("custom", "kernelbench")
"""Tasks whose keys depend on the user's file, so that Hydra cannot know them."""
_FOR_AGENTS = ("brief", "submit")
_SWITCHES = ("-m", "--multirun", "--resolve")
CONFIG_DIR = ("--config-dir", "-cd")
_VALUED = ("--cfg", "-c", *CONFIG_DIR, "--package", "-p")


@dataclass
class Arguments:
    command: str = "search"
    paths: dict[str, Path] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    note: str = ""
    json: bool = False
    shape: str | None = None
    """Which of a run's shapes, counted from 1."""
    model: str | None = None
    """As it was typed, since it need not be a path."""
    tokens: str | None = None
    plan: bool = False
    words: list[str] = field(default_factory=list)
    """As they were typed."""
    in_sweep: bool = False
    """Whether this is one job of a sweep."""
    on_device: Callable[[str], None] | None = None
    """Is told which of the machine's devices the search was given."""

    @property
    def sweep(self) -> bool:
        return "-m" in self.flags or "--multirun" in self.flags

    @property
    def shows_config(self) -> bool:
        return "-c" in self.flags or "--cfg" in self.flags

    def has(self, key: str) -> bool:
        return any(key_of(override) == key for override in self.overrides)

    def place(self, labels: list[str]) -> int:
        """Of the chosen shape, in the run's list of them."""
        numbers = [str(number) for number in range(1, len(labels) + 1)]
        if self.shape is None and len(labels) == 1:
            return 0
        if self.shape not in numbers:
            listed = "; ".join(map("shape={} is {}".format, numbers, labels))
            raise UsageError(f"say which of the run's shapes: {listed}")
        return numbers.index(self.shape)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def uninterpolated(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def literal(text: str) -> str:
    """An override's value that Hydra will neither split nor interpolate."""
    text = uninterpolated(text)
    return "'" + re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + ("\\'" if m[2] else ""), text) + "'"


def to_override(key: str, value: str) -> str:
    if key.lstrip("+").startswith("llm."):
        refuse_keys(key.lstrip("+"), value)
    if key in ("task", "backend"):
        value = value.lower()
    elif key in STORED_PATHS and value != "null":  # A resume may come from another folder.
        if not value:
            raise UsageError(f"{key}= needs a path")
        value = literal(os.path.abspath(os.path.expanduser(value)))
    elif key.startswith("task.") and value.count("[") > value.count("]") and "," in value:
        raise UsageError(f"{key}={value} lacks its `]`: put a list that has spaces in quotes")
    elif key == "model.phases" and "," in value and "[" not in value:
        value = f"[{value}]"
    # Hydra would want to know these keys.
    free_form = "++" * key.startswith(("llm.extra", "task.shapes", "model.inputs"))
    return f"{free_form}{key}={value}"


def with_custom_keys(overrides: list[str]) -> list[str]:
    if not any(f"task={name}" in overrides for name in _FROM_A_FILE):
        return overrides
    return ["++" * each.startswith("task.") + each for each in overrides]


def _is_mistyped_task(key: str) -> bool:
    """Hydra would never see it, since a command asks for its task first."""
    if key == "task" or not key.isalpha():
        return False
    return bool(difflib.get_close_matches(key.lower(), ["task"], cutoff=0.75))


def parse(words: list[str]) -> Arguments:
    parsed = Arguments(words=list(words))
    remaining = iter(words)
    for word in remaining:
        key, equals, value = word.partition("=")
        key = key.strip()
        if key in _VALUED:
            value = value if equals else next(remaining, "")
            parsed.flags += [key, os.path.expanduser(value) if key in CONFIG_DIR else value]
        elif word in _SWITCHES:
            parsed.flags.append(word)
        elif word == "--json":
            parsed.json = True
        elif word == "--plan":
            parsed.plan = True
        elif key == "tokens" and equals:
            parsed.tokens = value.strip()
        elif key == "note" and equals:
            parsed.note = value
        elif key == "shape" and equals:
            parsed.shape = value.strip()
        elif word.startswith("-"):
            raise UsageError(f"unknown flag {key!r}: settings are written key=value; see --help")
        elif any(key in keys for keys in _LITERAL.values()) and equals:
            if not value:
                raise UsageError(f"{key}= needs a path")
            path = Path(os.path.expanduser(value))
            # `Path` drops the dot, which alone tells the folder ./off from the word.
            is_folder = key == "library" and os.sep in value
            parsed.paths[key] = path.absolute() if is_folder else path
            parsed.model = value if key == "model" else parsed.model
        elif key.lstrip("+") in ("hydra.mode", "hydra.run.dir", "hydra.sweep.dir"):
            raise UsageError(f"{key} is not used here: give -m to sweep, and run= for the folder")
        elif equals and _is_mistyped_task(key):
            raise UsageError(f"unknown key {key!r}: did you mean 'task'?")
        elif equals:
            parsed.overrides.append(to_override(key, value.strip()))
        elif parsed.command == "search" and word.lower() in _LITERAL:
            parsed.command = word.lower()
        else:
            mistake = unknown("command", word, set(_LITERAL) - {"search"})
            raise UsageError(f"{mistake}; settings are written key=value, such as task=gemm")
    for key in {*parsed.paths, *["note"] * bool(parsed.note)} - {*_LITERAL[parsed.command]}:
        owner = next(command for command, keys in _LITERAL.items() if key in keys)
        raise UsageError(f"{key}= belongs to {owner}, not to {parsed.command}; see --help")
    if parsed.command not in _FOR_AGENTS:
        owners = " and ".join(_FOR_AGENTS)
        if parsed.json:
            raise UsageError(f"--json belongs to {owners}; a run has summary.json")
        if parsed.shape is not None:
            raise UsageError(f"shape= belongs to {owners}; a search takes task.shapes")
    if parsed.command != "model" and (parsed.plan or parsed.tokens is not None):
        raise UsageError("--plan and tokens= belong to model, as in: model model=FILE.gguf --plan")
    if parsed.shows_config and "--resolve" not in parsed.flags:
        parsed.flags.append("--resolve")
    if parsed.sweep and (parsed.plan or parsed.command not in ("search", "model")):
        refused = "--plan" if parsed.plan else parsed.command
        raise UsageError(f"-m sweeps searches and models, not {refused}")
    if parsed.sweep and parsed.shows_config:
        raise UsageError("--cfg shows one job: leave out -m, and give one value for each key")
    for key in () if parsed.sweep else map(key_of, parsed.overrides):
        if re.match(r"hydra[./](launcher|sweeper)", key):
            raise UsageError(f"{key} belongs to a sweep: add -m")
    parsed.overrides = with_custom_keys(parsed.overrides)
    return parsed
