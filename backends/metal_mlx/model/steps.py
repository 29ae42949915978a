"""The loops that every entrant runs. A language model's are those of mlx-lm's `generate`."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import mlx.core as mx

from autoresearch.model.factory import Arguments
from autoresearch.model.scenario import Scenario

from .choice import Run
from .layers import FEW_ROWS
from .modules import Module, arrays_in, is_float

Step: TypeAlias = Callable[[], list[mx.array]]
"""Builds one step's graph, and gives what must be evaluated."""
Clock: TypeAlias = Callable[[], float]

_CHUNK = 2048
"""mlx-lm's `prefill_step_size`."""
_MOST_ROWS = 64
_TIMED_TOKENS = 16
UNTIMED_TOKENS = 2
"""Before and after those, to keep the GPU busy."""


class Steps(Protocol):
    """`call` is the model, or an entrant that is called as it is."""

    @property
    def tokens(self) -> int: ...

    @property
    def compiles(self) -> bool: ...

    def rehearse(self, twin: Run) -> None:
        """A twin learns from its first call on few rows what it can launch together."""

    def step(self, call: Run, *, lazy: bool) -> Step:
        """With `lazy`, nothing is evaluated on the way."""

    def outputs(self, call: Run, start: Run, prompt: int | None) -> list[mx.array]:
        """`start` does what comes before the phase."""

    def seconds(self, call: Run, clock: Clock) -> float: ...

    def compiled(self, model: Module) -> Run: ...


class Forward:
    tokens, compiles = 0, True

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments

    def rehearse(self, twin: Run) -> None:
        self.step(twin, lazy=True)()

    def step(self, call: Run, *, lazy: bool) -> Step:
        positional, named = self._arguments
        return lambda: arrays_in(call(*positional, **named))

    def outputs(self, call: Run, start: Run, prompt: int | None) -> list[mx.array]:
        return [_some_rows(x) for x in self.step(call, lazy=False)() if is_float(x) and x.size]

    def seconds(self, call: Run, clock: Clock) -> float:
        return _timed(self.step(call, lazy=False), clock)

    def compiled(self, model: Module) -> Run:
        return mx.compile(model)


class _Language:
    def __init__(self, model: Module, scenario: Scenario, checked: Scenario) -> None:
        """`checked` has the lengths for `outputs`."""
        self._model, self._scenario, self._checked = model, scenario, checked

    @functools.cached_property
    def _text(self) -> mx.array:
        batch, length = self._scenario.batch, self._scenario.prompt + self._scenario.generate
        logits = self._model(mx.zeros((1, 1), mx.int32), cache=self._new_cache())
        return mx.random.randint(0, logits.shape[-1], (batch, length), key=mx.random.key(0))

    def _new_cache(self) -> list[Any]:
        from mlx_lm.models.cache import make_prompt_cache

        return make_prompt_cache(self._model)

    def _read(self, call: Run, length: int, *, lazy: bool) -> tuple[mx.array, list[Any]]:
        """The last chunk's logits, and the cache."""
        cache = self._new_cache()
        for first in range(0, length, _CHUNK):
            if first and not lazy:
                mx.eval(_state(cache))
            logits = call(self._text[:, first : min(first + _CHUNK, length)], cache=cache)
        return logits, cache


class Prefill(_Language):
    """A step fills the cache. As in `generate`, that needs neither the head nor the last MLP."""

    @property
    def tokens(self) -> int:
        return self._scenario.batch * self._scenario.prompt

    @property
    def compiles(self) -> bool:
        """Only the first chunk finds a cache that holds nothing."""
        return self._scenario.prompt <= _CHUNK

    def rehearse(self, twin: Run) -> None:
        if self.tokens <= FEW_ROWS:
            self._read(twin, self._scenario.prompt, lazy=True)

    def step(self, call: Run, *, lazy: bool) -> Step:
        self._text  # noqa: B018 - made before the step
        return lambda: _state(self._read(call, self._scenario.prompt, lazy=lazy)[1])

    def outputs(self, call: Run, start: Run, prompt: int | None) -> list[mx.array]:
        length = min(prompt or self._checked.prompt, self._scenario.prompt)
        return [_some_rows(self._read(call, length, lazy=False)[0])]

    def seconds(self, call: Run, clock: Clock) -> float:
        return _timed(self.step(call, lazy=False), clock)

    def compiled(self, model: Module) -> Run:
        @mx.compile
        def read(tokens: mx.array) -> tuple[mx.array, list[mx.array]]:
            cache = self._new_cache()
            return model(tokens, cache=cache), _state(cache)

        def call(tokens: mx.array, cache: list[Any]) -> mx.array:
            logits, cache[:] = read(tokens)
            return logits

        return call


class Decode(_Language):
    compiles = False
    """A cache's position is a Python number, so each token would be compiled anew."""

    @property
    def tokens(self) -> int:
        return self._scenario.batch

    def rehearse(self, twin: Run) -> None:
        self._read(twin, 1, lazy=True)

    def step(self, call: Run, *, lazy: bool) -> Step:
        # The first step may grow the cache, which the usual one does not.
        cache = self._read(self._model, self._scenario.prompt, lazy=lazy)[1]
        token = _next(self._model, self._text[:, -1:], cache)
        if not lazy:
            mx.eval(token)
        return lambda: [_next(call, token, cache)]

    def outputs(self, call: Run, start: Run, prompt: int | None) -> list[mx.array]:
        length, count = self._checked.prompt, self._checked.generate
        cache = self._read(start, length, lazy=False)[1]
        stride, kept = math.ceil(count * self.tokens / _MOST_ROWS), []
        for turn in range(count):
            logits = call(self._text[:, length + turn, None], cache=cache)
            mx.eval(logits)
            kept += [logits] * ((count - 1 - turn) % stride == 0)
        return [_some_rows(mx.concatenate(kept))]

    def seconds(self, call: Run, clock: Clock) -> float:
        cache, count = copy.deepcopy(self._filled), min(self._scenario.generate, _TIMED_TOKENS)
        token, ends = _next(call, self._text[:, -1:], cache), []
        mx.async_eval(token)
        for _ in range(count + 1):  # Each token's graph is built while the GPU makes the last.
            earlier, token = token, _next(call, token, cache)
            mx.async_eval(token)
            mx.eval(earlier)
            ends.append(clock())
        mx.eval(token)
        return (ends[-1] - ends[0]) / count

    def compiled(self, model: Module) -> Run:
        raise ValueError("mx.compile cannot hold a step of decoding")

    @functools.cached_property
    def _filled(self) -> list[Any]:
        cache = self._read(self._model, self._scenario.prompt, lazy=False)[1]
        mx.eval(_state(cache))
        return cache


def _state(cache: list[Any]) -> list[mx.array]:
    return arrays_in([getattr(each, "state", each) for each in cache])


def _next(call: Run, token: mx.array, cache: list[Any]) -> mx.array:
    logits = call(token, cache=cache)[:, -1, :]
    return mx.argmax(logits - mx.logsumexp(logits, axis=-1, keepdims=True), axis=-1, keepdims=True)


def _timed(step: Step, clock: Clock) -> float:
    start = clock()
    mx.eval(step())
    return clock() - start


def _some_rows(array: mx.array) -> mx.array:
    """Evenly spread, the last among them."""
    rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    stride = math.ceil(len(rows) / _MOST_ROWS)
    return rows[(len(rows) - 1) % stride :: stride]
