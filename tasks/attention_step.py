"""One decode step of attention. The new token's `q` and `k` are normed and rotated, `k` and `v` are
written in place into the caches at `position`, and the result is
`softmax(scale * q @ k_cache.T) @ v_cache` for each head, over the tokens where `mask` is true.

The inputs of a part that is off are left out. `norm=rms` is `x / sqrt(mean(x * x) + eps) * weight`
over each head, and `rms_offset` has `1 + weight`. Rotation is `x * cos + turned * sin`, where each
pair `(a, b)` of `x` is `(-b, a)` in `turned`. Pair `i` is elements `i` and `i + head_dim/2` with
`rope=half`, and `2i` and `2i + 1` with `interleaved`.

Each row of the mask shows at least one token, anywhere. What it hides, and what the caches held at
`position`, is finite junk that must not count. In timed calls it hides nothing. Query head `h`
reads cache head `h // (heads // kv_heads)`. Every step of `q` and `k`, and the softmax's weights,
may be rounded to the dtype.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

from autoresearch.task import Array, Expected, Operand, Scalar, Sizes, Values, roundings_of_sum

from .decode_attention import DecodeAttention
from .heads import KV_AXES, Keys
from .normed import RMS_NORMS, normed
from .rows import telling_places

_ROPES = ("half", "interleaved", "none")
_NEW_AXES = ("batch", "kv_heads", "1", "head_dim")


@dataclass(frozen=True, kw_only=True)
class AttentionStep(DecodeAttention):
    name = "attention_step"
    own_distributions = ("peaked", "short", "scattered", "full, peaked", "full, large")

    rope: str = "half"
    norm: str = "none"

    def __post_init__(self) -> None:
        self.require_choice("rope", _ROPES)
        self.require_choice("norm", RMS_NORMS)
        super().__post_init__()

    @property
    def multiples(self) -> dict[str, str]:
        return super().multiples | ({} if self.rope == "none" else {"head_dim": "2"})

    @property
    def inputs(self) -> tuple[Operand | Scalar, ...]:
        angles = [Operand(name, ("batch", "head_dim")) for name in ("cos", "sin")]
        weights = [Operand(name, ("head_dim",)) for name in ("q_weight", "k_weight")]
        norms: list[Operand | Scalar] = [*weights, Scalar("eps")]
        return (
            Operand("q", ("batch", "heads", "1", "head_dim")),
            Operand("k", _NEW_AXES),
            Operand("v", _NEW_AXES),
            Operand("k_cache", KV_AXES, mutable=True),
            Operand("v_cache", KV_AXES, mutable=True),
            Operand("position", ("1",), "int64"),
            Operand("mask", ("batch", "seq"), "bool"),
            Scalar("scale"),
            *([] if self.rope == "none" else angles),
            *([] if self.norm == "none" else norms),
        )

    def generate(self, values: Values) -> tuple[Array | float, ...]:
        xp, (q, k_cache, v_cache) = values.xp, self.draw(values)
        last = min(self.seq, 3) if values.distribution == "short" else self.seq
        position = values.integers((1,), 0, last - 1)
        at = int(position[0])
        mask = self._mask(values, at)
        if values.distribution.endswith("peaked"):  # Among thousands of keys, one is not missed.
            places = telling_places(values, self.heads, self.seq)
            places[1::4] = at
            if not values.distribution.startswith("full"):
                places = xp.clip(places, 0, at)
            kv_heads = xp.arange(self.heads, device=q.device) // self.group
            self.aim(q[:, :, 0], k_cache[:, kv_heads, places])
        k, v = (xp.asarray(cache[:, :, at : at + 1], copy=True) for cache in (k_cache, v_cache))
        junk = ~mask
        junk[:, at] = True
        junk = junk[:, None, :, None]
        k_cache *= xp.astype(xp.where(junk, -32, 1), k.dtype)
        # Timed inputs are these rotated, which would bring so large a value into view.
        stale = 3 if values.distribution == "normal" else 30000
        v_cache = xp.where(junk, xp.full_like(v[:1, :1], stale), v_cache)
        # Only normal values show a wrong scale in bfloat16, so theirs is not the usual one.
        scale = values.scalar(1.25, 0.5, 1) / math.sqrt(self.head_dim)
        return q, k, v, k_cache, v_cache, position, mask, scale, *self._treatment(values)

    def nudged(self, name: str, element: int | float) -> int | float:
        if name == "mask":
            return self.seq == 1 or not element
        return (element + 1) % self.seq if name == "position" else super().nudged(name, element)

    def reference(self, xp: Any, *inputs: Any) -> tuple[Expected, ...]:
        q, k, v, k_cache, v_cache, position, mask, scale, *rest = inputs
        angles, weights = (None, rest) if self.rope == "none" else (rest[:2], rest[2:])
        q, q_scale = self._treated(xp, q, angles, weights[0::2])
        k, k_scale = self._treated(xp, k, angles, weights[1:])
        written = (xp.arange(self.seq, device=q.device) == position)[:, None]
        k_scale = xp.where(written, k_scale, xp.abs(k_cache))
        k_cache, v_cache = xp.where(written, k, k_cache), xp.where(written, v, v_cache)
        shown = xp.where(mask[:, None, :, None], v_cache, 0.0)
        factor = scale * math.sqrt(self.head_dim)
        keys = Keys(xp, k_cache, shown, self.dtype, k_scale)
        return (
            keys.attend(q * factor, self.seq, ~mask[:, None, None, :], q_scale * factor),
            Expected(k_cache, k_scale, 2 + roundings_of_sum(self.head_dim), written=written),
            Expected(v_cache, xp.abs(v_cache), 0, written=written),
        )

    def awkward_sizes(self) -> list[Sizes]:
        return [self.valid(sizes) for sizes in super().awkward_sizes()]

    def variants(self) -> list[Self]:
        ropes = () if self.head_dim % 2 else _ROPES
        return [
            *(self.with_option("rope", other) for other in ropes if other != self.rope),
            *(self.with_option("norm", other) for other in RMS_NORMS if other != self.norm),
        ]

    def _mask(self, values: Values, position: int) -> Array:
        """A decoder's shows the tokens from the end of the padding, or a window, to `position`."""
        xp = values.xp
        first = values.integers((self.batch, 1), 0, position)
        tokens = xp.arange(self.seq, device=first.device)
        if values.distribution == "scattered":
            return (tokens == first) | (values.integers((self.batch, self.seq), 0, 7) == 0)
        shown = (first <= tokens) & (tokens <= position)
        return xp.ones_like(shown) if values.distribution.startswith(("normal", "full")) else shown

    def _treatment(self, values: Values) -> list[Array | float]:
        """The inputs of the rotation and the norms."""
        # Where the scores' signs or peaks were planned, these must leave them much as they are.
        gentle = values.distribution.endswith(("peaked", "negative"))
        drawn: list[Array | float] = []
        if self.rope != "none":
            angles = values.array((self.batch, self.head_dim))
            angles *= 1 / 16 if gentle else 3
            drawn += [values.xp.cos(angles), values.xp.sin(angles)]
        if self.norm != "none":
            weights = [values.array((self.head_dim,), large=4) for _ in "qk"]
            for weight in weights if gentle or values.distribution == "outliers" else []:
                weight /= 16
                weight += self.norm == "rms"
            drawn += [*weights, values.scalar(1e-6, 1e-3, 1e-1)]
        return drawn

    def _treated(
        self, xp: Any, x: Array, angles: list[Array] | None, norm: list[Any]
    ) -> tuple[Array, Array]:
        """Heads after their norm and rotation, and the scale of their errors."""
        x, scale = normed(xp, self.norm, self.dtype, x, *norm)
        if angles is None:
            return x, scale
        cos, sin = (each[:, None, None, :] for each in angles)
        own, half = xp.arange(self.head_dim, device=x.device), self.head_dim // 2
        other = own ^ 1 if self.rope == "interleaved" else (own + half) % self.head_dim
        turned = xp.where(own < other, -x[..., other], x[..., other])
        return x * cos + turned * sin, scale * xp.abs(cos) + scale[..., other] * xp.abs(sin)
