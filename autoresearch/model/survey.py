"""From a GGUF file to its inventory. A model that can be run is surveyed by its backend."""

import dataclasses
import os
from pathlib import Path

from autoresearch.errors import UsageError
from autoresearch.model import gguf_file, gguf_products
from autoresearch.model.inventory import Inventory


def survey(source: Path, tokens: list[int]) -> Inventory:
    if os.path.isdir(source):
        inside = min(source.glob("*.gguf"), default=source / "FILE.gguf")
        raise UsageError(f"{source} is a folder of GGUF files: give one, such as model={inside}")
    if not os.path.isfile(source):
        raise UsageError(f"there is no file {source}: check the path")
    if not gguf_file.is_gguf(source):
        raise UsageError(
            f"{source} is not a GGUF file{gguf_file.likely_cause(source)}: give one, or a hub "
            "name, a folder with a config.json, or FILE.py:FUNCTION"
        )
    return gguf_products.inventory(gguf_file.read(source), tokens)


def found_again(known: Inventory, source: Path | None) -> tuple[Inventory, list[str]]:
    """A run's inventory with its weights where they now are, and what the user should know.

    Its operations never change, since its trials are of those.
    """
    try:
        fresh = survey(source or Path(known.source), known.tokens)
    except UsageError as error:
        if source:
            raise
        return known, [
            f"the model has moved, or cannot be read ({error}). The run goes on, but only weights "
            "that are still in place are checked: `model run=DIR model=FILE` says where it is now"
        ]
    now = {frozenset(each.settings.items()): each for each in fresh.operations}
    operations = [now.get(frozenset(each.settings.items()), each) for each in known.operations]
    pairs = zip(known.operations, operations, strict=True)
    if fresh.bytes != known.bytes or any(a is b or a.calls != b.calls for a, b in pairs):
        return known, [
            f"{fresh.source} has other tensors than the model that this run began with. The run "
            "goes on with that one's shapes and does not use this file: give a new run= to tune it"
        ]
    warnings = []
    if fresh.fingerprint != known.fingerprint:
        warnings = [
            f"the model has changed, but {fresh.source} has the same shapes and types: winners "
            "are checked on its weights"
        ]
    elif fresh.source != known.source:
        warnings = [f"the model has moved from {known.source} to {fresh.source}"]
    return dataclasses.replace(fresh, operations=operations, omissions=known.omissions), warnings
