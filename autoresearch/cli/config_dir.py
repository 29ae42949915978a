"""Hydra's `--config-dir`, which may also hold a backend that every command must know."""

from pathlib import Path

from autoresearch import plugins
from autoresearch.cli import config
from autoresearch.errors import UsageError


def use_config_dir(flags: list[str]) -> list[str]:
    """Returns the other flags."""
    others, remaining = [], iter(flags)
    for flag in remaining:
        if flag not in ("--config-dir", "-cd"):
            others.append(flag)
        elif (folder := Path(next(remaining)).expanduser()).is_dir():
            plugins.use_config_dir(folder.resolve())
            config.choices.cache_clear()
        else:
            raise UsageError(f"{flag} {folder} is not a folder: name the one that holds your YAML")
    return others
