"""Keeps float inputs as arguments, where a trace would build their example values in."""

import operator
import sys
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from . import Untranslatable

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "pow": "**"}
# These give the same for many values, so comparing traces need not show that they were asked.
_QUESTIONS = "lt le gt ge eq ne bool int trunc floor ceil round floordiv rfloordiv".split()


class Followed(float):
    """A float that knows the Python expression which gave it, and enters that in `seen`."""

    expression: str
    seen: dict[float, str]

    def __new__(cls, value: float, expression: str, seen: dict[float, str]) -> Self:
        self = super().__new__(cls, value)
        self.expression, self.seen = expression, seen
        for form in (float(value), float(np.float32(value))):  # Some operations round it first.
            seen.setdefault(form, expression)
        return self

    def __neg__(self) -> "Followed":
        return Followed(-float(self), f"(-{self.expression})", self.seen)


def _arithmetic(name: str, *, reflected: bool) -> Callable[[Followed, Any], Any]:
    def method(self: Followed, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        pair = (other, self) if reflected else (self, other)
        left, right = (getattr(each, "expression", f"({each!r})") for each in pair)
        value = getattr(operator, name)(*map(float, pair))
        return Followed(value, f"({left} {_ARITHMETIC[name]} {right})", self.seen)

    return method


def _question(name: str) -> Callable[..., Any]:
    def method(self: Followed, *other: Any) -> Any:
        answer = getattr(float, f"__{name}__")(self, *other)
        # torch's own questions check that an argument is valid.
        asker = sys._getframe(1).f_globals.get("__name__", "")
        if answer is not NotImplemented and asker.partition(".")[0] != "torch":
            raise Untranslatable(f"the function compares or rounds `{self.expression}` in Python")
        return answer

    return method


for _name in _ARITHMETIC:
    setattr(Followed, f"__{_name}__", _arithmetic(_name, reflected=False))
    setattr(Followed, f"__r{_name}__", _arithmetic(_name, reflected=True))
for _name in _QUESTIONS:
    setattr(Followed, f"__{_name}__", _question(_name))
