"""A run goes on with its stored configuration. Only its budget and its search may change."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import yaml

from autoresearch.cli import config
from autoresearch.errors import UsageError
from autoresearch.store.folder import CONFIG, holds_run

CHANGEABLE = ("budget", "search")
_CHOSEN = ("task", "backend")


def to_store(values: dict[str, Any], settings: config.Settings) -> str:
    """Classes are left out, so that they can move between releases."""
    stored = copy.deepcopy(values)
    for group in _CHOSEN:
        fields = dataclasses.asdict(getattr(settings, group))
        stored[group] = {"name": values[group]["name"]} | fields
    return yaml.safe_dump(stored, sort_keys=False, allow_unicode=True)


def stored_config(folder: Path) -> dict[str, Any] | None:
    path = folder / CONFIG
    if not holds_run(folder) or not path.is_file():
        return None
    try:
        stored: dict[str, Any] = yaml.safe_load(path.read_bytes())
        for group in _CHOSEN:
            stored[group]["name"] = str(stored[group]["name"])
    except (yaml.YAMLError, OSError, TypeError, KeyError) as error:
        raise UsageError(f"{path} cannot be read ({error}): mend it, or give a new run=") from None
    return stored


def _require_same_choice(folder: Path, stored: dict[str, Any], group: str, name: str) -> None:
    if name != stored[group]["name"]:
        raise UsageError(
            f"{folder} is a run of {group}={stored[group]['name']}, not {name}: give a new run="
        )


def resumed(folder: Path, composed: dict[str, Any], overrides: list[str]) -> dict[str, Any]:
    """The configuration to run with: the stored one, if any, changed as the overrides allow."""
    if (stored := stored_config(folder)) is None:
        return composed
    for group in _CHOSEN:
        _require_same_choice(folder, stored, group, composed[group]["name"])
    # Keys that a later release has added keep their defaults.
    values = composed | stored
    for group, keys in stored.items():
        if isinstance(keys, dict) and isinstance(composed.get(group), dict):
            values[group] = composed[group] | keys
    before = config.build(values)
    for override in overrides:
        group, _, key = override.partition("=")[0].lstrip("+~").partition(".")
        if group not in composed or (group in _CHOSEN and not key):
            continue
        values[group] = values[group] | {key: composed[group].get(key)} if key else composed[group]
        changed = getattr(config.build(values), group) != getattr(before, group)
        if changed and group not in CHANGEABLE:
            was = stored.get(group, {}).get(key) if key else stored.get(group)
            raise UsageError(
                f"{folder} was run with {override.partition('=')[0]}={was}, and only budget and "
                "search may change: give a new run="
            )
    return values
