"""Lists of shapes: sizes that are lists, and `task.shapes`."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autoresearch.errors import UsageError

SHAPES = "shapes"
MOST = 64
_FOLLOWS = re.compile(r"\$\{(?:task)?\.(\w+)\}")


def is_list(task: Mapping[str, Any]) -> bool:
    return task.get(SHAPES) is not None or any(isinstance(value, list) for value in task.values())


def followed(value: object) -> str | None:
    """The size that `${.heads}` follows. In a list of shapes it does so shape by shape."""
    found = _FOLLOWS.fullmatch(value) if isinstance(value, str) else None
    return found[1] if found else None


def expanded(task: Mapping[str, Any], names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """The task's values for each shape. Lists multiply, as in a sweep."""
    shared = {key: value for key, value in task.items() if key != SHAPES}
    for key, value in shared.items():
        if isinstance(value, list) and key not in names:
            raise UsageError(
                f"task.{key} cannot be a list, since only sizes can ({', '.join(names)}): "
                f"sweep with -m task.{key}={','.join(map(str, value))}"
            )
    entries = _entries(task.get(SHAPES), [*names, *task.keys() & {"format"}])
    for name in names:
        if isinstance(shared.get(name), list) and all(name in entry for entry in entries):
            raise UsageError(
                f"every shape in task.shapes has its own {name}: leave out task.{name}"
            )
    for entry in entries:
        values = shared | entry
        lists = {name: values[name] for name in names if isinstance(values.get(name), list)}
        for name in (name for name, sizes in lists.items() if not sizes):
            raise UsageError(f"task.{name}=[] lists no size: write task.{name}=[16,128]")
        for sizes in itertools.product(*lists.values()):
            shape = values | dict(zip(lists, sizes, strict=True))
            yield {name: _settled(name, shape) for name in shape}


def as_override(value: object) -> str:
    """In Hydra's grammar, which has no quotes round a key."""
    if isinstance(value, list):
        return f"[{','.join(map(as_override, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_override(each)}" for key, each in value.items()) + "}"
    return "null" if value is None else str(value)


def _entries(shapes: Any, names: Sequence[str]) -> list[dict[str, Any]]:
    if shapes is None:
        return [{}]
    entries = shapes if isinstance(shapes, list) else [shapes]
    if not entries or not all(isinstance(entry, dict) and entry for entry in entries):
        example = as_override([dict.fromkeys(names[:2], size) for size in (16, 128)])
        raise UsageError(
            f"task.shapes={as_override(shapes)} is not a list of shapes: write "
            f"'task.shapes={example}', with the quotes, or the shell takes the braces away"
        )
    for number, entry in enumerate(entries, start=1):
        for key in entry.keys() - names:
            mend = f"a shape holds only {', '.join(names)}"
            if ":" in str(key):  # YAML has read `{m:16}` as one word.
                mend = "put a space after the colon"
            raise UsageError(f"shape {number} of task.shapes has {key!r}: {mend}")
    return entries


def _settled(name: str, shape: Mapping[str, Any]) -> Any:
    value = shape[name]
    for _ in shape:  # Hydra has refused circles.
        value = shape.get(followed(value) or "", value)
    return value
