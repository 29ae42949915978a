"""Running a few of a graph's nodes on made-up values, in float32 on the processor."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from .nodes import between, example, first, hint, is_cast, is_size, name, storages

MISFITS = (RuntimeError, LookupError, TypeError, ValueError)
"""What torch raises when nodes do not take the values that a guess about them implies."""


def noise(*shape: int, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def evaluate(nodes: Iterable[Node], given: Mapping[Node, torch.Tensor]) -> dict[Node, Any]:
    values: dict[Node, Any] = dict(given)

    def read(argument: Any) -> Any:
        if isinstance(argument, torch.dtype) and argument.is_floating_point:
            return torch.float32
        if not isinstance(argument, Node):
            return argument
        if is_size(argument):
            size = example(argument)
            return torch.Size(map(hint, size)) if isinstance(size, torch.Size) else hint(size)
        return values[argument]

    for node in nodes:
        if is_cast(node):
            value = values[first(node)]
            values[node] = value if storages(node) == storages(first(node)) else value.clone()
            continue
        args: Any = map_aggregate(node.args, read)
        keywords: Any = map_aggregate(node.kwargs, read)
        if node.op == "call_method":
            # Made-up values have other strides, which `view` might refuse.
            method = "reshape" if name(node) == "view" else str(node.target)
            values[node] = getattr(args[0], method)(*args[1:], **keywords)
        elif callable(node.target):
            values[node] = node.target(*args, **keywords)
    return values


def probe(end: Node, given: Mapping[Node, torch.Tensor]) -> torch.Tensor | None:
    """The value of `end`, if it follows from those given."""
    copies = {node: value.clone() for node, value in given.items()}
    try:
        value: torch.Tensor = evaluate(between([end], given), copies)[end]
    except MISFITS:
        return None
    return value


def agree(found: torch.Tensor | None, wanted: torch.Tensor, error: torch.Tensor | float) -> bool:
    if found is None or found.shape != wanted.shape:
        return False
    return bool(((found - wanted).abs() <= error).all())
