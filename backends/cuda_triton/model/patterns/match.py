"""A pattern's claim that a task gives some of a graph's values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from autoresearch.task import Option

from .nodes import origin

FEW_ROWS = 16
"""Up to here a product streams its weight, and what is fused into it costs nothing."""


def _call(value: Any, method: str, *args: Any) -> Any:
    return getattr(value, method)(*args)


@dataclass(frozen=True)
class Feed:
    """A node's value after some tensor methods, which can be run or put into the graph."""

    node: Node
    steps: tuple[tuple[Any, ...], ...] = ()

    @classmethod
    def of(cls, node: Node, *shape: Any) -> "Feed":
        """Contiguous in `shape`. Equal for all views of one tensor, so that one copy serves."""
        return cls(origin(node)).then("reshape", *shape).then("contiguous")

    def then(self, method: str, *args: Any) -> "Feed":
        return Feed(self.node, (*self.steps, (method, *args)))

    def resolve(self, read: Callable[[Node], Any], call: Callable[..., Any] = _call) -> Any:
        value = read(self.node)
        for method, *args in self.steps:
            args = [each.resolve(read, call) if isinstance(each, Feed) else each for each in args]
            value = call(value, method, *args)
        return value


@dataclass(frozen=True)
class Match:
    task: str
    feeds: Mapping[str, Feed | float | None]
    """By the names of the task's inputs. None for one that an option leaves out."""
    outputs: tuple[Node, ...]
    options: Mapping[str, Option] = field(default_factory=dict)
    writes: tuple[Node, ...] = ()
    """The nodes that change the task's mutable inputs."""
    left: str = ""
    """Why a kernel would not pay here, if it would not."""
