"""The sum of each row of `x[rows,cols]`, or with `op=max` its largest element."""

from dataclasses import dataclass
from typing import Any, Self

from autoresearch.task import Array, Expected, Operand, Values, roundings_of_sum

from .rows import RowTask, X, telling_places

_OPS = ("sum", "max")


@dataclass(frozen=True, kw_only=True)
class Reduce(RowTask):
    name = "reduce"
    own_distributions = ("peaked",)

    op: str = "sum"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_choice("op", _OPS)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (X,)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", ("rows",)),)

    @property
    def flops(self) -> int:
        return self.rows * self.cols

    def generate(self, values: Values) -> tuple[Array, ...]:
        # The wider formats get values that would not survive a detour through float16.
        large = 16 if self.dtype == "float16" else 2**18
        sink = 1024 * large if self.op == "max" else 0  # Under a careless starting value.
        x = values.array(self.shape(X), large=large, small=1 / large, sink=sink)
        if values.distribution == "peaked":  # One element decides each row, so none may be lost.
            rows = values.xp.arange(self.rows, device=x.device)
            x[rows, telling_places(values, self.rows, self.cols)] = 1000
        return (x,)

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        (x,) = inputs
        if self.op == "max":
            value = xp.max(x, axis=-1)
            return (Expected(value, xp.abs(value), 0),)
        value, roundings = xp.sum(x, axis=-1), roundings_of_sum(self.cols)
        terms = xp.sqrt(xp.sum(x * x, axis=-1))
        return (Expected(value, xp.abs(value), roundings, roundings * terms),)

    def variants(self) -> list[Self]:
        return [self.with_option("op", other) for other in _OPS if other != self.op]
