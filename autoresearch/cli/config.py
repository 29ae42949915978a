"""From Hydra's configuration to the engine's typed objects."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import omegaconf
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from autoresearch import shipped
from autoresearch.backend import Backend
from autoresearch.cli import custom, shapes
from autoresearch.cli.arguments import key_of, uninterpolated
from autoresearch.cli.scenario import scenario_of
from autoresearch.custom import opening
from autoresearch.errors import UsageError, unknown
from autoresearch.kernelbench import problems
from autoresearch.model.scenario import Scenario
from autoresearch.settings import Budget, JudgeSettings, LlmSettings, ModelSettings, SearchSettings
from autoresearch.shipped import CONF as CONF
from autoresearch.task import Task

T = TypeVar("T")

FOR_A_MODEL = ("~task", "+model=default")
"""A whole model's configuration has this group in place of a task."""
# Keys that the command line reads, and the group's class does not.
_OWN_KEYS = ("name", "_target_", "default_sizes", "default_dtype", "gguf_dtype")

# OmegaConf 2.4 gave the old name to the new function.
_REGISTER = "register_new_resolver" if omegaconf.__version__ < "2.4" else "register_resolver"
_resolver = functools.partial(getattr(OmegaConf, _REGISTER), replace=True)
_resolver("size_for", lambda sizes, _root_: sizes[_root_.backend.default_sizes])
_resolver("devices", lambda: max(1, *(len(backend.slots()) for backend in backends().values())))


@dataclasses.dataclass(frozen=True)
class Settings:
    workloads: tuple[Task, ...]
    backend: Backend
    budget: Budget
    search: SearchSettings
    judge: JudgeSettings
    llm: LlmSettings
    seed: int
    model: Scenario | None = None
    """With a whole model, the workloads are those of its survey, and not given here."""

    @property
    def task(self) -> Task:
        return self.workloads[0]

    @property
    def models(self) -> list[ModelSettings]:
        return [_structured("llm", entry, ModelSettings) for entry in self.llm.entries()]


def resolved(config: DictConfig) -> dict[str, Any]:
    values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    task = values.get("task", {"name": None})
    if not isinstance(task, dict) or "name" not in task:
        raise UsageError("a task's YAML file must name its task: begin `defaults: [gemm, _self_]`")
    if shapes.is_list(task):
        written = cast(dict[str, Any], OmegaConf.to_container(config.task))
        task |= {key: value for key, value in written.items() if shapes.followed(value)}
    return values


def build(values: Mapping[str, Any]) -> Settings:
    whole = "task" not in values and "model" in values
    known = ["model" if whole else "task", *(f.name for f in dataclasses.fields(Settings)[1:-1])]
    for key in values.keys() - known:
        raise unknown("key", key, known)
    if type(values["seed"]) is not int:
        raise UsageError(f"seed={values['seed']} must be a whole number")
    backend = targeted("backend", values["backend"])
    return Settings(
        workloads=() if whole else _workloads(values["task"], backend, values["backend"]),
        backend=backend,
        budget=typed("budget", values["budget"], Budget),
        search=typed("search", values["search"], SearchSettings),
        judge=typed("judge", values["judge"], JudgeSettings),
        llm=typed("llm", values["llm"], LlmSettings),
        seed=values["seed"],
        model=scenario_of(values["model"]) if whole else None,
    )


def targeted(group: str, values: Mapping[str, Any]) -> Any:
    return typed(group, values, _target(group, values))


def _workloads(
    values: Mapping[str, Any], backend: Backend, of_backend: Mapping[str, Any]
) -> tuple[Task, ...]:
    schema = _target("task", values)
    if custom.is_custom(values):
        schema, values = custom.opened(values, backend, of_backend["default_dtype"])
    distinct: dict[Task, None] = {}
    for shape in shapes.expanded(values, schema.size_names):
        distinct[typed("task", shape, schema)] = None
        if len(distinct) > shapes.MOST:
            raise UsageError(
                f"a run takes at most {shapes.MOST} shapes, and lists of sizes multiply: name "
                "the shapes that you want in task.shapes"
            )
    for workload in distinct:
        backend.admit(workload)  # Before anything waits for the device.
    return tuple(distinct)


