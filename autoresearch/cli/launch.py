"""Runs a function under Hydra, and turns Hydra's errors into one line each."""

import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from autoresearch import plugins
from autoresearch.cli import config
from autoresearch.cli.config_dir import use_config_dir, with_own_options
from autoresearch.errors import UsageError, unknown

Job = Callable[[dict[str, Any], list[str]], object]
"""Takes the resolved configuration and the job's overrides."""


_EXTRAS = {
    "hydra/launcher/joblib": "joblib",
    "hydra/launcher/submitit_local": "submitit",
    "hydra/launcher/submitit_slurm": "submitit",
    "hydra/sweeper/optuna": "optuna",
}
# Hydra 1.3 warns without this, and 1.4 with it.
VERSION_BASE: dict[str, Any] = {"version_base": "1.3"} if hydra.__version__ < "1.4" else {}


def launch(job: Job, flags: list[str], overrides: list[str]) -> None:
    mistakes: list[Exception] = []

    def entry(composed: DictConfig) -> None:
        try:
            job(config.resolved(composed), list(HydraConfig.get().overrides.task))
        except (UsageError, OmegaConfBaseException) as error:
            mistakes.append(error)  # Raised below: Hydra would print a line of its own.

    under_hydra(entry, flags, overrides)
    for error in mistakes:
        raise error if isinstance(error, UsageError) else _usage_error(error, overrides)


def under_hydra(
    entry: Callable[[DictConfig], None], flags: list[str], overrides: list[str]
) -> None:
    for group, _, value in (override.partition("=") for override in overrides):
        if re.fullmatch(r"[-\d.]+|true|false|", value) and "default" in config.choices(group):
            keys = ", ".join(_keys(group, overrides))
            raise UsageError(f"{group} is a group of keys: set one of {keys}")

    use_config_dir(flags)  # A launcher's job may be in a new process.
    overrides = with_own_options(flags, overrides)
    for name in plugins.backend_files().keys() & config.choices("backend"):
        ConfigStore.instance().store(name, config.choices("backend")[name], group="backend")
        if f"backend={name}" in overrides:
            config.backend_named(name)
    # With this set, Hydra raises its errors where it would print them and exit with 1.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    words, sys.argv = sys.argv, ["autoresearch", *flags, *overrides]
    try:
        hydra.main(str(config.CONF), "config", **VERSION_BASE)(entry)()
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise _usage_error(error, overrides) from None
    finally:
        sys.argv = words


def is_sweep(override: str) -> bool:
    return _parsed(override).is_sweep_override()


def value_of(override: str) -> str:
    """As text, without Hydra's quotes."""
    value = _parsed(override).value()
    return value.text if isinstance(value, QuotedString) else override.partition("=")[2]


@functools.cache
def _parsed(override: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException as error:
        raise _usage_error(error, [override]) from None


def _usage_error(error: Exception, overrides: list[str]) -> UsageError:
    text = str(error)
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if extra := _EXTRAS.get(error.missing_cfg_file):
            mend = f"pip install 'autoresearch[{extra}]'"
            return UsageError(f"{group}={name} needs a plugin that is not installed: {mend}")
        mistake = unknown(group, name, error.options)
        mend = "; one of your own must be installed, or in a --config-dir" * (group == "backend")
        return UsageError(f"{mistake}{mend}")
    if isinstance(error, OverrideParseException):
        given = error.override.removeprefix("++")
        mend = "key=value, quoting odd values"
        if given.startswith("task.shapes"):
            mend = "shapes as in 'task.shapes=[{m:16,n:4096},{m:128,n:14336}]'"
        return UsageError(f"cannot read {given!r}: write {mend}")
    if found := re.search(r"Could not override '(.+?)'", text):
        keys = _keys(found[1].partition(".")[0], overrides)
        if found[1] in keys:  # Then one option of a sweep, or the user's own, lacks it.
            return UsageError(
                f"not every choice has the key {found[1]}: see `list`. If one is your own YAML "
                "file, begin it with `defaults: [default, _self_]`"
            )
        return unknown("key", found[1], keys)
    if found := re.search(r"Ambiguous value for argument '(.+?)'", text):
        listed = ", or put sizes in [] to tune them in one run" * found[1].startswith("task.")
        return UsageError(f"{found[1]} gives several values: add -m to sweep over them{listed}")
    if "does not support sweep type" in text:
        return UsageError("interval() needs an optimiser: add hydra/sweeper=optuna")
    if isinstance(error, UnicodeDecodeError):
        return UsageError("a configuration file is not UTF-8: save it as UTF-8")
    lines = text.splitlines() or [repr(error.__cause__)]
    return UsageError(" ".join(text.split()) if isinstance(error, yaml.YAMLError) else lines[0])


def _keys(group: str, overrides: list[str]) -> list[str]:
    groups = [path.name for path in config.CONF.iterdir() if config.choices(path.name)]
    if group not in groups:
        return [*groups, "seed", "run", "start", "replay", "task.shapes"]
    options = config.choices(group)
    chosen = [option for name, option in options.items() if f"{group}={name}" in overrides]
    keys = {str(key) for option in chosen or options.values() for key in option}
    keys |= {"shapes"} if group == "task" else set()
    return [f"{group}.{key}" for key in sorted(keys - {"name", "_target_", "defaults"})]
