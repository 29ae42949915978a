"""Tells whether an operation counts. MLX is lazy, so one that was called may never run."""

import io
import re
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

_depends, _zeros = mx.depends, mx.zeros


class Witness:
    """A tiny array that is computed just if the operation is. It holds none of its memory."""

    def __init__(self) -> None:
        self._token = _zeros((1,))

    def on(self, result: Any) -> Any:
        """To be used in place of `result`, which is an array or a tuple of them."""
        if isinstance(result, mx.array):
            return _depends(result, [self._token])
        return tuple(_depends(list(result), [self._token]))

    def is_needed(self, pending: set[str]) -> bool:
        """Whether it has run, or is among the operations that are `pending`."""
        return operations_behind([self._token]) <= pending


def operations_behind(arrays: Sequence[mx.array]) -> set[str]:
    """Those that evaluating `arrays` would still run."""
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    return set(re.findall(r"\{ (\d+) \[label", graph.getvalue()))
