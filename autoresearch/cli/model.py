"""The model command: a search over the shapes that a GGUF file or a whole model really has."""

from pathlib import Path
from typing import Any

from autoresearch import catalogue
from autoresearch.backend import Backend
from autoresearch.cli import config, resume, shapes
from autoresearch.cli.arguments import Arguments, key_of
from autoresearch.cli.display import Display
from autoresearch.cli.job import new_folder, run_job, succeeded
from autoresearch.cli.launch import launch
from autoresearch.cli.scenario import source_of
from autoresearch.cli.search import search
from autoresearch.cli.whole_model import whole_model
from autoresearch.errors import TooLarge, UsageError
from autoresearch.model.inventory import Inventory, Operation
from autoresearch.model.survey import survey
from autoresearch.report import model as wording
from autoresearch.store.folder import holds_run, stored_inventory, stored_survey
from autoresearch.task import Task

_USERS_OWN = ("task.dtype", "task.strict")
_DTYPE = "task.dtype='${oc.select:backend.gguf_dtype,${backend.default_dtype}}'"


def model(arguments: Arguments) -> int:
    folder = arguments.paths.get("run")
    source = source_of(arguments.model) if arguments.model else None
    if source or (folder and not arguments.model and stored_survey(folder)):
        return whole_model(source, arguments)
    for key in map(key_of, arguments.overrides):
        if key.startswith("model.") and (arguments.model or folder):
            raise UsageError(f"{key} is for a model that can be run: a GGUF file takes tokens=")
        if key.partition(".")[0] == "task" and key not in _USERS_OWN:
            raise UsageError(
                f"{key} comes from the model: only {', '.join(_USERS_OWN)} and tokens can be given"
            )
    tokens = _tokens(arguments.tokens)
    if folder and resume.stored_config(folder):
        return _go_on(folder, tokens, arguments)
    if "model" not in arguments.paths:
        where = f"{folder} holds no run to go on with, so " if folder else ""
        raise UsageError(f"{where}name a model, such as: model model=ORG/NAME or model=FILE.gguf")
    whole = survey(arguments.paths["model"], tokens or [1])
    found: list[bool] = []

    def job(values: dict[str, Any], own: list[str]) -> None:
        inventory = _covered(whole, values["task"], config.build(values).backend)
        _show(inventory)
        if not arguments.plan:
            found.append(_tune(inventory, values, own, folder or new_folder("model"), arguments))

    overrides = [f"task={whole.task}", *[_DTYPE] * (not arguments.has("task.dtype"))]
    chosen = config.with_backend(
        overrides + arguments.overrides, lambda backend: whole.task in catalogue.tasks(backend)
    )
    launch(job, arguments.flags, chosen)
    return 0 if all(found) else 1


def _show(inventory: Inventory) -> None:
    Display().plan(wording.heading(inventory), wording.plan(inventory))


def _tokens(text: str | None) -> list[int] | None:
    if text is None:
        return None
    words = [word.strip() for word in text.removeprefix("[").removesuffix("]").split(",")]
    counts = {int(word) if word.isdecimal() and len(word) < 7 else 0 for word in words}
    if 0 in counts or len(counts) > shapes.MOST:
        raise UsageError(
            f"tokens={text} must be whole numbers from 1 to 999999, and few: write tokens=8 or "
            "tokens=1,8,512"
        )
    return sorted(counts)


def _go_on(folder: Path, tokens: list[int] | None, arguments: Arguments) -> int:
    if (known := stored_inventory(folder)) is None:
        raise UsageError(f"{folder} is not the run of a GGUF file: give a new run=")
    if tokens not in (None, known.tokens):
        raise UsageError(
            f"{folder} was run with tokens={','.join(map(str, known.tokens))}, and only budget, "
            "llm and search may change: give a new run="
        )
    _show(known)
    return 0 if arguments.plan else search(arguments)


def _covered(inventory: Inventory, task: dict[str, Any], backend: Backend) -> Inventory:
    def unserved(operation: Operation) -> str | None:
        try:
            catalogue.baselines(backend, _workloads(operation, task)[0])
        except UsageError:
            return f"type {str(operation.settings['format']).upper()}, which has no kernel"
        return None

    catalogue.require_task(backend, inventory.task)
    served = inventory.narrowed(unserved)
    beyond = served.operations[shapes.MOST // len(inventory.tokens) :]
    reason = f"the smallest products, since a run takes {shapes.MOST} shapes"
    return served.narrowed(lambda operation: reason if operation in beyond else None)


def _tune(
    inventory: Inventory, values: dict[str, Any], own: list[str], path: Path, arguments: Arguments
) -> bool:
    if not inventory.operations:
        raise UsageError(
            f"none of the tensors of {inventory.source} is covered, so there is nothing to tune: "
            "use a quantisation such as Q4_K_M or Q8_0"
        )
    listed = [shape for operation in inventory.operations for shape in operation.shapes]
    task = values["task"] | {shapes.SHAPES: listed}
    try:
        return succeeded(run_job(values | {"task": task}, own, path, arguments, inventory))
    except TooLarge as error:
        # Only now is the device known, and nothing has been written yet.
        fits, reason = error.fits, "products that are too large to judge on this device"

        def too_large(operation: Operation) -> str | None:
            return None if all(map(fits, _workloads(operation, values["task"]))) else reason

        smaller = inventory.narrowed(too_large)
        if holds_run(path) or not smaller.operations:
            raise
        Display().warning(f"left out: {str(error).partition(';')[0]}")
    _show(smaller)
    return _tune(smaller, values, own, path, arguments)


def _workloads(operation: Operation, task: dict[str, Any]) -> list[Task]:
    return [config.targeted("task", task | shape) for shape in operation.shapes]
