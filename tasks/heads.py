"""What the attention tasks have in common: grouped heads, their inputs, and their tolerance."""

import math
from abc import ABC
from dataclasses import dataclass
from typing import Any

from autoresearch.dtypes import DTYPES
from autoresearch.task import Array, Expected, Operand, Task, Values, roundings_of_sum

KV_AXES = ("batch", "kv_heads", "seq", "head_dim")


@dataclass(frozen=True, kw_only=True)
class HeadsTask(Task, ABC):
    size_names = ("batch", "heads", "kv_heads", "seq", "head_dim")

    batch: int
    heads: int
    kv_heads: int
    seq: int
    head_dim: int

    @property
    def multiples(self) -> dict[str, str]:
        return {"heads": "kv_heads"}

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("o", self.array_inputs[0].axes),)

    @property
    def longest_sum(self) -> int:
        return self.seq

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    def draw(self, values: Values) -> tuple[Array, Array, Array]:
        """Queries, keys and values. Large scores overflow `exp`, and negative ones underflow it."""
        q_shape, kv_shape = self.shape(self.array_inputs[0]), self.shape(Operand("k", KV_AXES))
        sink = math.sqrt(120 / math.sqrt(self.head_dim))
        q, k = (values.array(s, large=7, small=1 / 4, sink=sink) for s in (q_shape, kv_shape))
        if values.distribution.endswith("negative"):
            q *= -1
        # The wider formats get values that would not survive a detour through float16.
        large = 1000 if self.dtype == "float16" else 2**18
        return q, k, values.array(kv_shape, large=large, small=1 / 64)

    def aim(self, q: Array, keys: Array) -> None:
        """Turn each query towards a key, which then has about as much weight as all the rest."""
        q += keys * ((1 + math.log(self.seq)) / math.sqrt(self.head_dim))


class Keys:
    """Keys and values in float64, for any number of blocks of queries to attend to.

    A `k_scale` or `q_scale` is that of the errors in keys or queries which a kernel computes.
    """

    def __init__(
        self, xp: Any, k: Array, v: Array, dtype: str, k_scale: Array | None = None
    ) -> None:
        self._xp = xp
        self._k, self._v = (xp.reshape(x, (-1, *x.shape[2:])) for x in (k, v))
        k_scale = self._k if k_scale is None else xp.reshape(k_scale, self._k.shape)
        self._k_squared, self._v_squared = k_scale * k_scale, self._v * self._v
        self._floor = DTYPES[dtype].least_scale ** 2 * xp.sum(self._v_squared, axis=1)[:, None]

    def attend(
        self, q: Array, end: int, hidden: Array | None, q_scale: Array | None = None
    ) -> Expected:
        """Over the first `end` keys, less those that `hidden[batch,heads,queries,end]` marks."""
        xp, shape = self._xp, q.shape
        # A group's heads become more queries of one head, so that no key is repeated.
        q = xp.reshape(q, (self._k.shape[0], -1, shape[-1])) / math.sqrt(shape[-1])
        weights = q @ self._k[:, :end].mT
        if hidden is not None:
            masked = xp.where(hidden, -math.inf, xp.reshape(weights, (*shape[:3], end)))
            weights = xp.reshape(masked, weights.shape)
        top = xp.max(weights, axis=-1, keepdims=True)
        weights -= top
        weights = xp.exp(weights)
        total = xp.sum(weights, axis=-1, keepdims=True)
        value = weights @ self._v[:, :end] / total
        # Each weight may be rounded to the dtype, and so may each term of its score, by scaling
        # the query first. These errors are independent, so their squares add.
        q_scale = q if q_scale is None else xp.reshape(q_scale, q.shape) / math.sqrt(shape[-1])
        variances = (q_scale * q_scale) @ self._k_squared[:, :end].mT
        variances += 1
        weights *= weights
        variances *= weights
        squares = variances @ self._v_squared[:, :end]
        squares += value * value * xp.sum(variances, axis=-1, keepdims=True)
        scale = xp.maximum(xp.abs(value), xp.sqrt(squares / (total * total) + self._floor))
        roundings = xp.reshape(xp.abs(top), (*shape[:3], 1)) + roundings_of_sum(end + shape[-1])
        return Expected(xp.reshape(value, shape), xp.reshape(scale, shape), roundings)
