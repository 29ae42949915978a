"""The one loop for language models: a prefill, then steps that need nothing from the host."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import cache
from .cache import States
from .compiling import COMPILED, Way
from .replay import Replayed

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_MASKING = {"sdpa", "eager"}
"""Flash attention takes no mask, and would read the cache's empty places."""
_STEERING = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_sample")
_ARGMAX_BLOCK = 512


def objection(model: Any) -> str | None:
    """Why the loop cannot run this model of transformers', which can generate."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if model.config.is_encoder_decoder:
        return "it has an encoder"
    if getattr(model, "_is_stateful", False) or not set(kinds) <= _ATTENTION:
        return "it keeps other state than keys and values"
    if not {cache_argument(model), "position_ids"} <= _arguments(model):
        return "it takes no cache or no positions"
    for name in _STEERING:
        if not getattr(getattr(model, name), "__module__", "").startswith("transformers."):
            return f"it has its own {name}, which the loop would skip"
    if not model._can_compile_fullgraph:  # Some, such as GPT-Neo, take one and are then wrong.
        return "its class does not say that it can use a static cache"
    if (attention := model.config.get_text_config()._attn_implementation) not in _MASKING:
        return f"its attention is {attention}: load it with attn_implementation='sdpa'"
    return None


def cache_argument(model: Any) -> str:
    """transformers has renamed it."""
    return "cache" if "cache" in _arguments(model) else "past_key_values"


def last_logits(model: Any, count: int) -> dict[str, int]:
    """The argument that spares the head all other positions, if the model has it."""
    return {"logits_to_keep": count} if "logits_to_keep" in _arguments(model) else {}


def _arguments(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def _prefill(
    model: Any, ids: torch.Tensor, name: str, more: dict[str, Any]
) -> tuple[torch.Tensor, States]:
    kept = cache.collecting()
    output = model(input_ids=ids, use_cache=True, return_dict=True, **{name: kept}, **more)
    return output.logits[:, -1], cache.states(kept)


def _unplanned() -> AbstractContextManager[object]:
    """cuDNN's attention plans afresh for each length, which takes longer than most prefills."""
    kinds = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(kinds)


class Prefill:
    """Gives the last position's logits, and the states. Both last until the next call.

    Prompts of the `usual` shape have a build of their own and a CUDA graph. All others share one.
    """

    def __init__(self, model: Any, way: Way, usual: tuple[int, int] | None) -> None:
        self._model, self._way, self._usual = model, way, usual
        self._name, self._more = cache_argument(model), last_logits(model, 1)
        self._exact = way.compile(_prefill, dynamic=False)
        self._general = way.compile(_prefill, dynamic=None)
        self._fixed: tuple[torch.Tensor, Replayed[tuple[torch.Tensor, States]]] | None = None

    def __call__(self, ids: torch.Tensor) -> tuple[torch.Tensor, States]:
        model, exact, more = self._model, self._exact, (self._name, self._more)
        if tuple(ids.shape) != self._usual:
            ids = ids.clone(memory_format=torch.contiguous_format)
            torch._dynamo.maybe_mark_dynamic(ids, 1)
            with _unplanned():
                return self._general(model, ids, *more)
        if self._fixed is None:
            own = ids.new_empty(ids.shape)
            self._fixed = own, self._way.replayed(lambda: exact(model, own, *more), ids.device)
        self._fixed[0].copy_(ids)
        return self._fixed[1]()

    def padded(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, States]:
        """Prompts of several lengths were not proved, so they take the original path."""
        places = (mask.cumsum(1) - 1).clamp(min=0)
        more = self._more | {"attention_mask": mask, "position_ids": places}
        with _unplanned():
            return _prefill(self._model, ids, self._name, more)

    def drop_graphs(self) -> None:
        self._fixed = None


class Context:
    """All that decoding reads and writes. Its tensors never move, so graphs can hold them."""

    def __init__(self, like: States, length: int) -> None:
        keys = like[0][0]
        self.batch, self.length, self.device = len(keys), length, keys.device
        self.position = keys.new_zeros(1, dtype=torch.int64)
        """Of `token`, which the next step takes in."""
        self.token = self.position.new_zeros(self.batch, 1)
        self.padding = self.position.new_zeros(self.batch, 1)
        """How many places, on the left of each prompt, hold no token."""
        self.history = self.position.new_zeros(self.batch, length + 1)
        self.cache = cache.static(like, length, self.position)
        way = Way.of_setting(COMPILED) if self.device.type == "cuda" else Way()
        self._advance = way.compile(_advance, dynamic=False)

    @property
    def states(self) -> States:
        return cache.states(self.cache)

    def start(self, states: States, padding: torch.Tensor | None = None) -> None:
        """Take in a prefill. `advance` then gives the first token."""
        for kept, given in zip(self.states, states, strict=True):
            for whole, part in zip(kept, given, strict=True):
                whole[:, :, : part.shape[2]] = part
                whole[:, :, part.shape[2] :] = 0  # A mask does not hide an old NaN.
        self.position.fill_(states[0][0].shape[2] - 1)
        self.padding.copy_(torch.zeros_like(self.padding) if padding is None else padding)

    def take_over(self, shorter: "Context") -> None:
        self.start(shorter.states, shorter.padding)
        self.position.copy_(shorter.position)
        self.token.copy_(shorter.token)
        self.history[:, : shorter.length + 1] = shorter.history

    def advance(self, scores: torch.Tensor) -> None:
        """Go on with the token of the highest score."""
        self._advance(scores.contiguous(), self.token, self.position, self.history)


def _advance(
    scores: torch.Tensor, token: torch.Tensor, position: torch.Tensor, history: torch.Tensor
) -> None:
    # In two stages, since a single `argmax` leaves a whole vocabulary to one block of threads.
    padded = torch.nn.functional.pad(
        scores, (0, -scores.shape[1] % _ARGMAX_BLOCK), value=-torch.inf
    )
    highest, places = padded.view(len(scores), -1, _ARGMAX_BLOCK).max(-1)
    block = highest.argmax(-1, keepdim=True)
    chosen = block * _ARGMAX_BLOCK + places.gather(1, block)
    history.index_copy_(1, position + 1, chosen)
    token.copy_(chosen)
    position.add_(1)


def _step(model: Any, context: Context, name: str) -> torch.Tensor:
    output = model(
        input_ids=context.token,
        position_ids=context.position - context.padding,
        attention_mask=torch.arange(context.length, device=context.device) >= context.padding,
        use_cache=True,
        return_dict=True,
        **{name: context.cache},
    )
    logits: torch.Tensor = output.logits[:, -1]
    return logits


class Decoder:
    """For contexts of one batch and one length."""

    def __init__(self, model: Any, way: Way) -> None:
        self._model, self._way = model, way
        self._compiled = way.compile(_step, dynamic=False)

    def step(self, context: Context) -> Replayed[torch.Tensor]:
        """Each call of it goes on with the likeliest token, and returns the logits."""
        model, compiled, name = self._model, self._compiled, cache_argument(self._model)

        def work() -> torch.Tensor:
            logits = compiled(model, context, name)
            context.advance(logits)
            return logits

        return self._way.replayed(work, context.device)
