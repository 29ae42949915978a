"""`generate` by the measured loop, for the calls to which it gives transformers' own answer."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from autoresearch.model.scenario import Scenario

from .cache import States
from .compiling import Way
from .decoding import Context, Decoder, Prefill, greedy
from .loading import most_positions

_STEPS_BETWEEN_LOOKS = 16
"""For a stop token. Each look waits for the card, and the steps after a stop are wasted."""
_SERVED = frozenset(
    "max_length max_new_tokens do_sample temperature top_k top_p min_p bos_token_id eos_token_id "
    "pad_token_id cache_implementation transformers_version _from_model_config".split()
)


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """Scores whose highest is a draw from the distribution."""
        scores: Any = logits.float()
        for warper in self.warpers():
            scores = warper(None, scores)
        gumbel: torch.Tensor = scores - torch.empty_like(scores).exponential_().log()
        return gumbel

    def warpers(self) -> list[Any]:
        chosen: list[Any] = [transformers.TemperatureLogitsWarper(float(self.temperature))]
        if self.top_k:
            chosen.append(transformers.TopKLogitsWarper(self.top_k))
        if self.top_p is not None and self.top_p < 1:
            chosen.append(transformers.TopPLogitsWarper(self.top_p))
        if self.min_p is not None:
            chosen.append(transformers.MinPLogitsWarper(self.min_p))
        return chosen


@dataclass(frozen=True)
class Request:
    ids: torch.Tensor
    mask: torch.Tensor | None
    """None unless a prompt is padded."""
    tokens: int
    sampling: Sampling | None
    stops: list[int]
    pad: int | None


def request(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request | None:
    """None for a call that asks for more than the loop has, or that transformers would refuse."""
    if type(model).generate is not transformers.GenerationMixin.generate:
        return None
    kwargs = {name: value for name, value in kwargs.items() if value is not None or name in _SERVED}
    prompts = [*args, *(kwargs.pop(name) for name in ("inputs", "input_ids") if name in kwargs)]
    mask, given = kwargs.pop("attention_mask", None), kwargs.pop("generation_config", None)
    config, unknown = model._prepare_generation_config(given, **kwargs)
    usual = config._get_default_generation_params()
    changed = {name for name, value in config.to_diff_dict().items() if value != usual.get(name)}
    changed -= {name for name in ("output_attentions", "output_hidden_states") if not unknown}
    if unknown or changed - _SERVED or config.cache_implementation not in (None, "static"):
        return None
    ids = prompts[0] if len(prompts) == 1 else None
    if not (isinstance(ids, torch.Tensor) and ids.ndim == 2 and ids.dtype == torch.int64):
        return None
    if not ids.numel() or ids.device != model.device:
        return None
    # The default `max_length` counts new tokens, and one that was given counts all.
    limits = (kwargs.get("max_length"), getattr(given, "max_length", None))
    whole = any((*limits, model.generation_config.max_length))
    tokens = config.max_new_tokens or config.max_length - ids.shape[1] * whole
    if tokens < 1 or ids.shape[1] + tokens > most_positions(model):
        return None
    stops = torch.as_tensor([] if config.eos_token_id is None else config.eos_token_id).view(-1)
    pad = None if config.pad_token_id is None else int(config.pad_token_id)
    if mask is None:
        if pad is not None and pad not in stops and (ids == pad).any():
            return None  # transformers guesses a mask.
    elif mask.shape != ids.shape or mask.device != ids.device or not _pads_the_left(mask):
        return None
    sampling = None
    if config.do_sample:
        if config.temperature is None:
            return None
        sampling = Sampling(config.temperature, config.top_k, config.top_p, config.min_p)
    padded = None if mask is None or mask.all() else mask.long()
    return Request(ids, padded, tokens, sampling, stops.tolist(), pad)


def _pads_the_left(mask: torch.Tensor) -> bool:
    shown = (mask == 1).long()
    return bool(((shown.cummax(1).values == mask).all(1) & (mask[:, -1] == 1)).all())


class Generator:
    def __init__(self, model: Any, prefill: Way, decode: Way, scenario: Scenario) -> None:
        self._model, self._way, self._scenario = model, decode, scenario
        self._prefill = Prefill(model, prefill, (scenario.batch, scenario.prompt))
        self._decoders: dict[tuple[int, int], Decoder] = {}
        self._context: Context | None = None

    def __call__(self, wanted: Request) -> torch.Tensor:
        ids, mask, score = wanted.ids, wanted.mask, wanted.sampling or greedy
        prompt = ids.shape[1]
        logits, states = self._prefill(ids) if mask is None else self._prefill.padded(ids, mask)
        context, decoder = self._ready(states, prompt + wanted.tokens - 1)
        context.start(states, None if mask is None else (mask == 0).sum(1, keepdim=True))
        context.advance(score(logits))
        step, stops = decoder.step(context, score), ids.new_tensor(wanted.stops)
        made = 1
        while made < wanted.tokens:
            new = context.history[:, prompt : prompt + made]
            if wanted.stops and torch.isin(new, stops).any(1).all():
                break
            steps = min(_STEPS_BETWEEN_LOOKS, wanted.tokens - made)
            for _ in range(steps):
                step()
            made += steps
        new = context.history[:, prompt : prompt + made]
        return torch.cat([ids, _ended(new, stops, wanted.pad) if wanted.stops else new], dim=1)

    def drop_graphs(self) -> None:
        for part in (self._prefill, *self._decoders.values()):
            part.drop_graphs()

    def _ready(self, states: States, needed: int) -> tuple[Context, Decoder]:
        """The cache is the proved one, doubled until it is enough: each length is a compilation."""
        length = self._scenario.cache_tokens
        while length < needed:
            length *= 2
        shape = len(states[0][0]), min(length, most_positions(self._model))
        if self._context is None or (self._context.batch, self._context.length) != shape:
            self._context = None
            for decoder in self._decoders.values():
                decoder.drop_graphs()
            self._context = Context(states, shape[1])
        if shape not in self._decoders:
            self._decoders[shape] = Decoder(self._model, self._way)
        return self._context, self._decoders[shape]


def _ended(new: torch.Tensor, stops: torch.Tensor, pad: int | None) -> torch.Tensor:
    """Padded after each row's first stop token, and cut after the last row's."""
    stopping = torch.isin(new, stops).long()
    over = stopping.cumsum(1) - stopping > 0
    kept = int((~over).any(0).sum())
    return new.masked_fill(over, int(stops[0]) if pad is None else pad)[:, :kept]
