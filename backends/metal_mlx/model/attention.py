"""Takes one module's calls of `mx.fast.scaled_dot_product_attention`, and nobody else's.

That is a function and not a module, so the module's code runs with an `mx` of its own.
"""

import functools
import math
import sys
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import mlx.core as mx

from autoresearch.task import Task
from autoresearch.tasks.attention import Attention
from autoresearch.tasks.decode_attention import DecodeAttention

from .choice import Choice
from .marks import marked, note_of
from .overlay import Overlay
from .recognition import Module, dtype_name

_NAME = "scaled_dot_product_attention"
_DTYPES = (mx.float16, mx.bfloat16, mx.float32)


@dataclass(slots=True)
class _Fetched:
    cache: mx.array
    """All of the cache that these are the first tokens of."""


def attends(function: object) -> bool:
    return type(function) is FunctionType and _NAME in function.__code__.co_names


class AttentionCall:
    def __init__(self, name: str, choice: Choice, original: FunctionType) -> None:
        self._choice = choice
        own = Overlay(mx, fast=Overlay(mx.fast, **{_NAME: self._attend}))
        self._call = _given(own, original, depth=2)
        self._prompt = choice.chooser(name, functools.partial(_workload, Attention))
        self._step = choice.chooser(name, functools.partial(_workload, DecodeAttention))

    def __call__(self, module: Module, *arguments: Any, **keywords: Any) -> Any:
        # Other caches rotate, pad or quantise their tokens.
        plain = getattr(sys.modules.get("mlx_lm.models.cache"), "KVCache", None)
        cache = next((x for x in (*arguments, *keywords.values()) if type(x) is plain), None)
        if cache is None or "update_and_fetch" in vars(cache):
            return self._call(module, *arguments, **keywords)
        cache.update_and_fetch = functools.partial(_fetch, cache)
        try:
            return self._call(module, *arguments, **keywords)
        finally:
            del cache.update_and_fetch

    def _attend(self, *arrays: mx.array, **keywords: Any) -> Any:
        result = self._by_kernel(*arrays, **keywords) if len(arrays) == 3 else None
        return getattr(mx.fast, _NAME)(*arrays, **keywords) if result is None else result

    def _by_kernel(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        *,
        scale: float,
        mask: Any = None,
        **others: Any,
    ) -> Any:
        if q.ndim != 4 or not (q.size and k.size) or any(x is not None for x in others.values()):
            return None
        batch, heads, queries, head_dim = q.shape
        _, kv_heads, keys, _ = k.shape
        causal = isinstance(mask, str) and mask == "causal"
        if not (
            (causal or mask is None)
            and q.dtype == k.dtype == v.dtype in _DTYPES
            and k.shape == v.shape == (batch, kv_heads, keys, head_dim)
            and heads % kv_heads == 0
            and math.isclose(scale, head_dim**-0.5)
        ):
            return None
        facts = (self._choice.phase, q.dtype, batch, heads, kv_heads, head_dim)
        if queries == 1 and (ks := note_of(k, _Fetched)) and (vs := note_of(v, _Fetched)):
            # A slice of a cache is strided, and would be copied for a kernel.
            if ks.cache.shape == vs.cache.shape and (run := self._step(*facts, ks.cache.shape[2])):
                return run(q, ks.cache, vs.cache, mx.array([keys] * batch, mx.int32))
        elif queries == keys > 1 and (run := self._prompt(*facts, keys, causal)):
            return run(q, k, v)
        return None


def _fetch(cache: Any, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
    fetched = type(cache).update_and_fetch(cache, keys, values)
    if keys.shape[2] > 1:
        return tuple(fetched)
    # A cache is changed in place. Reshaping gives another object, which keeps today's values.
    whole = (each.reshape(each.shape) for each in (cache.keys, cache.values))
    return tuple(marked(part, _Fetched(each)) for part, each in zip(fetched, whole, strict=True))


def _given(own: Overlay, function: FunctionType, depth: int) -> FunctionType:
    """A copy of `function` that has `own` for `mx`, as have the helpers that it attends through."""
    names = dict(function.__globals__)
    for name in function.__code__.co_names:
        if names.get(name) is mx:
            names[name] = own
        elif depth and attends(names.get(name)):
            names[name] = _given(own, names[name], depth - 1)
    twin = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _workload(
    task: Any,
    dtype: mx.Dtype,
    batch: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    seq: int,
    *causal: bool,
) -> Task:
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "seq": seq, "head_dim": head_dim}
    options = {"causal": causal[0]} if causal else {}
    workload: Task = task(dtype=dtype_name(dtype), **sizes, **options)
    return workload
