"""The keys and values of a language model, in the forms that transformers writes them into."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer

States: TypeAlias = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Each layer's keys and values, as `[batch, heads, tokens, head_dim]`."""


def collecting() -> Cache:
    """For a prefill, which then attends to its own tokens alone, whatever the cache's length."""
    return Cache(layer_class_to_replicate=_Collecting)


def static(like: States, length: int, position: torch.Tensor) -> Cache:
    """For decoding. All layers write at the one `position`, so none spends a launch on counting.

    A sliding layer keeps every token too, and the model's mask holds its window.
    """

    def blank(states: torch.Tensor) -> torch.Tensor:
        return states.new_zeros(*states.shape[:2], length, states.shape[3])

    return Cache(layers=[_Static(blank(keys), blank(values), position) for keys, values in like])


def states(cache: Any) -> States:
    return [(layer.keys, layer.values) for layer in cache.layers]


class _Collecting(DynamicLayer):
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys, self.values, self.is_initialized = key_states, value_states, True
        return key_states, value_states


class _Static(CacheLayerMixin):
    is_compileable = True
    is_sliding = False
    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, position: torch.Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.position = keys, values, position
        self.is_initialized = True

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        raise AssertionError("it is made with its tensors")

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys.index_copy_(2, self.position, key_states)
        self.values.index_copy_(2, self.position, value_states)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Any:
        return self.position[0]

    def get_max_length(self) -> int:
        return self.keys.shape[2]
