"""Matrix product: `a[m,k] @ b[k,n]`, or `b[n,k]` with `layout=linear`; `bias=true` adds a row."""

from dataclasses import dataclass
from typing import Any, Self

from autoresearch.task import Array, Expected, Operand, Sizes, Task, Values, roundings_of_sum

_LAYOUTS = ("standard", "linear")


@dataclass(frozen=True, kw_only=True)
class Gemm(Task):
    name = "gemm"
    size_names = ("m", "n", "k")

    m: int
    n: int
    k: int
    layout: str = "standard"
    bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_choice("layout", _LAYOUTS)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        b = Operand("b", ("n", "k") if self.layout == "linear" else ("k", "n"))
        return (Operand("a", ("m", "k")), b, *([Operand("bias", ("n",))] if self.bias else []))

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("c", ("m", "n")),)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def generate(self, values: Values) -> tuple[Array, ...]:
        # The wider formats get values that would not survive a detour through float16.
        large = 8 if self.dtype == "float16" else 2**18
        scales = (large, large, large * large)
        return tuple(
            values.array(self.shape(operand), large=scale, small=1 / scale)
            for operand, scale in zip(self.inputs, scales, strict=False)
        )

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        a, b, *bias = inputs
        b = b.T if self.layout == "linear" else b
        value, squares = a @ b, (a * a) @ (b * b)
        if bias:
            value, squares = value + bias[0], squares + bias[0] * bias[0]
        # Where terms cancel, errors follow the size of the terms and not of their sum.
        scale = xp.maximum(xp.abs(value), xp.sqrt(squares))
        return (Expected(value, scale, roundings_of_sum(self.k)),)

    def awkward_sizes(self) -> list[Sizes]:
        shapes = [
            (33, 67, 45),
            (1, 1, 1),
            (1, 257, 130),
            (259, 1, 70),
            (130, 135, 1),
            (17, 19, 16411),
            (1100, 530, 272),
            (70001, 9, 24),
        ]
        return [dict(zip(self.size_names, shape, strict=True)) for shape in shapes]

    def variants(self) -> list[Self]:
        return [self.with_option("layout", other) for other in _LAYOUTS if other != self.layout]

    def miniature(self) -> Self:
        m, n = min(self.m, 264), min(self.n, 136)
        return self.resized({"m": m, "n": n, "k": min(self.k, 16411 if m * n < 1024 else 200)})