def _target(group: str, values: Mapping[str, Any]) -> Any:
    module, _, name = (target := str(values.get("_target_"))).rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except Exception as error:  # It may be the user's own, and fail in any way.
        raise UsageError(f"the {group}'s _target_, {target}, does not load: {error!r}") from None
    if not isinstance(found, type):
        raise UsageError(f"the {group}'s _target_ must name a class, and {target} is none")
    return found


def typed(group: str, values: Any, schema: type[T]) -> T:
    if not isinstance(values, Mapping):
        raise UsageError(f"{group} is a group of keys: write {group}.KEY=VALUE")
    usual = choices(group).get("default")  # A user's own option may leave keys out.
    values = (resolved(usual) if usual else {}) | dict(values)
    given = {key: value for key, value in values.items() if key not in _OWN_KEYS}
    known = [field.name for field in dataclasses.fields(schema)]  # type: ignore[arg-type]
    for key in given.keys() - known:
        raise unknown("key", f"{group}.{key}", [f"{group}.{name}" for name in known])
    return _structured(group, given, schema)


def _structured(group: str, given: Mapping[str, Any], schema: type[T]) -> T:
    # They are resolved already, so a `${` that is left is part of a path.
    given = {key: uninterpolated(v) if isinstance(v, str) else v for key, v in given.items()}
    try:
        built = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), given))
    except OmegaConfBaseException as error:
        raise UsageError(f"{group}.{error.key}: {str(error).splitlines()[0]}") from None
    assert isinstance(built, schema)
    return built


@functools.cache
def choices(group: str) -> dict[str, DictConfig]:
    """The installed options of a configuration group, unresolved."""
    loaded = {name: OmegaConf.load(path) for name, path in shipped.files(group).items()}
    return {name: option for name, option in loaded.items() if isinstance(option, DictConfig)}


def backends() -> dict[str, Backend]:
    """One from outside that does not load is left out, so that it cannot stop the others."""
    found = {}
    for name in choices("backend"):
        with contextlib.suppress(UsageError):
            found[name] = backend_named(name)
    return found


def backend_named(name: str) -> Backend:
    """With its default settings. It may be from outside, so nothing is taken on trust."""
    values = resolved(choices("backend")[name])
    kind = _target("backend", values)
    if not issubclass(kind, Backend):
        raise UsageError(f"{kind.__name__} must be derived from autoresearch.backend.Backend")
    lacking = [each for each in Backend.__annotations__ if not hasattr(kind, each)]
    lacking += sorted(kind.__abstractmethods__)
    lacking += [] if dataclasses.is_dataclass(kind) else ["@dataclass(frozen=True)"]
    if lacking:
        raise UsageError(f"{kind.__name__} lacks {', '.join(lacking)}")
    if {kind.name, values.get("name")} != {name}:
        raise UsageError(f"{name}.yaml and {kind.__name__} must both have the name {name}")
    for key in {"default_sizes", "default_dtype"} - values.keys():
        raise UsageError(f"{name}.yaml lacks {key}: see ours, in {CONF}")
    built: Backend = typed("backend", values, kind)
    return built


def with_backend(overrides: list[str], suits: Callable[[Backend], bool] = bool) -> list[str]:
    """Where the overrides name no backend, adds the best that this machine has.

    It is the best that `suits`, even if that one can only check kernels here.
    """
    if any(override.startswith("backend=") for override in overrides):
        return overrides
    ranked = sorted(backends().items(), key=lambda item: item[1].priority, reverse=True)
    if f"task={problems.NAME}" in overrides:
        ranked = [(name, each) for name, each in ranked if each.framework_module == "torch"]
    elif file := _task_file(overrides):
        ranked = [(name, each) for name, each in ranked if opening.suits(file, each)] or ranked
    able = [(name, each) for name, each in ranked if suits(each)] or ranked
    chosen = next((name for name, backend in able if backend.is_present()), able[0][0])
    return [f"backend={chosen}", *overrides]


def _task_file(overrides: list[str]) -> Path | None:
    for override in (each for each in overrides if key_of(each) == "task.path"):
        path = OverridesParser.create().parse_overrides([override])[0].value()
        return Path(path.replace("\\${", "${")) if isinstance(path, str) else None
    return None


def default_task(name: str, backend: str, **changes: object) -> Task:
    """A shipped task as it would be on a shipped backend."""
    both = OmegaConf.create({"task": choices("task")[name], "backend": choices("backend")[backend]})
    both.task.merge_with(changes)  # Before resolving, since one size may follow another.
    task: Task = targeted("task", resolved(both)["task"])
    return task
