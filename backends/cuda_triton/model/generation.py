"""Greedy search and sampling by the measured loop, in place of transformers' own.

`generate` still reads its arguments, and its processors and criteria are called as they would be.
The host prepares each token while the card computes the next, so the card does not wait for it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from autoresearch.model.scenario import Scenario

from .cache import States
from .compiling import Way
from .decoding import Context, Decoder, Prefill, cache_argument
from .loading import most_positions

_MOST_CONTEXTS = 4
_ON_THE_HOST = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)


@dataclass(frozen=True)
class Request:
    ids: torch.Tensor
    mask: torch.Tensor | None
    """None unless a prompt is padded."""
    processors: Any
    criteria: Any
    config: Any
    streamer: Any


def request(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Request | None:
    """From the arguments of transformers' `_sample`. None if they ask what the loop lacks."""
    ids, config = input_ids, generation_config
    inputs = {name: value for name, value in inputs.items() if value is not None}
    if not inputs.get("mm_encoder_outputs"):  # Empty where a model that can see is given only text.
        inputs.pop("mm_encoder_outputs", None)
    mask = inputs.pop("attention_mask", torch.ones_like(ids))
    places, cache = inputs.pop("position_ids", None), inputs.pop(cache_argument(model), None)
    if inputs.keys() - {"use_cache", "logits_to_keep", "tokenizer"} or not inputs.get("use_cache"):
        return None
    if synced_gpus or config.return_dict_in_generate or config.prefill_chunk_size:
        return None
    if cache is None or getattr(cache, "_is_user_defined", False):
        return None
    if config.cache_implementation not in (None, "dynamic", "static"):
        return None
    if ids.dtype != torch.int64 or not ids.numel() or not _are_usual(ids, mask, places, model):
        return None
    limit = stopping_criteria.max_length
    if limit is None or _starts_afresh(model, ids.shape[1], limit):
        return None
    padded = None if mask.all() else mask.long()
    return Request(ids, padded, logits_processor, stopping_criteria, config, streamer)


def _are_usual(ids: torch.Tensor, mask: torch.Tensor, places: Any, model: Any) -> bool:
    """Whether any padding is on the left, and positions count from the end of it."""
    if mask.shape != ids.shape or {ids.device, mask.device} != {model.device}:
        return False
    shown = mask == 1
    usual = (shown.long().cummax(1).values == mask).all() & shown[:, -1].all()
    if places is not None:
        # Qwen2-VL and its kin have a position on each of several axes, all alike for text.
        if places.shape[-2:] not in (ids.shape, (1, ids.shape[1])) or places.device != ids.device:
            return False
        usual &= ((places == shown.cumsum(1) - 1) | ~shown).all()
    return bool(usual)


def _starts_afresh(model: Any, prompt: int, limit: int) -> bool:
    """Phi-3 and its kin drop their cache at the token where their rotation changes."""
    turn = getattr(model.config, "original_max_position_embeddings", None)
    return isinstance(turn, int) and prompt <= turn < limit


class Generator:
    def __init__(self, model: Any, prefill: Way, decode: Way, scenario: Scenario) -> None:
        self._model, self._way, self._scenario = model, decode, scenario
        self._prefill = Prefill(model, prefill, (scenario.batch, scenario.prompt))
        self._decoders: dict[tuple[int, int], Decoder] = {}
        self._steps: dict[tuple[int, int], tuple[Context, Callable[[], torch.Tensor]]] = {}
        """By batch and length of cache, the latest last."""

    def __call__(self, wanted: Request) -> torch.Tensor:
        ids, mask, chooser = wanted.ids, wanted.mask, _Chooser(wanted)
        logits, states = self._prefill(ids) if mask is None else self._prefill.padded(ids, mask)
        known = ids.shape[1]
        context, step = self._holding(states, known)
        context.start(states, None if mask is None else (mask == 0).sum(1, keepdim=True))
        del states
        context.history[:, :known] = ids
        context.advance(logits)
        while True:
            goes_on = chooser.settle(context, logits, known)
            known += 1
            last = known >= wanted.criteria.max_length
            early = not last and known <= context.length
            if early:  # In vain, if this token turns out to end the text.
                logits = step()
            if not goes_on() or last:
                break
            if not early:
                full, (context, step) = context, self._holding(context.states, known)
                context.take_over(full)
                logits = step()
        if wanted.streamer is not None:
            wanted.streamer.end()
        return context.history[:, :known].clone()

    def drop_graphs(self) -> None:
        self._prefill.drop_graphs()
        self._steps.clear()

    def _holding(self, like: States, tokens: int) -> tuple[Context, Callable[[], torch.Tensor]]:
        """The cache is the proved one, doubled until it is enough: each length is a compilation."""
        length, most = self._scenario.cache_tokens, most_positions(self._model)
        while length < tokens:
            length *= 2
        shape = len(like[0][0]), min(length, most) if tokens <= most else length
        if shape not in self._steps:
            if len(self._steps) == _MOST_CONTEXTS:
                del self._steps[next(iter(self._steps))]
            if shape not in self._decoders:
                self._decoders[shape] = Decoder(self._model, self._way)
            context = Context(like, shape[1])
            self._steps[shape] = context, self._decoders[shape].step(context)
        found = self._steps[shape] = self._steps.pop(shape)
        return found


class _Chooser:
    """A step takes the likeliest token. This puts in another where the request would."""

    def __init__(self, wanted: Request) -> None:
        self._wanted = wanted
        criteria = wanted.criteria
        stops = [c.eos_token_id.view(-1).cpu() for c in criteria if type(c) is _ON_THE_HOST[1]]
        self._stops = torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *stops])
        self._others = type(criteria)(c for c in criteria if type(c) not in _ON_THE_HOST)
        self._pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self._over = torch.zeros(len(wanted.ids), dtype=torch.bool, device="cpu")

    def settle(self, context: Context, logits: torch.Tensor, place: int) -> Callable[[], bool]:
        """Returns what waits for the token at `place`, and tells if any row goes on after it."""
        wanted, token = self._wanted, context.token
        if wanted.processors or wanted.config.do_sample:
            scores = logits.to(torch.float32, copy=True)
            scores = wanted.processors(context.history[:, :place].clone(), scores)
            if wanted.config.do_sample:
                token = torch.multinomial(scores.softmax(-1), 1)
            else:
                token = scores.argmax(-1, keepdim=True)
        if self._pads and self._over.any():
            over = self._over[:, None].to(token.device, non_blocking=True)
            token = torch.where(over, wanted.config._pad_token_tensor, token)
        if token is not context.token:
            context.token.copy_(token)
            context.history[:, place : place + 1] = token
        told = [token[:, 0]]
        if self._others:
            told.append(self._others(context.history[:, : place + 1].clone(), None))
        arrived = _fetching(told)

        def goes_on() -> bool:
            tokens, *verdicts = arrived()
            for ends in (torch.isin(tokens, self._stops), *verdicts):
                self._over = self._over | ends.bool()
            if wanted.streamer is not None:
                wanted.streamer.put(tokens)
            return not self._over.all()

        return goes_on


def _fetching(tensors: list[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
    """Returns what waits for their copies on the host, but for no work that is queued later."""
    copies = [each.to("cpu", non_blocking=True, copy=True) for each in tensors]
    if tensors[0].device.type != "cuda":
        return lambda: copies
    event = torch.cuda.current_stream().record_event()

    def arrived() -> list[torch.Tensor]:
        event.synchronize()
        return copies

    return arrived
