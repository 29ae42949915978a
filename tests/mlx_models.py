"""Tiny models of mlx-lm's architectures, with random weights."""

import json

import pytest

from autoresearch.model.scenario import Scenario

pytest.importorskip("mlx_lm")

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from autoresearch.backends.metal_mlx.model import pretrained

VOCABULARY = 160
_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
}
_GEMMA = _LLAMA | {"head_dim": 32, "rms_norm_eps": 1e-6}
ARCHITECTURES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA | {"tie_word_embeddings": False},
    "qwen3": _LLAMA | {"head_dim": 32},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"query_pre_attn_scalar": 24},
    "gemma3_text": _GEMMA | {"sliding_window": 8, "sliding_window_pattern": 2},
    "phi3": _LLAMA,
    "gpt2": {
        "n_embd": 64,
        "n_head": 4,
        "n_layer": 2,
        "n_ctx": 128,
        "n_positions": 128,
        "layer_norm_epsilon": 1e-5,
    },
    "mixtral": _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def configured(folder, kind, bits=None, **changes):
    """A folder with only a config.json."""
    config = {"model_type": kind, "vocab_size": VOCABULARY, **ARCHITECTURES.get(kind, _LLAMA)}
    if bits:
        config["quantization"] = {"group_size": 32, "bits": bits}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def tiny(folder, kind, bits=None, **changes):
    mx.random.seed(0)
    configured(folder, kind, bits, **changes)
    return pretrained.load(Scenario(str(folder), random_weights=True)).eval()


def saved(folder, kind, bits=None, **changes):
    """A folder that `mlx_lm.load` reads. Its words are `w0`, `w1` and so on."""
    weights = dict(tree_flatten(tiny(folder, kind, bits, **changes).parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    words = {f"w{token}": token for token in range(VOCABULARY)}
    tokenizer = {
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w0"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def logits_of(model, batch=1, cache=None, prompt=12):
    """Of a prompt and 3 more tokens. `cache` makes a layer's."""
    text = mx.random.randint(0, VOCABULARY, (batch, prompt + 3), key=mx.random.key(0))
    held = list(map(cache, model.layers)) if cache else make_prompt_cache(model)
    parts = [model(part, cache=held) for part in mx.split(text, range(prompt, prompt + 3), axis=1)]
    return mx.concatenate(parts, axis=1).astype(mx.float32)[:, 3:]  # Padding may come first.


def assert_close(found, wanted, tolerance):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    assert mx.abs(found - wanted).max() <= tolerance * mx.abs(wanted).max()
