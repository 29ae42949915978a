"""The commands on a report's page, made from what the folder stores."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from autoresearch import catalogue, shipped
from autoresearch.cli import resume, shapes
from autoresearch.cli.arguments import STORED_PATHS, literal
from autoresearch.errors import UsageError
from autoresearch.store.files import TASK_SOURCE
from autoresearch.store.folder import RunFolder, stored_inventory
from autoresearch.store.sweep import Sweep

_GROUPS = (*resume.CHOSEN, *resume.CHANGEABLE, "judge", "model")
_OF_A_FILE = ("task.dtype=", "task.strict=")
_PLAIN = re.compile(r"[A-Za-z][\w./:+-]*", re.ASCII)
_KEY = re.compile(r"[^\W\d_]\w*")
_NOT_TEXT = ("true", "false", "null", "inf", "nan")
_REBUILD = "To write this page again"


def of_run(folder: RunFolder) -> dict[str, str]:
    """By their purpose."""
    run, commands = _where("run", folder.path), {}
    if stored := resume.stored_config(folder.path):
        commands["To repeat it in a new folder"] = _command(*_search(folder, stored))
        if (folder.path / "requests").is_dir() and "model" not in stored:
            replay = _command(_where("replay", folder.path))
            commands["To play its replies again, with no model"] = replay
        commands["To go on with it: add a larger budget, if that is spent"] = _command(run)
    return commands | {_REBUILD: _command("report", run)}


def of_sweep(sweep: Sweep) -> dict[str, str]:
    run = _where("run", sweep.path)
    words = [word for word in sweep.command if word.partition("=")[0].strip() != "run"]
    return {
        "To repeat it in a new folder": _command(*words),
        "To go on with it": _command(*words, run),
        _REBUILD: _command("report", run),
    }


def _command(*words: str) -> str:
    return shlex.join(["python", "-m", "autoresearch", *words])


def _where(key: str, path: Path) -> str:
    return f"{key}={os.path.abspath(path)}"


def _search(folder: RunFolder, stored: Mapping[str, Any]) -> list[str]:
    if "path" in stored.get("task", {}):  # The user's own file may have changed since.
        copy = os.path.abspath(folder.path / TASK_SOURCE)
        stored = {**stored, "task": stored["task"] | {"path": copy}}
    # The library now holds this run's winner, from which a repeat would start.
    words, afresh = list(_settings(stored)), ["library=off"] * (not folder.recalled)
    if isinstance(model := stored.get("model"), dict):
        return ["model", f"model={model.get('source')}", *words, *afresh]
    if inventory := stored_inventory(folder.path):
        words = [w for w in words if not w.startswith("task") or w.startswith(_OF_A_FILE)]
        tokens = ",".join(map(str, inventory.tokens))
        return ["model", f"model={inventory.source}", f"tokens={tokens}", *words, *afresh]
    starts = list(folder.starting_names)
    if len(starts) == 1 and starts != _shipped_hashes(stored):
        return [*words, _where("start", folder.source_path(starts[0]))]
    return words + afresh


def _shipped_hashes(stored: Mapping[str, Any]) -> list[str]:
    try:
        backend = shipped.backend(stored["backend"]["name"])
    except UsageError:  # Someone's own, which is not imported on a folder's word.
        return []
    task = stored["task"]["name"]
    known = task in shipped.names("task")
    return [kernel.hash for kernel in catalogue.shipped_kernels(backend, task)] if known else []


def _settings(stored: Mapping[str, Any]) -> Iterator[str]:
    """Those that are not the defaults. A `_target_` is never among them."""
    for group, values in stored.items():
        if group == "seed":
            yield f"seed={_value(values)}"
        if not isinstance(values, dict) or group not in _GROUPS:
            continue
        name = values["name"] if group in resume.CHOSEN else "default"
        if group in resume.CHOSEN:
            yield f"{group}={_value(name)}"
        keys = filter(_KEY.fullmatch, map(str, values))
        defaults = _defaults(group, name) or dict.fromkeys(keys)
        for key, usual in defaults.items():
            if key not in ("name", "_target_") and (value := values.get(key, usual)) != usual:
                is_path = f"{group}.{key}" in STORED_PATHS and isinstance(value, str)
                yield f"{group}.{key}={value if is_path else _value(value)}"


def _defaults(group: str, name: str) -> dict[str, Any]:
    """None of a task that comes from the user's file, or of an option that is not installed."""
    if (file := shipped.files(group).get(name)) is None:
        return {}
    defaults: dict[str, Any] = yaml.safe_load(file.read_bytes())
    return defaults | {shapes.SHAPES: None} if group == "task" else defaults


def _value(value: object) -> str:
    """In Hydra's grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(_value, value))}]"
    if isinstance(value, dict):
        keys = (re.sub(r"([\\()\[\]{}:=, \t])", r"\\\1", str(key)) for key in value)
        return "{" + ",".join(map("{}:{}".format, keys, map(_value, value.values()))) + "}"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if not isinstance(value, str) or shapes.followed(value):
        return str(value)
    return value if _PLAIN.fullmatch(value) and value.lower() not in _NOT_TEXT else literal(value)
