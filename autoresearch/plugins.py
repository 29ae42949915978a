"""Backends from outside this package: installed ones, and those of a `--config-dir`."""

import functools
import importlib.metadata
import importlib.util
import sys
from pathlib import Path

import yaml

ENTRY_POINTS = "autoresearch.backends"
"""Each names a package that has `conf/backend/NAME.yaml`."""

_given: dict[str, Path] = {}
_roots: list[Path] = []


def backend_files() -> dict[str, Path]:
    """The YAML file of each, by name. Finding them runs none of their code."""
    return _installed() | _given


def roots() -> list[Path]:
    """The folders that hold the packages of a `--config-dir`'s backends."""
    return list(_roots)


def use_config_dir(folder: Path) -> None:
    """A backend's package need not be installed, if it lies in the folder or just above it."""
    for name, (path, package) in _backends_in(folder).items():
        _given[name] = path
        near = (root for root in (folder, *folder.parents[:2]) if _holds(root, package))
        if (root := next(near, None)) and root not in _roots:
            _roots.append(root)
            sys.path.append(str(root))


@functools.cache
def _installed() -> dict[str, Path]:
    found: dict[str, Path] = {}
    for point in importlib.metadata.entry_points(group=ENTRY_POINTS):
        top, *rest = point.module.split(".")
        spec = importlib.util.find_spec(top)
        for location in (spec and spec.submodule_search_locations) or ():
            backends = _backends_in(Path(location, *rest, "conf"))
            found |= {name: path for name, (path, _) in backends.items()}
    return found


def _backends_in(folder: Path) -> dict[str, tuple[Path, str]]:
    """With the package of each one's class. A file that builds on another is Hydra's alone."""
    found = {}
    for path in sorted(folder.glob("backend/*.yaml")):
        try:
            option = yaml.safe_load(path.read_bytes())
            package = str(option["_target_"]).partition(".")[0]
        except (yaml.YAMLError, OSError, TypeError, KeyError):
            continue  # Hydra says what is wrong with it, if it is chosen.
        if package != __package__ and "defaults" not in option:
            found[path.stem] = path, package
    return found


def _holds(root: Path, package: str) -> bool:
    return (root / package / "__init__.py").is_file() or (root / f"{package}.py").is_file()
