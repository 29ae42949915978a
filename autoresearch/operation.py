"""What `autoresearch.load` returns: a task's operation, run by the library's winner if it won."""

import functools
import numbers
import os
import shlex
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autoresearch import catalogue, shipped
from autoresearch.backend import Backend, Device, Run
from autoresearch.custom.definition import NAME as CUSTOM
from autoresearch.errors import UsageError, unknown
from autoresearch.export.best import file_text
from autoresearch.kernel import Candidate, Kernel
from autoresearch.loader import Loaded
from autoresearch.store.library import Entry, Library, versions_of
from autoresearch.task import Operand, Option, Task

_REMEMBERED_SHAPES = 4096
_ANY_MEANS = {"library_calls": True}
"""A program does not mind whether its kernel was allowed to call the framework."""
_ELSEWHERE = "the library has nothing that was measured on {}"
_NOT_TAKEN = (
    "the library's kernel does not take these inputs, which may be strided or unaligned, need "
    "gradients, or lie on a device that is not the current one"
)
_Signature = tuple[tuple[type, Any, Any], ...]
"""The class, shape and dtype of each input."""


@dataclass(frozen=True)
class _Choice:
    run: Run
    reason: str
    takes: Run | None = None
    """For a kernel: whether it takes these very inputs, or passes them to the `framework`."""
    framework: str = ""


class Operation:
    """Takes the task's inputs. It chooses once for each shape, dtype and device."""

    def __init__(
        self,
        example: Task,
        named: Mapping[str, Option],
        backend: Backend | None,
        library: Library | None,
        origin: Mapping[str, str],
    ) -> None:
        """`example` has the options. Sizes that were `named` stand in for those of the inputs.

        `origin` has the keys with which a search would find a custom task, and this library.
        """
        self._example, self._backend, self._origin = example, backend, origin
        self._sizes = {name: _size(name, named[name]) for name in example.sizes if name in named}
        self._dtype = example.dtype if "dtype" in named else None
        self._entries = [
            entry
            for entry in (library.entries(example.name) if library else ())
            if entry.identity == example.identity
            and entry.options | _ANY_MEANS == example.options | _ANY_MEANS
        ]
        self._choice = functools.lru_cache(_REMEMBERED_SHAPES)(self._choose)
        self._loaded = functools.cache(self._load)
        self._framework = functools.cache(self._framework_of)

    def __call__(self, *inputs: Any) -> Any:
        return self._choice(_signature(inputs), _place(inputs)).run(*inputs)

    def explain(self, *inputs: Any) -> str:
        """What runs on these inputs, and why."""
        choice = self._choice(_signature(inputs), _place(inputs))
        if choice.takes and not choice.takes(*inputs):
            return f"{choice.framework}: {_NOT_TAKEN}"
        return choice.reason

    def _choose(self, signature: _Signature, place: str) -> _Choice:
        backend, sizes, dtype = self._case(signature)
        framework = self._framework(backend)
        wanted = (backend.name, sizes, dtype)
        entries = [e for e in self._entries if (e.backend, e.sizes, e.dtype) == wanted]
        found = self._winner(backend, place, entries)
        if isinstance(found, str):
            return _Choice(self._loaded(framework.source)[1], f"{framework.name}: {found}")
        measured = found.measurement
        speed = f"{measured.speedup.ratio:.3f}× the speed of {measured.baseline}"
        # As in `best.py`: a helper may stand in for the framework's function of that name.
        source = file_text(Kernel.parse(found.kernel, found.exported), backend, [])
        loaded, run = self._loaded(source)
        reason = f"{found.kernel}: {speed} at {found.workload}"
        return _Choice(run, reason, loaded.function("kernel_for"), framework.name)

    def _winner(self, backend: Backend, place: str, entries: list[Entry]) -> Entry | str:
        """Or why there is none."""
        if not entries:
            return "the library has nothing for these sizes and this dtype"
        # Inputs that lie elsewhere must not start the device, which a forked process cannot.
        if (name := backend.device_name(place)) and all(entry.device != name for entry in entries):
            return _ELSEWHERE.format(name)
        if isinstance(device := _device(backend), str):
            return device
        if not (entries := [entry for entry in entries if entry.device == (name or device.name)]):
            return _ELSEWHERE.format(device.name)
        versions = versions_of(device)
        if current := [entry for entry in entries if not entry.changes(versions)]:
            winners = [entry for entry in current if entry.wins]
            fastest = min(winners, key=lambda entry: entry.measurement.time_us, default=None)
            return fastest or "the library's kernel was not faster"
        latest = max(entries, key=lambda entry: entry.measured)
        reason = (
            f"the library's kernel for {latest.workload} was measured with "
            f"{', '.join(latest.changes(versions))}, and is not used. To measure it again: "
            f"{self._command(latest)}"
        )
        if latest.wins:
            warnings.warn(reason, stacklevel=4)
        return reason

    def _case(self, signature: _Signature) -> tuple[Backend, dict[str, int], str]:
        example = self._example
        pairs = zip(example.inputs, signature, strict=False)
        arrays = [(operand, *given) for operand, given in pairs if isinstance(operand, Operand)]
        if len(signature) != len(example.inputs) or any(each[2] is None for each in arrays):
            raise TypeError(f"{example.name} takes ({', '.join(map(str, example.inputs))})")
        sizes = {
            axis: extent
            for operand, _, shape, _ in arrays
            for axis, extent in zip(operand.axes, shape, strict=False)
            if axis in example.size_names
        }
        floats = (dtype for operand, _, _, dtype in arrays if operand.dtype is None)
        dtype = self._dtype or _dtype_name(next(floats, example.dtype))
        return self._backend or _backend_of(arrays[0][1]), sizes | self._sizes, dtype

    def _framework_of(self, backend: Backend) -> Kernel:
        return catalogue.baselines(backend, self._example)[0]

    def _load(self, source: str) -> tuple[Loaded, Run]:
        loaded = Loaded(kernel := Kernel.parse(self._example.name, source), {})
        return loaded, loaded.bind(Candidate(kernel, {}), self._example)

    def _command(self, entry: Entry) -> str:
        usual = self._example.option_defaults()
        changed = {key: value for key, value in entry.options.items() if value != usual.get(key)}
        keys = entry.sizes | changed | {"dtype": entry.dtype}
        words = [f"task={entry.task}", f"backend={entry.backend}"]
        words += [f"{key}={value}" for key, value in self._origin.items()]
        words += [f"task.{key}={str(value).lower()}" for key, value in keys.items()]
        return f"python -m autoresearch {shlex.join(words)} budget.trials=1"


