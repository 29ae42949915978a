"""A run goes on with its stored configuration. Only `budget`, `llm` and `search` may change."""

import copy
import dataclasses
import os
from pathlib import Path
from typing import Any

import yaml

from autoresearch.cli import config, custom, shapes
from autoresearch.cli.arguments import Arguments, key_of, to_override, with_custom_keys
from autoresearch.errors import UsageError
from autoresearch.model.scenario import Scenario
from autoresearch.settings import OF_A_MODEL, OF_A_SERVER
from autoresearch.store.files import TASK_SOURCE
from autoresearch.store.folder import CONFIG, holds_run

CHANGEABLE = ("budget", "llm", "search")
CHOSEN = ("task", "backend")


def _chosen(values: dict[str, Any]) -> tuple[str, ...]:
    """A whole model has no task of its own."""
    return CHOSEN[1:] if "model" in values else CHOSEN


def to_store(values: dict[str, Any], settings: config.Settings) -> str:
    """Classes are left out, so that they can move between releases."""
    stored = copy.deepcopy(values)
    for group in _chosen(values):
        fields = dataclasses.asdict(getattr(settings, group))
        stored[group] = {"name": values[group]["name"]} | fields
    if custom.is_custom(task := values.get("task", {})):
        chosen = {
            k: v for k, v in task.items() if k not in ("_target_", shapes.SHAPES, custom.KEPT)
        }
        stored["task"] = chosen | stored["task"]
    if shapes.is_list(values.get("task", {})):
        listed = (*settings.task.size_names, shapes.SHAPES)
        stored["task"] |= {key: values["task"][key] for key in listed if key in values["task"]}
    return yaml.safe_dump(stored, sort_keys=False, allow_unicode=True)


def stored_config(folder: Path) -> dict[str, Any] | None:
    path = folder / CONFIG
    if not holds_run(folder) or not path.is_file():
        return None
    try:
        stored: dict[str, Any] = yaml.safe_load(path.read_bytes())
        for group in _chosen(stored):
            stored[group]["name"] = str(stored[group]["name"])
    except (yaml.YAMLError, OSError, TypeError, KeyError) as error:
        raise UsageError(f"{path} cannot be read ({error}): mend it, or give a new run=") from None
    return stored


def with_stored_choices(folder: Path | None, arguments: Arguments) -> list[str]:
    """The overrides, with the run's own task and backend, or else the machine's best backend."""
    overrides = list(arguments.overrides)
    if folder and (stored := stored_config(folder)):
        if arguments.shows_config:
            raise UsageError(f"a run keeps its own configuration: read {folder / CONFIG}")
        if "model" in stored and any(key_of(o).startswith("task") for o in overrides):
            raise UsageError(f"{folder} is a run of a whole model, not of a task: give a new run=")
        missing = [group for group in _chosen(stored) if not arguments.has(group)]
        overrides[:0] = [f"{group}={stored[group]['name']}" for group in missing]
        overrides[:0] = config.FOR_A_MODEL if "model" in stored else ()
    elif not arguments.has("task"):
        where = f"{folder} holds no run to go on with, so " if folder else ""
        names = "|".join([*config.choices("task"), "custom", "kernelbench"])
        raise UsageError(f"{where}name a task: task={names}")
    return config.with_backend(with_custom_keys(overrides))


def of_replay(original: Path, arguments: Arguments) -> list[str]:
    """Overrides that give a replay its original's task and backend, unless it names its own."""
    if (stored := stored_config(original)) is None:
        raise UsageError(f"replay={original} holds no run")
    if "model" in stored:
        raise UsageError(f"replay={original} is a run of a whole model, which cannot be replayed")
    for override in arguments.overrides:
        if (group := key_of(override)) in CHOSEN:
            _require_same_choice(original, stored, group, override.partition("=")[2])
    chosen = [f"{group}={stored[group]['name']}" for group in CHOSEN if not arguments.has(group)]
    keys = {f"task.{key}": value for key, value in stored["task"].items() if key != "name"}
    if "task.path" in keys:
        keys["task.path"] = str(original / TASK_SOURCE)
    left = {key: value for key, value in keys.items() if not arguments.has(key)}
    given = [to_override(key, shapes.as_override(value)) for key, value in left.items()]
    return with_custom_keys(chosen + given)


def _require_same_choice(folder: Path, stored: dict[str, Any], group: str, name: str) -> None:
    if name != stored[group]["name"]:
        raise UsageError(
            f"{folder} is a run of {group}={stored[group]['name']}, not {name}: give a new run="
        )


def _changed(stored: dict[str, Any], key: str, given: dict[str, Any]) -> dict[str, Any]:
    """A group's values, with `key` as given."""
    old, new = stored.get(key), given.get(key)
    if isinstance(old, dict) and isinstance(new, dict) and key != shapes.SHAPES:
        new = old | new
    forgotten: tuple[str, ...] = ()
    if key == "model" and old not in (new, None):
        same_provider = isinstance(old, str) and old.partition("/")[0] == str(new).partition("/")[0]
        forgotten = OF_A_MODEL if same_provider else OF_A_MODEL + OF_A_SERVER
    return stored | {name: given.get(name) for name in forgotten} | {key: new}


def _source(folder: Path, stored: dict[str, Any], given: dict[str, Any]) -> str:
    """A model may have moved, but not be changed for another."""
    old = str(stored.get("source"))
    new: str = given.get("source", old)
    file, _ = Scenario(old).factory or (old, "")
    if new != old and (os.path.exists(file) or not os.path.isabs(file)):
        raise UsageError(f"{folder} is a run of model={old}: give a new run=")
    return new


def resumed(folder: Path, composed: dict[str, Any], overrides: list[str]) -> dict[str, Any]:
    """The configuration to run with: the stored one, if any, changed as the overrides allow."""
    if (stored := stored_config(folder)) is None:
        return composed
    if ("model" in stored) != ("model" in composed):
        raise UsageError(f"{folder} holds another kind of run: give a new run=")
    for group in _chosen(stored):
        _require_same_choice(folder, stored, group, composed[group]["name"])
    # Keys that a later release has added keep their defaults.
    values = composed | stored
    for group, keys in stored.items():
        if isinstance(keys, dict) and isinstance(composed.get(group), dict):
            values[group] = composed[group] | keys
    if "model" in stored:
        values["model"]["source"] = _source(folder, stored["model"], composed["model"])
    else:
        values["task"][shapes.SHAPES] = stored["task"].get(shapes.SHAPES)
    if custom.is_custom(composed.get("task", {})):
        values["task"] |= {"_target_": composed["task"]["_target_"], custom.KEPT: str(folder)}
        custom.require_same(folder, composed["task"], stored["task"])
    unchanged, before = dict(values), config.build(values)
    for override in overrides:
        group, key, *_ = f"{key_of(override).lstrip('~')}.".split(".")
        if group not in composed or (group in (*CHOSEN, "model") and not key):
            continue
        values[group] = _changed(values[group], key, composed[group]) if key else composed[group]
        if group in CHANGEABLE:
            continue
        alone = unchanged | {group: values[group]}
        if config.build(alone) != before:
            was = stored.get(group, {}).get(key) if key else stored.get(group)
            raise UsageError(
                f"{folder} was run with {key_of(override)}={shapes.as_override(was)}, and only "
                "budget, llm and search may change: give a new run="
            )
    return values
