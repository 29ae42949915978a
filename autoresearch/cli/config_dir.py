"""Hydra's `--config-dir`, which may also hold a backend that every command must know."""

import re
from pathlib import Path

from autoresearch import plugins
from autoresearch.cli import config
from autoresearch.cli.arguments import CONFIG_DIR, key_of
from autoresearch.errors import UsageError

_SUFFIX = ".yaml"
_HEADER = re.compile(r"(\s*#\s*@.*)*")
"""Hydra reads no further than this for a `# @package` line."""
_PACKAGE = re.compile(r"^[\ufeff \t]*#\s*@package\b", re.MULTILINE)


def use_config_dir(flags: list[str]) -> list[str]:
    """Returns the other flags."""
    folders, others = _split(flags)
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(
                f"{CONFIG_DIR[0]} {folder} is not a folder: name the one that holds your YAML"
            )
        plugins.use_config_dir(folder.resolve())
        config.choices.cache_clear()
    return others


def with_own_options(flags: list[str], overrides: list[str]) -> list[str]:
    """Spells the user's options as their files are named. Raises for one that Hydra misreads."""
    folders, spelled = _split(flags)[0], []
    for override in overrides:
        key, equals, value = override.partition("=")
        if equals and (group := key_of(override)).isidentifier():
            files = [file for folder in folders for file in sorted(folder.glob(f"{group}/*"))]
            value = ",".join(_option(group, name, files) for name in value.split(","))
        spelled.append(f"{key}{equals}{value}")
    return spelled


def _split(flags: list[str]) -> tuple[list[Path], list[str]]:
    folders, others, remaining = [], [], iter(flags)
    for flag in remaining:
        if flag in CONFIG_DIR:
            folders.append(Path(next(remaining)))
        else:
            others.append(flag)
    return folders, others


def _option(group: str, name: str, files: list[Path]) -> str:
    alike = [file for file in files if file.stem.lower() == name.lower() and file.is_file()]
    if not alike:
        return name
    file = min(alike, key=lambda each: (each.suffix != _SUFFIX, each.stem != name))
    if name in config.choices(group) and file.name != f"{name}{_SUFFIX}":
        return name  # Ours is meant.
    if file.suffix != _SUFFIX:
        raise UsageError(f"{file} is not read: its name must end in {_SUFFIX}")
    try:
        text = file.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8: save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    if _PACKAGE.search(_HEADER.sub("", text, count=1)):
        mend = "save it as UTF-8 without BOM" if text[0] == "\ufeff" else "make it the first line"
        raise UsageError(f"Hydra cannot see the `# @package` line of {file}: {mend}")
    return file.stem