def load(
    task: str,
    backend: str | Backend | None,
    library: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
) -> Operation:
    if "dtype" in settings:  # It may be a framework's own object.
        dtype = getattr(settings["dtype"], "__name__", settings["dtype"])
        settings = {**settings, "dtype": _dtype_name(dtype)}
    if isinstance(backend, str):
        backend = shipped.backend(backend.strip().lower())
    origin: dict[str, str] = {}
    if (task := task.strip().lower()) == CUSTOM:
        example, backend, origin = _custom(backend, **settings)
    elif task == "kernelbench":
        raise UsageError(f"load takes a problem by its file: load({CUSTOM!r}, path=FILE)")
    else:
        example = shipped.example(task, settings)
    if backend:
        catalogue.baselines(backend, example)
    if (chosen := Library.chosen(library)) and library:
        origin["library"] = str(chosen.path)
    return Operation(example, settings, backend, chosen, origin)


def _custom(
    backend: Backend | None,
    path: str | os.PathLike[str] | None = None,
    function: str | None = None,
    **settings: Any,
) -> tuple[Task, Backend, dict[str, str]]:
    """Surveyed as for a search: only that says which function is meant, and what it takes."""
    from autoresearch.custom import opening, tasks  # They bring the judge's processes.

    if not path:
        raise UsageError(f"a custom task needs your file: load({CUSTOM!r}, path=FILE)")
    file = Path(os.path.abspath(os.path.expanduser(path)))
    if backend is None:
        known = sorted(map(shipped.backend, shipped.names("backend")), key=lambda b: -b.priority)
        able = [each for each in known if opening.suits(file, each)] or known
        backend = next((each for each in able if each.is_present()), able[0])
    definition = opening.define(file, backend, settings.get("dtype"), function)
    example = tasks.example(definition, backend)
    for key in settings.keys() - (keys := {*example.sizes, *example.options, "dtype"}):
        raise unknown(f"setting of {file.name}", key, keys)
    options = {key: value for key, value in settings.items() if key in example.options}
    origin = {"task.path": str(file), "task.function": definition.title}
    return replace(example, **options), backend, origin


def _size(name: str, given: object) -> int:
    if not isinstance(given, numbers.Integral) or int(given) < 1:
        raise UsageError(f"{name}={given!r} is not a size: give a whole number of 1 or more")
    return int(given)


def _dtype_name(dtype: object) -> str:
    return str(dtype).rpartition(".")[2]


def _signature(inputs: tuple[Any, ...]) -> _Signature:
    return tuple([(type(x), getattr(x, "shape", None), getattr(x, "dtype", None)) for x in inputs])


def _place(inputs: tuple[Any, ...]) -> str:
    """As text, since not every framework's devices can be hashed."""
    for each in inputs:
        if (device := getattr(each, "device", None)) is not None:
            return str(device)
    return ""


@functools.cache
def _backend_of(array_type: type) -> Backend:
    packages = {each.__module__.partition(".")[0] for each in array_type.__mro__}
    for backend in map(shipped.backend, shipped.names("backend")):
        if any(module.partition(".")[0] in packages for module in backend.allowed_imports):
            return backend
    raise UsageError(f"no backend takes a {array_type.__name__}: give load a backend=")


@functools.cache
def _device(backend: Backend) -> Device | str:
    """Or why kernels cannot run here. The framework's own operation still can."""
    try:
        return backend.describe()
    except UsageError as error:
        return str(error)
