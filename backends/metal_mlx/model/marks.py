"""Arrays that remember how they were made, so that whatever takes one can fuse with its maker.

A marked array is a real one with the right value. MLX is lazy, so if its taker starts again from
the mark and nothing else wants the value, that is never computed. Fusing is therefore sound
whatever the model's own code does between the two.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import mlx.core as mx

Note = TypeVar("Note")

_IN_PLACE = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_assign = mx.array.__setitem__


class Marked(mx.array):
    __slots__ = ("note",)
    note: Any

    def __add__(self, other: Any) -> Any:
        if isinstance(other, mx.array) and other.shape == self.shape and other.dtype == self.dtype:
            if type(self.note) is Product:
                return self.note.plus(other)
            if note := note_of(other, Product):
                return note.plus(self)
        return mx.array.__add__(self, other)

    __radd__ = __add__


@dataclass(slots=True)
class Product:
    plus: Callable[[mx.array], mx.array]
    """The same product with a residual, in one launch."""


def marked(value: mx.array, note: object) -> mx.array:
    array = Marked(value)
    _assign(array, ..., value)  # The constructor made a copy, which this turns into a view.
    array.note = note
    return array


def note_of(array: object, kind: type[Note]) -> Note | None:
    note = getattr(array, "note", None) if type(array) is Marked else None
    return note if type(note) is kind else None


def _forgetting(name: str) -> Callable[..., Any]:
    def change(self: Marked, *arguments: object) -> Any:
        self.note = None
        return getattr(mx.array, name)(self, *arguments)

    return change


for _name in ("__setitem__", *(f"__i{operator}__" for operator in _IN_PLACE)):
    setattr(Marked, _name, _forgetting(_name))
