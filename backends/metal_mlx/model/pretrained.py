"""A model of mlx-lm's, by its hub name or its folder. No weight is read until it is used."""

import importlib.util
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from autoresearch.errors import UsageError
from autoresearch.model.factory import in_one_line
from autoresearch.model.pretrained import VECTOR_NOISE, bad_weights, needs_remote_code, not_fetched
from autoresearch.model.scenario import Scenario

from .recognition import Module

_WEIGHTS = "model*.safetensors"


def require_mlx_lm() -> None:
    if importlib.util.find_spec("mlx_lm") is None:
        raise UsageError("it needs mlx-lm: pip install 'autoresearch[mlx-lm]'")


def load(scenario: Scenario) -> Module:
    require_mlx_lm()
    from mlx_lm import utils

    source, folder = scenario.source, _folder(scenario.source, ["*.json"])
    try:
        config = utils.load_config(folder)
        is_remote = config.get("model_file") is not None
    except FileNotFoundError:
        raise UsageError(f"{source} has no config.json: give a model that mlx-lm loads") from None
    except (OSError, ValueError, AttributeError) as error:
        cause = in_one_line(error)
        raise UsageError(f"the config.json of {source} cannot be read: {cause}") from None
    if is_remote and not scenario.trust_remote_code:
        raise needs_remote_code(source)
    files = ["*.json", *["*.py"] * is_remote]
    if scenario.random_weights:
        return _random(_build(scenario, _folder(source, files), strict=False), config)
    if not any(_folder(source, [*files, _WEIGHTS]).glob(_WEIGHTS)):
        raise bad_weights(f"{source} has no weights that mlx-lm reads ({_WEIGHTS})")
    return _build(scenario, folder, strict=True)


def _folder(source: str, files: list[str]) -> Path:
    if Path(source).is_dir():
        return Path(source)
    from huggingface_hub import snapshot_download, utils

    utils.disable_progress_bars()
    try:
        return Path(snapshot_download(source, allow_patterns=files))
    except Exception as error:
        raise not_fetched(source, error) from None


def _build(scenario: Scenario, folder: Path, *, strict: bool) -> Module:
    from mlx_lm import utils

    try:
        trust = scenario.trust_remote_code
        return utils.load_model(folder, lazy=True, strict=strict, trust_remote_code=trust)[0]
    except Exception as error:
        raise UsageError(f"mlx-lm cannot load {scenario.source}: {in_one_line(error)}") from None


def _random(model: Module, config: dict[str, Any]) -> Module:
    """In the dtype and the quantisation that `config` names."""

    def stirred(weight: mx.array) -> mx.array:
        is_vector = weight.ndim == 1 and mx.issubdtype(weight.dtype, mx.floating)
        return weight + VECTOR_NOISE * mx.random.normal(weight.shape) if is_vector else weight

    model.update(tree_map(stirred, model.parameters()))
    named = config.get("dtype") or config.get("torch_dtype")
    model.set_dtype({"bfloat16": mx.bfloat16, "float32": mx.float32}.get(str(named), mx.float16))
    if layout := config.get("quantization"):
        usual = {name: layout[name] for name in ("group_size", "bits", "mode") if name in layout}

        def fits(path: str, module: Module) -> Any:
            can = hasattr(module, "to_quantized")
            return can and module.weight.shape[-1] % usual["group_size"] == 0 and path not in layout

        nn.quantize(model, **usual, class_predicate=fits)
    return model
