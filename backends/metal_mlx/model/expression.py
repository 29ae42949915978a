"""What a function computes, read off the graph that MLX exports for it."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx


@dataclass(frozen=True)
class Expression:
    """Equal for functions that apply the same primitives to the same inputs."""

    text: str
    numbers: tuple[float, ...] = field(compare=False)
    """Its constants, such as a norm's eps."""


def expression_of(function: Callable[..., Any], inputs: Sequence[mx.array]) -> Expression | None:
    """None if it raises, needs values, or returns anything but one array. Nothing is computed."""
    records: list[dict[str, Any]] = []

    def traced(*tracers: mx.array) -> mx.array:
        if not isinstance(result := function(*tracers), mx.array):
            raise TypeError("not an array")
        return result

    try:
        # On the CPU `mx.fast` is spelt out, so the graph is the same with and without a GPU.
        with mx.stream(mx.cpu):
            mx.export_function(records.append, traced, *inputs)
    except Exception:  # It is the model's code, given inputs that it may not expect.
        return None
    return _read(records, exact=(inputs[0].dtype, mx.float32))


def _read(records: list[dict[str, Any]], exact: Sequence[mx.Dtype]) -> Expression:
    """A cast to one of `exact` changes only how finely a step is rounded, and is left out."""
    terms: dict[str, str] = {}
    numbers: list[float] = []
    heads = {record["type"]: record for record in records}
    for place, (name, _, _) in enumerate(heads["inputs"]["inputs"]):
        terms[name] = f"input{place}"
    for name, value in heads["constants"]["constants"]:
        terms[name] = "array"
        if value.size == 1:
            numbers.append(value.item())
            terms[name] = repr(numbers[-1])
    for record in (record for record in records if record["type"] == "primitive"):
        kind, arguments = record["name"], record["arguments"]
        sources = [terms[name] for name, _, _ in record["inputs"]]
        if kind == "Multiply" and sources[0] == sources[1]:
            kind, sources = "Square", sources[:1]
        elif kind in ("Add", "Multiply"):
            sources.sort()
        for place, (name, _, dtype) in enumerate(record["outputs"]):
            is_idle = kind == "AsType" and dtype in exact
            terms[name] = sources[0] if is_idle else _digest(kind, arguments, sources, place)
    ((name, shape, dtype),) = heads["outputs"]["outputs"]
    return Expression(f"{terms[name]} {shape} {dtype}", tuple(numbers))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
