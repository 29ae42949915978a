"""Finds in a user's file the operation and its example inputs, and writes baselines around it."""

import ast
import inspect
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np

from autoresearch.backend import Backend
from autoresearch.custom.definition import EAGER
from autoresearch.custom.source import needed_for
from autoresearch.errors import UsageError, unknown
from autoresearch.export.rename import globals_of, renamed
from autoresearch.kernel import CONTRACT
from autoresearch.operations import UserFile
from autoresearch.task import Task

_OPERATIONS = ("operation", "Model", "run", "forward", "model", "module")
_EXAMPLES = ("example_inputs", "get_inputs", "inputs")
_BASELINE = "baseline"
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_OF_A_KERNEL_FILE = {*CONTRACT, "INCUMBENT"}
# What `run` in `best.py` needs beside its arguments.
_RESERVED = "torch mx np math float int isinstance repr tuple winner always_kernel run".split()


def chosen(namespace: Mapping[str, Any], name: str | None) -> str:
    """The name of a task's class, or else of the operation."""
    own = [
        key
        for key, value in namespace.items()
        if callable(value) and getattr(value, "__module__", None) == namespace["__name__"]
    ]
    if name is not None:
        if not callable(namespace.get(name)):
            raise unknown("task.function", name, own)
        return name
    tasks = [key for key in own if is_written(namespace[key])]
    usual = [key for key in _OPERATIONS if callable(namespace.get(key))][:1]
    public = [key for key in own if key not in (*_EXAMPLES, "get_init_inputs") and key[0] != "_"]
    public = [key for key in public if _takes_inputs(namespace[key])]
    found = [key for key in tasks if not inspect.isabstract(namespace[key])] or tasks
    if len(found := found or usual or public) == 1:
        return found[0]
    if not found:
        raise UsageError("it defines no operation: write `def operation(x, ...):` in it")
    raise UsageError(
        f"it defines {', '.join(found)}: name one `operation`, or add task.function={found[-1]}"
    )


def _takes_inputs(value: Callable[..., object]) -> bool:
    """A configuration's class does not, nor does a `main()`."""
    if isinstance(value, type):
        return any("__call__" in vars(base) for base in value.__mro__)
    return not inspect.isfunction(value) or bool(inspect.signature(value).parameters)


def is_written(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Task)


def plain_file(namespace: dict[str, Any], operation: str) -> UserFile:
    if (key := next((name for name in _EXAMPLES if name in namespace), None)) is None:
        raise UsageError(
            "it has no example inputs: write `def example_inputs():`, which returns the "
            f"arguments of {operation} in a tuple"
        )
    own = namespace[operation]
    function = getattr(own, "forward", own.__call__ if isinstance(own, type) else own)
    kinds = _parameters(function, unbound=isinstance(own, type))
    parameters = [name for name, kind in kinds.items() if kind not in _VARIADIC]
    keywords: list[str] = []

    def examples() -> list[tuple[str, object]]:
        given = namespace[key]() if callable(namespace[key]) else namespace[key]
        if isinstance(given, Mapping):
            keywords[:] = sorted(given, key=lambda name: [*parameters, name].index(name))
            return [(name, _plain(given[name])) for name in keywords]
        values = given if isinstance(given, tuple | list) else [given]
        names = [*parameters, *(f"input{at}" for at in range(len(parameters), len(values)))]
        reached = list(kinds.values())[: len(values)]
        if Parameter.KEYWORD_ONLY in reached and Parameter.VAR_POSITIONAL not in reached:
            keywords[:] = names[: len(values)]
        return list(zip(names, map(_plain, values), strict=False))

    def call(names: Sequence[str]) -> str:
        return ", ".join(map("{}={}".format, keywords, names) if keywords else names)

    return UserFile(namespace, operation, examples, call)


def argument_names(wanted: Sequence[str], taken: Sequence[str]) -> list[str]:
    names: list[str] = []
    for each in wanted:
        name = re.sub(r"\W", "_", each).strip("_") or "input"
        name = f"layer{name}" if name[0].isdigit() else name
        while keyword.iskeyword(name) or name in (*names, *taken, *_RESERVED):
            name += "_"
        names.append(name)
    return names


def wrapper(prelude: str, names: Sequence[str], call: str) -> str:
    """What follows the user's code in a baseline, with `_run` for its `run`."""
    return f"{prelude}\n\n\ndef _run({', '.join(names)}):\n    return {call}\n".lstrip()


def baselines(source: str, tail: str, backend: Backend) -> tuple[str, ...]:
    """Kernel files of the code that `tail` needs, which defines `_run`."""
    code = f"{needed_for(source, globals_of(tail).borrowed)}\n\n{tail}"
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.alias) and node.name == "*":
            raise UsageError(f"line {node.lineno}: best.py cannot hold `import *`: name each")
    if any(isinstance(node, ast.Global) for node in ast.walk(ast.parse(code))):
        raise UsageError("it keeps state in a `global`: make that an input")
    clashes = (name for name in globals_of(code).own if name in _OF_A_KERNEL_FILE)
    code = renamed(code, {name: f"original_{name}" for name in clashes})
    files = [f'"""{EAGER}"""\n\n{renamed(code, {"_run": "run"})}']
    if backend.compiled_baseline:
        name, call = backend.compiled_baseline
        head = f'"""{name}"""\n\n{backend.framework_import}\n'
        files.append(f"{head}{code}\n\nrun = {call.format('_run')}\n")
    return tuple(files)


def written_baselines(
    source: str, namespace: Mapping[str, Any], backend: Backend
) -> tuple[str, ...]:
    names = (f"{_BASELINE}_{backend.name}", _BASELINE)
    if (name := next((each for each in names if callable(namespace.get(each))), None)) is None:
        raise UsageError(
            f"its task has no baseline: write `def {_BASELINE}(...)` or `def {names[0]}(...)`, "
            f"which computes it with {backend.framework_module}"
        )
    # Named one by one, since a kernel file gets only the options that its `run` names.
    given = inspect.signature(namespace[name]).parameters.values()
    heads = [p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in given]
    call = f"{name}({', '.join(f'{p.name}={p.name}' for p in given)})"
    eager, *compiled = baselines(source, wrapper("", heads, call), backend)
    tail = f"\n\n\ndef run({', '.join(heads)}):\n    return _compiled{call.removeprefix(name)}\n"
    return eager, *(
        "\n_compiled = ".join(c.rsplit("\nrun = ", 1)).rstrip() + tail for c in compiled
    )


def _plain(value: object) -> object:
    """Such as `1 / np.sqrt(d)`."""
    return value.item() if isinstance(value, np.generic) else value


def _parameters(function: Callable[..., object], *, unbound: bool) -> dict[str, object]:
    """The kind of each."""
    try:
        given = list(inspect.signature(function).parameters.values())[unbound:]
    except (TypeError, ValueError):  # Some of a framework's own functions have none.
        return {}
    return {each.name: each.kind for each in given}
