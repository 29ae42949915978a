"""Puts a run's proved kernels into the user's own model, in the user's own process."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autoresearch import shipped
from autoresearch.backend import Device
from autoresearch.errors import UsageError
from autoresearch.proof.resident import Stock
from autoresearch.store.folder import RunFolder, holds_run, stored_proof, stored_survey
from autoresearch.store.library import changed_versions


def apply(model: Any, path: Path) -> Any:
    if not holds_run(path):
        raise UsageError(f"{path} holds no run: make one with `python -m autoresearch model`")
    if (survey := stored_survey(path)) is None:
        raise UsageError(f"{path} is not a whole model's run: import its best.py instead")
    if (proof := stored_proof(path)) is None:
        raise UsageError(f"{path} has no proof yet: run `python -m autoresearch model run={path}`")
    for phase in proof.phases:
        if phase.failure:
            raise UsageError(f"the model failed its proof in {phase.name}: {phase.failure}")
    folder, backend = RunFolder(path), shipped.backend(proof.backend)
    sites, kernels, choice = {}, {}, set()
    for phase in proof.phases:
        sites[phase.name] = [shipped.workload(each.task, each.values) for each in phase.placements]
        for site, each in zip(sites[phase.name], phase.placements, strict=True):
            if each in phase.kept and each.source_hash:
                kernels[site] = folder.kernel(each.workload, each.source_hash)
                choice.add((phase.name, site))
    models, here = backend.models(), backend.describe()
    for text in _differences(proof.device, here, here.versions | models.versions):
        warnings.warn(f"{path} {text}", stacklevel=3)
    names = {getattr(model, "model_type", None), *(each.__name__ for each in type(model).__mro__)}
    if (kind := survey.description.partition(",")[0]) not in names:
        text = f"{path} was proved on a {kind}, and nothing is proved of a {type(model).__name__}"
        warnings.warn(text, stacklevel=3)
    for phase in proof.phases:
        if phase.verdict == "slower":
            text = f"{path} was slower in {phase.name} than {phase.rivals[0].name}: use that"
            warnings.warn(text, stacklevel=3)
    stock = Stock(sites, kernels, proof.device)
    kit = stock.kit(stock.pieces(models.imports), frozenset(choice))
    return models.patch(model, kit, proof.scenario)


def _differences(proved: Device, here: Device, versions: Mapping[str, str]) -> Iterator[str]:
    if proved.name != here.name:
        yield (
            f"was proved on {proved.name}, and this is {here.name}: its kernels may be slower "
            "here, or not be used. Search again on this device"
        )
    if changed := changed_versions(proved.versions, versions):
        yield f"was proved with {', '.join(changed)}: `model run=` proves it again"
