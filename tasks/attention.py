"""Attention: `softmax(q @ k.T / sqrt(head_dim)) @ v` for each head.

With `causal=true`, the default, query `i` sees keys 0 to `i`. `heads` is a multiple of `kv_heads`,
and query head `h` reads key and value head `h // (heads // kv_heads)`. The softmax's weights may be
rounded to the dtype.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from autoresearch.task import CHUNK_ELEMENTS, Array, Expected, Operand, Sizes, Values

from .heads import KV_AXES, HeadsTask, Keys


@dataclass(frozen=True, kw_only=True)
class Attention(HeadsTask):
    name = "attention"
    own_distributions = ("peaked",)
    random_limits: ClassVar[Sizes] = {
        "batch": 3,
        "heads": 12,
        "kv_heads": 4,
        "seq": 700,
        "head_dim": 160,
    }

    causal: bool = True

    @property
    def inputs(self) -> tuple[Operand, ...]:
        q = Operand("q", ("batch", "heads", "seq", "head_dim"))
        return (q, Operand("k", KV_AXES), Operand("v", KV_AXES))

    @property
    def flops(self) -> int:
        pairs = self.seq * (self.seq + 1) // 2 if self.causal else self.seq * self.seq
        return 4 * self.batch * self.heads * pairs * self.head_dim

    def generate(self, values: Values) -> tuple[Array, ...]:
        q, k, v = self.draw(values)
        if values.distribution == "peaked":  # On the keys either side of the causal mask's edge.
            grouped = values.xp.reshape(q, (self.batch, self.kv_heads, self.group, *q.shape[2:]))
            self.aim(grouped, k[:, :, None])
            self.aim(grouped[..., :-1, :], k[:, :, None, 1:])
        return q, k, v

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        q, k, v = inputs
        keys, places = Keys(xp, k, v, self.dtype), xp.arange(self.seq, device=q.device)
        value, scale, roundings = xp.empty_like(q), xp.empty_like(q), xp.empty_like(q[..., :1])
        step = max(1, CHUNK_ELEMENTS // math.prod(q.shape[:3]))
        for start in range(0, self.seq, step):
            rows = slice(start, start + step)
            end = min(self.seq, start + step) if self.causal else self.seq
            hidden = places[:end] > places[rows, None] if self.causal else None
            part = keys.attend(q[:, :, rows], end, hidden)
            value[:, :, rows], scale[:, :, rows] = part.value, part.scale
            roundings[:, :, rows] = part.roundings
        return (Expected(value, scale, roundings),)

    def awkward_sizes(self) -> list[Sizes]:
        shapes = [
            (2, 4, 2, 77, 40),
            (1, 1, 1, 1, 1),
            (1, 6, 2, 130, 64),
            (3, 3, 1, 5, 128),
            (1, 2, 2, 257, 256),
            (1, 1, 1, 4099, 32),
            (8200, 8, 4, 3, 8),
        ]
        return [dict(zip(self.size_names, shape, strict=True)) for shape in shapes]

    def variants(self) -> list[Self]:
        return [self.with_option("causal", not self.causal)]

    def miniature(self) -> Self:
        batch, kv_heads = min(self.batch, 2), min(self.kv_heads, 2)
        heads = kv_heads * min(self.group, 3)
        seq = min(self.seq, math.isqrt(110_000 // (batch * heads)))
        return self.resized({"batch": batch, "heads": heads, "kv_heads": kv_heads, "seq": seq})
