"""A user's MLX file: its example inputs, and a module's parameters as further inputs."""

import random
from collections.abc import Callable, Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from autoresearch.backend import Run
from autoresearch.operations import Blank, Example, Reading, UserFile

from ..arrays import dtype_name
from .calls import intercepted
from .graph import is_float
from .operation import MlxOperation

_SAMPLE_ELEMENTS = 1 << 22
_WITH_STATE = """import mlx.utils

_module = {}


def _with_state(state, /, *inputs, **named):
    own = _module.parameters()
    _module.update(mlx.utils.tree_unflatten(list(state.items())))
    try:
        return _module(*inputs, **named)
    finally:
        _module.update(own)"""


class MlxOperations:
    def seed(self) -> None:
        mx.random.seed(0)
        random.seed(0)
        np.random.seed(0)

    def load(self, make: Callable[[], Run]) -> MlxOperation:
        with intercepted(None):
            return MlxOperation(make())

    def read(self, file: UserFile) -> Reading:
        operation = file.namespace[file.operation]
        inputs = [
            (name, _example(value) if isinstance(value, mx.array) else value)
            for name, value in file.examples()
        ]
        is_class, count = isinstance(operation, type), len(inputs)
        module = operation() if is_class else operation
        if not isinstance(module, nn.Module):
            return Reading(inputs, "", lambda names: f"{file.operation}({file.call(names)})")
        state = dict(tree_flatten(module.parameters()))
        inputs += [(name, _example(value, name)) for name, value in state.items()]

        def call(names: Sequence[str]) -> str:
            given = ", ".join(map("{!r}: {}".format, state, names[count:]))
            return f"_with_state({{{given}}}, {file.call(names[:count])})"

        return Reading(inputs, _WITH_STATE.format(file.operation + "()" * is_class), call)


def _example(array: mx.array, attribute: str | None = None) -> Example:
    sample = array
    if is_float(array.dtype):
        if array.size > _SAMPLE_ELEMENTS:
            sample = array.reshape(-1)[:: array.size // _SAMPLE_ELEMENTS | 1]
        sample = sample.astype(mx.float64, stream=mx.cpu)
    mx.eval(sample)
    return Example(Blank(tuple(array.shape), dtype_name(array.dtype)), np.array(sample), attribute)
