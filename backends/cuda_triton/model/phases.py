"""Each phase of a model on the scenario's inputs, run in a given way."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, fields, is_dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from autoresearch.errors import UsageError
from autoresearch.model.factory import Arguments
from autoresearch.model.scenario import DECODE, FORWARD, PREFILL
from autoresearch.text import in_one_line

from . import decoding
from .compiling import Way
from .decoding import Context, Decoder, Prefill
from .forward import Forward
from .loading import Source

_MOST_ROWS = 64
"""Of one output that go to the engine."""
_MOST_OUTPUTS = 16
_TIMED_STEPS = 48


@dataclass(frozen=True)
class Lengths:
    prompt: int
    steps: int
    prompts: int = 4
    """On which a prefill is checked. Each gives one row of logits."""

    def within(self, most: "Lengths") -> "Lengths":
        return Lengths(*map(min, astuple(self), astuple(most)))


class Bench:
    """A model with its inputs, and the one context that all of its decoders share."""

    def __init__(self, model: Any, source: Source, device: torch.device, lengths: Lengths) -> None:
        self.model, self.source, self.device, self.lengths = model, source, device, lengths

    def build(self, phase: str, way: Way) -> "Build":
        kinds: dict[str, Callable[[Bench, Way], Build]]
        kinds = {PREFILL: _PrefillBuild, DECODE: _DecodeBuild, FORWARD: _ForwardBuild}
        return kinds[phase](self, way)

    def tokens(self, phase: str) -> int:
        if phase == DECODE:
            return self.source.scenario.batch
        ids = self.arguments(self.lengths.prompt)[1].get("input_ids")
        return ids.numel() if isinstance(ids, torch.Tensor) else 0

    def ids(self, length: int) -> torch.Tensor:
        return self.source.tokens(length, self.device)

    def arguments(self, length: int) -> Arguments:
        return self.source.arguments(length, self.device)

    def plainly(self, phase: str, length: int) -> list[torch.Tensor]:
        """What `Build.outputs` should give, by plain calls of the model, with no static cache."""
        if phase == FORWARD:
            args, kwargs = self.arguments(length)
            return _floats(self.model(*args, **kwargs))
        if phase == PREFILL:
            return self.of_prompts(Prefill(self.model, Way(), None), length)
        steps = self.lengths.steps
        more = decoding.last_logits(self.model, steps)
        logits = self.model(input_ids=self.ids(length + steps), use_cache=False, **more).logits
        return [logits[:, -steps:][:, self.checked(steps)]]

    def of_prompts(self, prefill: Prefill, length: int) -> list[torch.Tensor]:
        """The last logits, and the last layer's values, which show every position's error."""
        rows, ids = [], self.ids(length + self.lengths.prompts - 1)
        for start in range(self.lengths.prompts):
            logits, states = prefill(ids[:, start : start + length])
            rows.append(logits[: _MOST_ROWS // self.lengths.prompts].clone())
        return [torch.cat(rows), *_floats(states[-1][1].transpose(1, 2).flatten(2))]

    def checked(self, steps: int) -> list[int]:
        return _spread(steps, max(2, _MOST_ROWS // self.source.scenario.batch))

    def try_inputs(self) -> None:
        try:
            self.plainly(FORWARD, self.lengths.prompt)
        except (UsageError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The model's own code, on inputs that the user chose.
            inputs, mend = "its example inputs", "mend model.inputs, or what the factory returns"
            if not self.source.has_inputs:
                inputs, mend = "the inputs that were guessed", self.source.asking_for_inputs()
            if re.search(r"\b(BFloat16|Half)\b", str(error)):
                mend = f"if it cannot run in 16 bits, give model.dtype=float32; or else {mend}"
            raise UsageError(
                f"the model fails on {inputs} ({in_one_line(error)}): {mend}"
            ) from None

    def objection(self) -> str | None:
        """Why this model, which can generate, cannot be decoded by our loop."""
        if found := decoding.objection(self.model):
            return found
        try:
            self.build(DECODE, Way(capture=False)).step()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Whatever the model's own code makes of our cache.
            return f"it does not take a static cache ({in_one_line(error)})"
        return None

    @functools.cached_property
    def prefilled(self) -> tuple[Context, Callable[[], None]]:
        """The context, and what puts it back to just after the prompt, as the original reads it."""
        ids = self.ids(self.lengths.prompt + self.lengths.steps)
        prompt = ids[:, : self.lengths.prompt]
        _, states = Prefill(self.model, Way(), None)(prompt)
        context = Context(states, self.source.scenario.cache_tokens)

        def rewind() -> None:
            context.start(states)
            context.position.add_(1)

        return context, rewind


class Build(ABC):
    def __init__(self, bench: Bench, way: Way) -> None:
        self.way, self._bench = way, bench

    @abstractmethod
    def step(self) -> object:
        """One step at the scenario's sizes, which may be made any number of times."""

    @abstractmethod
    def outputs(self, length: int) -> list[torch.Tensor]: ...

    def run(self, repeats: int) -> tuple[Callable[[], object], int]:
        """Make ready for a timed run: what to call, and how often."""
        return self.step, repeats


