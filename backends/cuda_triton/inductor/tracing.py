"""A function as a graph whose inputs are all tensors, and whose outputs are new and contiguous."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from . import Untranslatable
from .products import Decompositions
from .scalars import Followed

Example = torch.Tensor | float
aten = torch.ops.aten
_LONGEST_CONSTANT = 8
# Where float inputs are tried. The first suits a probability too, and is no special value.
_USUAL, _OTHERS = 0.6137, (0.5291, 1.37e-4, 41.7, -0.83)
_FILLS = (aten.full.default, aten.scalar_tensor.default)
_LOST = (
    "a float input steers the code, or goes through more than + - * / ** in Python, which would "
    "build its value in: write `x ** 0.5` for `math.sqrt(x)`, or make it a tensor"
)


@dataclass(frozen=True)
class Traced:
    graph: GraphModule
    inputs: list[torch.Tensor]
    """Fake tensors: one for each of `arrays`, and then one for each of `scalars`."""
    arrays: list[str]
    scalars: list[str]
    """Python expressions of the float inputs, such as `(1 - beta)`."""


def trace(
    function: Callable[..., Any],
    examples: Mapping[str, Example],
    device: str,
    table: Decompositions,
) -> Traced:
    """Call in a `FakeTensorMode`."""
    tensors = {name: each for name, each in examples.items() if isinstance(each, torch.Tensor)}
    # Inductor would fetch a tensor with no axes to the host, so each gets one.
    inputs = [torch.empty(t.shape or (1,), dtype=t.dtype, device=device) for t in tensors.values()]

    def probed(near: float) -> tuple[GraphModule, dict[float, str]]:
        seen: dict[float, str] = {}
        floats = {
            name: Followed(near * (1 - abs(near) % 0.1 / (place + 2) ** 0.5), name, seen)
            for place, (name, each) in enumerate(examples.items())
            if not isinstance(each, torch.Tensor)
        }

        def whole(*given: torch.Tensor) -> list[torch.Tensor]:
            arrays = {n: x.view(t.shape) for (n, t), x in zip(tensors.items(), given, strict=True)}
            with _NumbersAsFills():
                results = tree_leaves(function(*map((arrays | floats).get, examples)))
            return [each.clone(memory_format=torch.contiguous_format) for each in results]

        try:
            graph = make_fx(whole, table, _error_on_data_dependent_ops=False)(*inputs)
        except fake_tensor.DataDependentOutputException:
            raise Untranslatable("the function reads a tensor's value in Python") from None
        except fake_tensor.DynamicOutputShapeException:
            raise Untranslatable("the size of a result depends on the inputs' values") from None
        if any(each._version for each in inputs):
            raise Untranslatable("the function changes one of its inputs")
        if any(map(_is_random, graph.graph.nodes)):
            raise Untranslatable("the function draws random numbers")
        _free_constants(graph)
        return graph, seen

    graph, seen = probed(_USUAL)
    if not seen:
        return Traced(graph, inputs, list(tensors), [])
    # A number that differs between two traces came from a float input.
    varying = _varying(graph, seen, *probed(_OTHERS[0]))
    for far in _OTHERS[1:]:
        try:
            twin = probed(far)
        except (ArithmeticError, AssertionError, RuntimeError, TypeError, ValueError):
            continue  # The function does not take such a value.
        if _varying(graph, seen, *twin) != varying:
            raise Untranslatable(_LOST)
    scalars = list(dict.fromkeys(varying.values()))
    count = len(inputs)

    def with_scalars(*given: torch.Tensor) -> Any:
        named = dict(zip(scalars, given[count:], strict=True))
        places = {place: named[expression].view(()) for place, expression in varying.items()}
        return _Substituting(graph, places).run(*given[:count])

    inputs += [torch.empty(1, dtype=torch.float32, device=device) for _ in scalars]
    general = make_fx(with_scalars)(*inputs)
    _free_constants(general)
    return Traced(general, inputs, list(tensors), scalars)


class _NumbersAsFills(TorchFunctionMode):
    """Even a fake `torch.tensor(0.5, device="cuda")` keeps its value, and so asks for a card."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.tensor, torch.as_tensor):
            match args:
                case [int() | float() as number]:
                    return torch.full((), number, **(kwargs or {}))
                case [[int() | float() as number]]:
                    return torch.full((1,), number, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _free_constants(graph: GraphModule) -> None:
    """Buffers would become inputs. Inductor writes out a plain attribute, if it is a short list."""
    vars(graph).update(graph._buffers)
    graph._buffers.clear()
    for node in graph.graph.find_nodes(op="get_attr"):
        held = getattr(graph, str(node.target))
        if not isinstance(held, torch.Tensor):
            raise Untranslatable("the function has control flow that depends on a tensor")
        if held.ndim > 1 or held.numel() > _LONGEST_CONSTANT:
            raise Untranslatable("the function holds a tensor that is not among its inputs")


def _is_random(node: Node) -> bool:
    seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return seeded and "attention" not in node.name  # Which has the tag for its optional dropout.


def _varying(
    graph: GraphModule, seen: dict[float, str], twin: GraphModule, twin_seen: dict[float, str]
) -> dict[tuple[Node, float], str]:
    nodes, others = list(graph.graph.nodes), list(twin.graph.nodes)
    lost = Untranslatable(_LOST)
    if [node.target for node in nodes] != [node.target for node in others]:
        raise lost
    varying = {}
    for node, other in zip(nodes, others, strict=True):
        leaves = (tree_leaves((each.args, each.kwargs)) for each in (node, other))
        for one, two in zip(*leaves, strict=True):
            if isinstance(one, Node) or repr(one) == repr(two):
                continue
            if one not in seen or seen[one] != twin_seen.get(two):
                raise lost
            varying[node, one] = seen[one]
        if node.op == "get_attr":  # `torch.tensor([a, b])` holds the value where no node shows it.
            one, two = (getattr(owner, str(node.target)) for owner in (graph, twin))
            with fake_tensor.unset_fake_temporarily():
                if not torch.equal(one, two):
                    raise lost
    return varying


class _Substituting(Interpreter):
    """Runs a graph with tensors in place of some of its numbers."""

    def __init__(self, graph: GraphModule, places: dict[tuple[Node, float], torch.Tensor]) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._places = places
        self._changed = {node for node, _ in places}

    def run_node(self, node: Node) -> Any:
        if node not in self._changed:
            return super().run_node(node)
        operation: Any = node.target
        args, keywords = tree_map(
            lambda leaf: self._places.get((node, leaf), leaf) if isinstance(leaf, float) else leaf,
            self.fetch_args_kwargs_from_env(node),
        )
        usual = node.meta["val"]
        if operation in _FILLS:
            return args[-1].to(usual.dtype).expand(usual.shape)
        if isinstance(alpha := keywords.get("alpha"), torch.Tensor) and len(args) == 2:
            args, keywords = (args[0], args[1] * alpha), {}
        packet = operation.overloadpacket
        for overload in (operation, *(getattr(packet, name) for name in packet.overloads())):
            if _takes(overload._schema, args, keywords):
                return overload(*args, **keywords).to(usual.dtype)
        raise Untranslatable(f"torch builds the value of a float input into `{packet.__name__}`")


def _takes(schema: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether it has a tensor wherever the arguments do. Otherwise it would read their values."""
    types = {each.name: str(each.type) for each in schema.arguments}
    given = dict(zip(types, args, strict=False)) | keywords
    return not any(each.is_out for each in schema.arguments) and all(
        "Tensor" in types.get(name, "")
        for name, value in given.items()
        if isinstance(value, torch.Tensor)
    )
