"""Rotary position embedding: each pair `(a, b)` of a head becomes `(a*cos - b*sin, b*cos + a*sin)`.

Pair `i` is elements `i` and `i + head_dim/2`, or with `interleaved=true`, `2i` and `2i + 1`.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from autoresearch.task import Array, Expected, Operand, Sizes, Task, Values

_X = Operand("x", ("batch", "heads", "seq", "head_dim"))
_COS = Operand("cos", ("seq", "head_dim // 2"))


@dataclass(frozen=True, kw_only=True)
class Rope(Task):
    name = "rope"
    size_names = _X.axes
    random_limits: ClassVar[Sizes] = {"batch": 4, "heads": 12}

    batch: int
    heads: int
    seq: int
    head_dim: int
    interleaved: bool = False

    @property
    def multiples(self) -> dict[str, str]:
        return {"head_dim": "2"}

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (_X, _COS, Operand("sin", _COS.axes))

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", _X.axes),)

    @property
    def flops(self) -> int:
        return 3 * self.elements(_X)

    def generate(self, values: Values) -> tuple[Array, ...]:
        # The wider formats get values that would not survive a detour through float16.
        large = 1000 if self.dtype == "float16" else 2**18
        angles = values.array(self.shape(_COS))
        angles *= 3
        x = values.array(self.shape(_X), large=large, small=1 / large)
        return x, values.xp.cos(angles), values.xp.sin(angles)

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        x, cos, sin = inputs
        half = self.head_dim // 2
        first, second = slice(half), slice(half, None)
        if self.interleaved:
            first, second = slice(0, None, 2), slice(1, None, 2)
        value, scale = xp.empty_like(x), xp.empty_like(x)
        for own, other, factor in ((first, second, -sin), (second, first, sin)):
            straight, crossed = x[..., own] * cos, x[..., other] * factor
            value[..., own] = straight + crossed
            # A kernel may round each product, as Transformers does.
            scale[..., own] = xp.abs(straight) + xp.abs(crossed)
        return (Expected(value, scale, 2),)

    def awkward_sizes(self) -> list[Sizes]:
        shapes = [
            (2, 3, 37, 22),
            (1, 1, 1, 2),
            (3, 5, 1, 128),
            (1, 2, 130, 80),
            (2, 1, 5, 1030),
            (1, 1, 70001, 8),
            (8200, 8, 2, 8),
        ]
        return [dict(zip(self.size_names, shape, strict=True)) for shape in shapes]

    def variants(self) -> list[Self]:
        return [self.with_option("interleaved", not self.interleaved)]

    def miniature(self) -> Self:
        batch, heads = min(self.batch, 2), min(self.heads, 3)
        seq = min(self.seq, 222 // (batch * heads))
        return self.resized({"batch": batch, "heads": heads, "seq": seq})
