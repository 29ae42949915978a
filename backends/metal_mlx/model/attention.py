"""Takes one module's calls of `mx.fast.scaled_dot_product_attention`, and nobody else's.

That is a function and not a module, so the module's code runs with an `mx` of its own.
"""

import dis
import functools
import math
import sys
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeGuard

import mlx.core as mx

from autoresearch.dtypes import DTYPES

from ..arrays import dtype_name
from .choice import Choice, Run, remembered, workload_of
from .marks import marked, note_of
from .modules import Module
from .overlay import Overlay

_NAME = "scaled_dot_product_attention"


@dataclass(slots=True)
class _Fetched:
    cache: mx.array
    """All of the cache that these are the first tokens of."""


def method_of(name: str, module: Module, choice: Choice) -> Run | None:
    """None if the module's `__call__` does not attend."""
    original: object = type(module).__call__
    if not _attends(original):
        return None
    attend = _Attend(name, choice)
    call = _given(Overlay(mx, fast=Overlay(mx.fast, **{_NAME: attend})), original, depth=2)
    # Other caches rotate, pad or quantise their tokens.
    plain = getattr(sys.modules.get("mlx_lm.models.cache"), "KVCache", None)

    def method(self: Module, /, *arguments: Any, **keywords: Any) -> Any:
        if not choice.phase or self._training:
            return original(self, *arguments, **keywords)
        for cache in (*arguments, *keywords.values()):
            if type(cache) is plain and "update_and_fetch" not in vars(cache):
                cache.update_and_fetch = functools.partial(attend.fetch, cache)
                try:
                    return call(self, *arguments, **keywords)
                finally:
                    del cache.update_and_fetch
        return call(self, *arguments, **keywords)

    return method


class _Attend:
    def __init__(self, name: str, choice: Choice) -> None:
        self._name, self._choice = name, choice
        self._run_for = remembered(self._find)
        self._unserved: tuple[int, ...] = ()
        """The shape of a cache that has no kernel, and so need not be marked."""

    def fetch(self, cache: Any, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        """A slice of a cache is strided, and would be copied for a kernel. So it takes it all."""
        k, v = type(cache).update_and_fetch(cache, keys, values)
        if keys.shape[2] > 1 or cache.keys.shape == self._unserved:
            return k, v
        # A cache is changed in place, and another object keeps the values of now.
        whole_k, whole_v = cache.keys.__copy__(), cache.values.__copy__()
        return marked(k, _Fetched(whole_k)), marked(v, _Fetched(whole_v))

    def __call__(self, *arrays: mx.array, **keywords: Any) -> Any:
        result = self._by_kernel(*arrays, **keywords) if len(arrays) == 3 else None
        return getattr(mx.fast, _NAME)(*arrays, **keywords) if result is None else result

    def _by_kernel(
        self, q: Any, k: Any, v: Any, *, scale: float, mask: Any = None, **others: Any
    ) -> Any:
        causal, phase = type(mask) is str and mask == "causal", self._choice.phase
        if not (phase and (causal or mask is None) and type(scale) is float):
            return None
        if any(each is not None for each in others.values()) or not q.dtype == k.dtype == v.dtype:
            return None
        if (ks := note_of(k, _Fetched)) and (vs := note_of(v, _Fetched)):
            shapes = q.shape, ks.cache.shape, vs.cache.shape
            if k.shape == v.shape and (run := self._run_for(phase, *shapes, q.dtype, scale, None)):
                return run(q, ks.cache, vs.cache, _lengths(shapes[0][0], k.shape[2]))
            self._unserved = shapes[1]
        elif run := self._run_for(phase, q.shape, k.shape, v.shape, q.dtype, scale, causal):
            return run(q, k, v)
        return None

    def _find(
        self, phase: str, q: Any, k: Any, v: Any, dtype: mx.Dtype, scale: float, causal: bool | None
    ) -> Run | None:
        """By shapes. `causal` is None for one token and a whole cache."""
        if len(q) != 4 or len(k) != 4 or k != v or 0 in q + k or dtype_name(dtype) not in DTYPES:
            return None
        (batch, heads, queries, head_dim), (_, kv_heads, seq, _) = q, k
        if k[::3] != q[::3] or heads % kv_heads or not math.isclose(scale, head_dim**-0.5):
            return None
        sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
        sizes |= {"seq": seq, "dtype": dtype_name(dtype)}
        if causal is None and queries == 1:
            workload = workload_of("decode_attention", **sizes)
        elif causal is not None and queries == seq > 1:
            workload = workload_of("attention", **sizes, causal=causal)
        else:
            return None
        return self._choice.find(workload, phase, self._name)


@functools.lru_cache(1)
def _lengths(batch: int, tokens: int) -> mx.array:
    """Every layer of a step asks for the same."""
    return mx.array([tokens] * batch, mx.int32)


def _attends(function: object) -> TypeGuard[FunctionType]:
    if type(function) is not FunctionType or _NAME not in function.__code__.co_names:
        return False
    # What it wrote to its globals would go to ours.
    steps = dis.get_instructions(function)
    return not any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in steps)


class _Globals(dict[str, Any]):
    """A few names of its own, and the others as `usual` has them at the time."""

    usual: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.usual[name]


def _given(own: Overlay, function: FunctionType, depth: int) -> FunctionType:
    """A copy of `function` that has `own` for `mx`, as have the helpers that it attends through."""
    usual = function.__globals__
    names = _Globals({name: value for name, value in usual.items() if name.startswith("__")})
    names.usual = usual
    for name in function.__code__.co_names:
        if usual.get(name) is mx:
            names[name] = own
        elif depth and _attends(usual.get(name)):
            names[name] = _given(own, usual[name], depth - 1)
    twin = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
