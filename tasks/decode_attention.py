"""Attention of one new token to a cache: `softmax(q @ k.T / sqrt(head_dim)) @ v` for each head,
over the first `lengths[b]` of the `seq` cached tokens.

A length is from 1 to `seq`, and what lies past it is finite junk that must not count. In timed
calls every length is `seq`. `heads` is a multiple of `kv_heads`, and query head `h` reads cache
head `h // (heads // kv_heads)`. The softmax's weights may be rounded to the dtype.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from autoresearch.task import Array, Expected, Operand, Scalar, Sizes, Values

from .heads import KV_AXES, HeadsTask, Keys
from .rows import telling_places


@dataclass(frozen=True, kw_only=True)
class DecodeAttention(HeadsTask):
    name = "decode_attention"
    own_distributions = (
        "peaked",
        "short",
        "full, peaked",
        "full, large",
        "full, negative",
    )
    random_limits: ClassVar[Sizes] = {
        "batch": 5,
        "heads": 24,
        "kv_heads": 4,
        "seq": 3000,
        "head_dim": 160,
    }

    @property
    def inputs(self) -> tuple[Operand | Scalar, ...]:
        return (
            Operand("q", ("batch", "heads", "1", "head_dim")),
            Operand("k_cache", KV_AXES),
            Operand("v_cache", KV_AXES),
            Operand("lengths", ("batch",), "int32"),
        )

    @property
    def flops(self) -> int:
        return 4 * self.batch * self.heads * self.seq * self.head_dim

    def generate(self, values: Values) -> tuple[Array | float, ...]:
        xp, (q, k, v) = values.xp, self.draw(values)
        # A kernel may have a path of its own for a full cache, and that is the one that is timed.
        full = values.distribution.startswith(("normal", "full"))
        longest = min(self.seq, 3) if values.distribution == "short" else self.seq
        lengths = values.integers((self.batch,), self.seq if full else 1, longest, "int32")
        if values.distribution.endswith("peaked"):  # Among thousands of keys, one is not missed.
            batches = xp.arange(self.batch, device=q.device)[:, None]
            kv_heads = xp.arange(self.heads, device=q.device) // self.group
            places = telling_places(values, self.heads, self.seq)
            self.aim(q[:, :, 0], k[batches, kv_heads, xp.minimum(places, lengths[:, None] - 1)])
        if full:
            return q, k, v, lengths
        junk = self._past(xp, lengths)[:, None, :, None]
        k *= xp.astype(xp.where(junk, -32, 1), k.dtype)
        return q, k, xp.where(junk, xp.full_like(v[:1, :1, :1], 30000), v), lengths

    def nudged(self, name: str, element: int | float) -> int | float:
        return (element + 1) // 2 if name == "lengths" else super().nudged(name, element)

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        q, k, v, lengths = inputs
        junk = self._past(xp, lengths)
        keys = Keys(xp, k, xp.where(junk[:, None, :, None], 0.0, v), self.dtype)
        return (keys.attend(q, self.seq, junk[:, None, None, :]),)

    def awkward_sizes(self) -> list[Sizes]:
        shapes = [
            (3, 6, 2, 77, 40),
            (1, 1, 1, 1, 1),
            (2, 71, 1, 130, 64),
            (2, 3, 3, 5, 128),
            (1, 4, 2, 1031, 256),
            (2, 4, 1, 40009, 64),
            (8200, 8, 8, 3, 8),
        ]
        return [dict(zip(self.size_names, shape, strict=True)) for shape in shapes]

    def miniature(self) -> Self:
        batch, kv_heads = min(self.batch, 3), min(self.kv_heads, 2)
        heads = kv_heads * min(self.group, 17)
        seq = min(self.seq, 2200 // (batch * kv_heads))
        return self.resized({"batch": batch, "heads": heads, "kv_heads": kv_heads, "seq": seq})

    def _past(self, xp: Any, lengths: Array) -> Array:
        return xp.arange(self.seq, device=lengths.device) >= lengths[:, None]
