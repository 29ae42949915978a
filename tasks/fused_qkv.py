"""The three products before attention: `h @ w_q.T`, `h @ w_k.T` and `h @ w_v.T`, where
`h = norm(x)`. With `bias=true` each has a bias.

The inputs of a part that is off are left out. `norm=rms` is
`x / sqrt(mean(x * x) + eps) * norm_weight`, `rms_offset` has `1 + norm_weight`, and `layer` is
layer normalisation, where a row's mean may dwarf its spread. Every step may be rounded to the
dtype.
"""

from dataclasses import dataclass
from typing import Any, Self

from autoresearch.task import Expected, Operand, Scalar, Sizes

from .normed import NormedProducts, X

_WIDTHS = {"q": "n_q", "k": "n_kv", "v": "n_kv"}


@dataclass(frozen=True, kw_only=True)
class FusedQkv(NormedProducts):
    name = "fused_qkv"
    size_names = ("m", "n_q", "n_kv", "k")

    n_q: int
    n_kv: int

    @property
    def inputs(self) -> tuple[Operand | Scalar, ...]:
        return (
            X,
            *(Operand(f"w_{part}", (n, "k")) for part, n in _WIDTHS.items()),
            *(Operand(f"bias_{part}", (n,)) for part, n in _WIDTHS.items() if self.bias),
            *self.norm_inputs,
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return tuple(Operand(part, ("m", n)) for part, n in _WIDTHS.items())

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        named = {each.name: value for each, value in zip(self.inputs, inputs, strict=True)}
        layers = [(named[f"w_{part}"], named.get(f"bias_{part}")) for part in _WIDTHS]
        return tuple(self.products(xp, named, *layers))

    def awkward_sizes(self) -> list[Sizes]:
        shapes = [
            (3, 67, 21, 45),
            (1, 1, 1, 1),
            (1, 9, 130, 136),
            (16, 24, 8, 1056),
            (9, 13, 3, 16424),
            (1, 70001, 33, 24),
            (130, 135, 17, 70),
        ]
        return [dict(zip(self.size_names, shape, strict=True)) for shape in shapes]

    def miniature(self) -> Self:
        n_q, n_kv = min(self.n_q, 40), min(self.n_kv, 24)
        k = min(self.k, 1056 if n_q + 2 * n_kv < 48 else 264)
        return self.resized({"m": min(self.m, 17), "n_q": n_q, "n_kv": n_kv, "k": k})
