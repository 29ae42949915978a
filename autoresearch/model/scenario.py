"""The `model` group of keys: which model, and the work that it is to do faster."""

from dataclasses import dataclass, field, replace
from typing import Self

PREFILL, DECODE, FORWARD = "prefill", "decode", "forward"
"""A step of each: the prompt up to its last logits; one token; one call of any other module."""


@dataclass(frozen=True)
class Input:
    """An example input, to be drawn at random."""

    shape: list[int]
    dtype: str | None = None
    """None for the model's own."""
    high: int = 2
    """Integers are drawn from 0 up to this, which is left out."""


@dataclass(frozen=True)
class Scenario:
    source: str
    """A hub name, an absolute folder, or `/absolute/file.py:factory`."""
    batch: int = 1
    prompt: int = 512
    """Tokens in a prompt, or in an encoder's input."""
    generate: int = 64
    cache: int | None = None
    dtype: str | None = None
    """None for the model's own, or where that is float32 or unknown, the adapter's choice."""
    inputs: dict[str, Input] = field(default_factory=dict)
    """By the name of the argument, in place of those that the factory or the adapter makes."""
    phases: list[str] | None = None
    """None for all that the model has."""
    random_weights: bool = False
    """Build it from its configuration alone, with the same weights in every process."""
    trust_remote_code: bool = False

    @property
    def cache_tokens(self) -> int:
        return self.cache or self.prompt + self.generate

    def steps(self, phase: str) -> int:
        """In one request."""
        return self.generate if phase == DECODE else 1

    def within(self, positions: int) -> Self:
        """For a language model that has only so many."""
        if self.prompt + self.generate <= positions:
            return replace(self, cache=self.cache and min(self.cache, positions))
        generate = min(self.generate, max(positions - self.prompt, positions // 2))
        return replace(self, prompt=positions - generate, generate=generate, cache=None)

    @property
    def factory(self) -> tuple[str, str] | None:
        """The file and the function's name, if the source is one."""
        file, _, name = self.source.rpartition(":")
        return (file, name) if file.endswith(".py") else None
