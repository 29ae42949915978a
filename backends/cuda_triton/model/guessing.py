"""What a model's `forward` is likely to take, where the user has not said."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from autoresearch.model.scenario import Input

_ANY, _EXAMPLE_TOKENS = Input([8, 1024]), 64
_SAMPLES = 160_000
"""Ten seconds of speech."""


def for_transformers(model: Any, batch: int, prompt: int) -> dict[str, Input]:
    names = [model.main_input_name]
    if parameters(model).keys() >= set(both := ["input_ids", "pixel_values"]):
        names = both
    return likely(model, names, batch, min(prompt, _EXAMPLE_TOKENS))


def for_any_module(model: Any) -> dict[str, Input]:
    needed = (name for name, each in parameters(model).items() if _is_needed(each))
    return dict.fromkeys([*needed] or ["x"], _ANY)


def likely(model: Any, names: list[str], batch: int, tokens: int) -> dict[str, Input]:
    """For a model of transformers'."""
    if has_decoder(model) and "decoder_input_ids" in parameters(model):
        names = [*names, "decoder_input_ids"]
    return {name: _likely_input(name, model.config, batch, tokens) for name in names}


def as_override(inputs: Mapping[str, Input]) -> str:
    return "{" + ",".join(f"{name}:{_as_typed(each)}" for name, each in inputs.items()) + "}"


def _likely_input(name: str, config: Any, batch: int, tokens: int) -> Input:
    match name:
        case "input_ids" | "decoder_input_ids":
            words = getattr(config.get_text_config(), "vocab_size", 2)
            return Input([batch, tokens], "int64", words)
        case "pixel_values":
            vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
            size = getattr(vision, "image_size", None) or 224
            sides = [size, size] if isinstance(size, int) else list(size)
            return Input([batch, getattr(vision, "num_channels", 3), *sides])
        case "input_features":  # As Whisper's, which halves its frames.
            frames = 2 * getattr(config, "max_source_positions", 1500)
            return Input([batch, getattr(config, "num_mel_bins", 80), frames])
        case "input_values":
            return Input([batch, _SAMPLES])
    return _ANY


def _as_typed(wanted: Input) -> str:
    integers = f",dtype:{wanted.dtype},high:{wanted.high}" if wanted.dtype else ""
    return f"{{shape:[{','.join(map(str, wanted.shape))}]{integers}}}"


def end_once(ids: torch.Tensor, end: object) -> None:
    """The classifiers of BART and T5 read the last such token, and want as many in each row."""
    if isinstance(end, int):
        ids.masked_fill_(ids == end, abs(end - 1))
        ids[:, -1] = end


def parameters(model: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def _is_needed(each: inspect.Parameter) -> bool:
    return each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)


def has_decoder(model: Any) -> bool:
    return bool(model.config.is_encoder_decoder)
