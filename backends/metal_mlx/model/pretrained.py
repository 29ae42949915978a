"""A model of mlx-lm's, by its hub name or its folder. No weight is read until it is used."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from autoresearch.errors import UsageError
from autoresearch.model.pretrained import VECTOR_NOISE, bad_weights, needs_remote_code, not_fetched
from autoresearch.model.scenario import Scenario
from autoresearch.text import in_one_line

from .modules import Module, is_float

_WEIGHTS = "model*.safetensors"


def require_mlx_lm() -> None:
    if importlib.util.find_spec("mlx_lm") is None:
        raise UsageError("a language model needs mlx-lm here: pip install 'autoresearch[mlx-lm]'")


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
        return _random(_architecture(scenario, _folder(source, files)), config)
    if not any(_folder(source, [*files, _WEIGHTS]).glob(_WEIGHTS)):
        raise bad_weights(f"{source} has no weights that mlx-lm reads ({_WEIGHTS})")
    try:
        return _build(scenario, folder, strict=True)
    except (Exception, SystemExit) as error:
        _architecture(scenario, folder)  # It raises if the weights are not the cause.
        cause = in_one_line(error)
        raise bad_weights(f"the weights of {source} do not load ({cause})") from None


def _folder(source: str, files: list[str]) -> Path:
    if Path(source).is_dir():
        return Path(source)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(source, allow_patterns=files))
    except Exception as error:
        raise not_fetched(source, error) from None


def _architecture(scenario: Scenario, folder: Path) -> Module:
    """mlx-lm reads any weights that it finds, so it is shown the folder without them."""
    with tempfile.TemporaryDirectory() as bare:
        for each in set(folder.iterdir()) - set(folder.glob(_WEIGHTS)):
            Path(bare, each.name).symlink_to(each.absolute())
        try:
            return _build(scenario, Path(bare), strict=False)
        except (Exception, SystemExit) as error:  # One of its models exits if it lacks a package.
            cause = in_one_line(error)
            raise UsageError(f"mlx-lm cannot build {scenario.source}: {cause}") from None


def _build(scenario: Scenario, folder: Path, *, strict: bool) -> Module:
    from mlx_lm import utils

    trust = scenario.trust_remote_code
    return utils.load_model(folder, lazy=True, strict=strict, trust_remote_code=trust)[0]


def _random(model: Module, config: dict[str, Any]) -> Module:
    """In the dtype and the quantisation that `config` names."""

    def stirred(weight: mx.array) -> mx.array:
        is_vector = weight.ndim == 1 and is_float(weight)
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
