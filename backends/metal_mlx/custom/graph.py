"""The primitives that MLX would run for a function, and what each costs. Nothing is computed."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

# These move or choose values, and compute none. An error in one would break `x == x.max()`.
_EXACT = frozenset(
    """Abs ArgPartition ArgReduce ArgSort AsStrided Broadcast BroadcastAxes Ceil Concatenate
    Contiguous Copy Depends DynamicSlice DynamicSliceUpdate ExpandDims Flatten Floor Full Gather
    GatherAxis Maximum Minimum Negative Pad Partition Reshape Round Select Sign Slice SliceUpdate
    Sort Split Squeeze StopGradient Transpose Unflatten View""".split()
)
_VIEWS = """AsStrided Broadcast ExpandDims Flatten Reshape Slice Split Squeeze StopGradient
    Transpose Unflatten""".split()
# For those that take indices, which of their arguments has the axes.
_AXES = {"Gather": 0, "GatherAxis": 0, "Scatter": 1, "ScatterAxis": 1}
_SINGLE_AT_MOST = re.compile("Quantize|(Gather|BlockMasked|Segmented)Q?MM|QQMatmul|Hadamard")
_CHOICES = ("ArgPartition", "ArgReduce", "ArgSort")
_PRODUCTS = ("Matmul", "AddMM", "BlockMaskedMM", "GatherMM", "QuantizedMatmul", "GatherQMM")
# The first argument of these says what they do. The numbers are those of MLX's C++ enums.
_EXACT_KINDS = {"Reduce": (0, 1, 4, 5), "Scan": (0, 1), "Scatter": (0, 1, 4), "ScatterAxis": (1,)}


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: mx.Dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Primitive:
    name: str
    arguments: list[Any]
    inputs: list[Value]
    outputs: list[Value]

    @property
    def is_exact(self) -> bool:
        if self.name == "AsType":
            source, target = self.inputs[0].dtype, self.outputs[0].dtype
            return source == target or (is_float(source) and target.size > source.size)
        if self.name in _EXACT_KINDS:
            return self.arguments[0] in _EXACT_KINDS[self.name]
        return self.name in _EXACT

    @property
    def has_float64(self) -> bool:
        """False for those that would refuse it only once they run, which can hang MLX."""
        return not _SINGLE_AT_MOST.search(self.name)

    @property
    def is_product(self) -> bool:
        return self.name in (*_PRODUCTS, "Convolution")

    @property
    def is_choice(self) -> bool:
        """Whether it gives the places of some values, which ties leave open."""
        return self.name in _CHOICES and is_float(self.inputs[0].dtype)

    @property
    def terms(self) -> int:
        """How many values it adds up for one result."""
        if self.is_exact or not self.inputs:
            return 1
        first = self.inputs[0]
        if self.name == "Convolution":
            return math.prod(self.inputs[1].shape[1:])
        if self.name in (*_PRODUCTS, "Softmax"):
            return first.shape[-1]
        if self.name == "Scan":
            return first.shape[int(self.arguments[1])]
        return math.ceil(max(each.size for each in self.inputs) / max(self.outputs[0].size, 1))

    @property
    def flops(self) -> int:
        """Two for each term of a product. For the rest, one for each element."""
        if self.is_product:
            return 2 * self.outputs[0].size * self.terms
        if self.is_exact or self.name == "AsType":
            return 0
        return max(each.size for each in (*self.inputs, *self.outputs))


@dataclass(frozen=True)
class Graph:
    inputs: list[Value]
    outputs: list[Value]
    primitives: list[Primitive]

    def shown_by(self, value: Value, through: Sequence[str] = ()) -> int | None:
        """The place of the input that `value` is a view of, if it is one."""
        for primitive in reversed(self.primitives):
            if value in primitive.outputs and primitive.name in (*_VIEWS, *through):
                value = primitive.inputs[0]
        return self.inputs.index(value) if value in self.inputs else None

    def indices(self) -> Iterator[tuple[int, int]]:
        """The place of each input that is used as an index, and the length of that axis."""
        for primitive in (each for each in self.primitives if each.name in _AXES):
            source, *indices = primitive.inputs
            axes = primitive.arguments[_AXES[primitive.name]]
            for axis, index in zip(
                axes if isinstance(axes, list | tuple) else [axes], indices, strict=False
            ):
                if (place := self.shown_by(index, ["AsType", "Contiguous"])) is not None:
                    yield place, source.shape[axis]


def graph_of(function: Callable[..., Sequence[mx.array]], arrays: Sequence[mx.array]) -> Graph:
    """For arrays like `arrays`."""
    entries: list[dict[str, Any]] = []
    blanks = (mx.zeros(each.shape, each.dtype) for each in arrays)
    mx.export_function(entries.append, function, *blanks)

    def values(entry: dict[str, Any], key: str) -> list[Value]:
        return [Value(*each) for each in entry[key]]

    by_type = {entry["type"]: entry for entry in entries}
    primitives = [
        Primitive(each["name"], each["arguments"], values(each, "inputs"), values(each, "outputs"))
        for each in entries
        if each["type"] == "primitive"
    ]
    inputs, outputs = (values(by_type[key], key) for key in ("inputs", "outputs"))
    return Graph(inputs, outputs, primitives)


def is_float(dtype: mx.Dtype) -> bool:
    return bool(mx.issubdtype(dtype, mx.floating))
