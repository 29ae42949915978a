"""Norms, activations and rotations, told by their values however they are spelt.

A walk finds the nodes between one tensor and another, and admits only arithmetic with no
thresholds of its own, so that agreement on a probe means agreement everywhere.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from . import nodes
from .nodes import between, example, inputs, is_tensor, name, origin, shape, sources
from .probing import agree, noise, probe

_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal"}
_REDUCTIONS = {"mean", "sum", "var", "norm", "linalg_vector_norm", "layer_norm", "rms_norm"}
POINTWISE = _ARITHMETIC | {"exp", "tanh", "erf", "sigmoid", "silu", "gelu", "relu"}
_ROTATING = nodes.MOVES | {"add", "sub", "neg", "cat", "stack"}

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
_DEFAULT_EPS = (1e-5, torch.finfo(torch.float32).eps)
"""Of `layer_norm` and `rms_norm`."""
_ERROR = 2e-5
"""An eighth of the gap between the two GELUs."""


@dataclass(frozen=True)
class Norm:
    kind: str
    x: Node
    weight: Node
    bias: Node | None
    eps: float


@dataclass(frozen=True)
class Rotation:
    style: str
    x: Node
    cos: Node
    sin: Node
    halved: bool
    """Whether `cos` and `sin` have one element a pair."""


def activation(end: Node, x: Node) -> str | None:
    """The function of `x` that `end` is. `x` is among its `sources` through `POINTWISE`."""
    far = torch.logspace(-3, 5, 65, dtype=torch.float32, device="cpu")
    grid = torch.cat([3 * noise(256, seed=0), far, -far])
    found = probe(end, {x: grid})
    for kind, function in _ACTIVATIONS.items():
        if agree(found, function(grid), _ERROR * grid.abs()):
            return kind
    return None


def norm(end: Node) -> Norm | None:
    """The weighted norm over the last axis that `end` is."""
    if len(shape(end)) < 2 or not nodes.is_static(row := shape(end)[-1:]):
        return None

    def is_vector(node: Node) -> bool:
        return is_tensor(node) and shape(node) == row

    for x in sources(end, _ARITHMETIC | _REDUCTIONS | {"unsqueeze", "contiguous"}, is_vector):
        if example(x).dtype != example(end).dtype:
            continue
        vectors = _vectors(end, x, is_vector)
        inside = between([end], [x, *vectors])
        reduces = any(name(node) in _REDUCTIONS for node in inside)
        if reduces and len(vectors) in (1, 2) and (found := _norm(end, x, vectors, inside)):
            return found
    return None


def rotations(q: Node, k: Node) -> tuple[Rotation, Rotation] | None:
    """The rotation by the same angles that gave both. Their last axis is a head's."""
    angles = sorted(_factors(q) & _factors(k))
    if len(angles) == 2 and (of_q := _rotation(q, angles)) and (of_k := _rotation(k, angles)):
        return (of_q, of_k) if (of_q.style, of_q.cos) == (of_k.style, of_k.cos) else None
    return None


def _vectors(end: Node, x: Node, is_vector: Callable[[Node], bool]) -> list[Node]:
    """The weight and bias as they are stored, before any cast or offset."""
    found, waiting = set(), [end]
    while waiting:
        node = waiting.pop()
        derived = (name(node) in _ARITHMETIC or nodes.is_cast(node)) and len(inputs(node)) == 1
        if is_vector(node) and not derived:
            found.add(node)
        elif node is not x:
            waiting += inputs(node)
    return sorted(found)


def _norm(end: Node, x: Node, vectors: list[Node], inside: list[Node]) -> Norm | None:
    *leading, cols = shape(x)
    # Rows from far under any eps to far over it, and off centre.
    scales = torch.logspace(-8, 3, 12, dtype=torch.float32, device="cpu")[:, None]
    rows = (noise(*[2] * (len(leading) - 1), 12, cols, seed=0) + 0.5) * scales
    given = {node: noise(cols, seed=seed) for seed, node in enumerate(vectors, start=1)}
    found = probe(end, given | {x: rows})
    constants = tree_leaves([(node.args, node.kwargs) for node in inside])
    small = [each for each in constants if isinstance(each, float) and 0 < each < 1]
    for eps in (*small, *_DEFAULT_EPS):
        guesses = []
        if len(vectors) == 1:
            normed, weight = functional.rms_norm(rows, [cols], eps=eps), vectors[0]
            guesses.append((Norm("rms", x, weight, None, eps), normed * given[weight]))
            guesses.append((Norm("rms_offset", x, weight, None, eps), normed * (1 + given[weight])))
        for weight, bias in itertools.permutations(vectors, 2):
            wanted = functional.layer_norm(rows, [cols], given[weight], given[bias], eps)
            guesses.append((Norm("layer", x, weight, bias, eps), wanted))
        for guess, wanted in guesses:
            if agree(found, wanted, _ERROR * wanted.abs().amax(-1, keepdim=True)):
                return guess
    return None


def _factors(end: Node) -> set[Node]:
    """What is multiplied in the last products before `end`."""
    found: set[Node] = set()
    seen, waiting = set(), [end]
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        if name(node) in _ROTATING or nodes.is_cast(node):
            waiting += inputs(node)
        found |= {origin(factor) for factor, _ in nodes.pair(node, "mul")}
    return found


def _rotation(end: Node, angles: list[Node]) -> Rotation | None:
    batch, *_, width = shape(end)
    if not all(nodes.is_static(shape(node)) and shape(node) for node in angles):
        return None
    halved = shape(angles[0])[-1] * 2 == width
    own_width = width // 2 if halved else width
    if width % 2 or any(nodes.elements(n) not in (own_width, batch * own_width) for n in angles):
        return None
    given = {node: noise(*shape(node), seed=seed) for seed, node in enumerate(angles, start=1)}
    values = noise(*shape(end), seed=0)
    heads = values.reshape(batch, -1, width)
    turned = {
        "half": torch.cat([-heads[..., width // 2 :], heads[..., : width // 2]], -1),
        "interleaved": torch.stack([-heads[..., 1::2], heads[..., ::2]], -1).flatten(-2),
    }

    def spread(node: Node, style: str) -> torch.Tensor:
        angle = given[node].reshape(-1, 1, own_width)
        if not halved:
            return angle
        return angle.repeat(1, 1, 2) if style == "half" else angle.repeat_interleave(2, -1)

    for x in sources(end, _ROTATING | {"mul"}, lambda node: origin(node) in angles):
        if example(x).dtype != example(end).dtype:
            continue
        found = probe(end, given | {x: values})
        for style, (cos, sin) in itertools.product(turned, itertools.permutations(angles)):
            wanted = heads * spread(cos, style) + turned[style] * spread(sin, style)
            if agree(found, wanted.reshape(values.shape), _ERROR):
                return Rotation(style, x, cos, sin, halved)
    return None