class _ForwardBuild(Build):
    def __init__(self, bench: Bench, way: Way) -> None:
        super().__init__(bench, way)
        self._forward = Forward(bench.model, way, bench.device)
        self._arguments = bench.arguments(bench.lengths.prompt)

    def step(self) -> object:
        return self._forward(self._arguments)

    def outputs(self, length: int) -> list[torch.Tensor]:
        return _floats(self._forward(self._bench.arguments(length)))


class _PrefillBuild(Build):
    def __init__(self, bench: Bench, way: Way) -> None:
        super().__init__(bench, way)
        self._ids = bench.ids(bench.lengths.prompt)
        self._prefill = Prefill(bench.model, way, (len(self._ids), bench.lengths.prompt))

    def step(self) -> object:
        return self._prefill(self._ids)

    def outputs(self, length: int) -> list[torch.Tensor]:
        return self._bench.of_prompts(self._prefill, length)


class _DecodeBuild(Build):
    def __init__(self, bench: Bench, way: Way) -> None:
        super().__init__(bench, way)
        self._context, self._rewind = bench.prefilled
        self._step = Decoder(bench.model, way).step(self._context)

    def step(self) -> object:
        self._context.position.fill_(self._bench.lengths.prompt)
        return self._step()

    def outputs(self, length: int) -> list[torch.Tensor]:
        steps = self._bench.lengths.steps
        fed, checked, rows = self._bench.ids(length + steps), self._bench.checked(steps), []
        self._rewind()
        for number in range(steps):
            self._context.token.copy_(fed[:, length + number, None])
            logits = self._step()
            if number in checked:
                rows.append(logits.clone())
        return [torch.stack(rows, dim=1)]

    def run(self, repeats: int) -> tuple[Callable[[], object], int]:
        """The same tokens for every entrant: those in the middle of a generation."""
        lengths = self._bench.lengths
        count = min(lengths.steps, _TIMED_STEPS)
        self._rewind()
        self._context.position.add_((lengths.steps - count) // 2)
        return self._step, count


def _spread(count: int, most: int) -> list[int]:
    """Up to `most` places among `count`, the first and the last included."""
    return sorted({round(place * (count - 1) / (most - 1)) for place in range(most)})


def _tensors(result: object) -> Iterator[torch.Tensor]:
    for leaf in pytree.tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif is_dataclass(leaf):
            yield from _tensors([getattr(leaf, each.name, None) for each in fields(leaf)])


def _floats(result: object) -> list[torch.Tensor]:
    found = [each for each in _tensors(result) if each.is_floating_point() and each.numel()]
    if not found:
        raise UsageError(
            "the model returns no floating-point tensor, so its result cannot be checked: "
            "return its scores, alone or in a tuple, a dict or a dataclass"
        )
    tables = [found[place] for place in _spread(len(found), _MOST_OUTPUTS)]
    tables = [each.reshape(-1, each.shape[-1] if each.ndim else 1) for each in tables]
    # A narrow row, such as two classes' scores, would be judged by chance: take them as one.
    tables = [each.reshape(1, -1) if each.shape[1] < _MOST_ROWS else each for each in tables]
    return [each[_spread(len(each), _MOST_ROWS)] for each in tables]
