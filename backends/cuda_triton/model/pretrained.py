"""A model of transformers', by its hub name or its folder."""

import os
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from autoresearch.errors import UsageError
from autoresearch.model.scenario import Scenario

from .factory import in_one_line

_RANDOM = "model.random_weights=true"
_VECTOR_NOISE = 0.05


class Pretrained:
    """Reads only the configuration, until `load`."""

    def __init__(self, scenario: Scenario, narrow: torch.dtype) -> None:
        """`narrow` is the dtype for a model that names no 16-bit one."""
        transformers.utils.logging.disable_progress_bar()
        self._scenario = scenario
        self._trust = {"trust_remote_code": scenario.trust_remote_code}
        config = self._config = self._read_config()
        source = scenario.source
        if os.path.isdir(source) and not scenario.random_weights:
            if not any(name.endswith((".safetensors", ".bin")) for name in os.listdir(source)):
                raise UsageError(f"{source} has no weights: add them, or give {_RANDOM}")
        own = config.dtype if config.dtype in (torch.float16, torch.bfloat16) else None
        self.dtype: torch.dtype = getattr(torch, scenario.dtype) if scenario.dtype else own or narrow
        self.narrowed = not (scenario.dtype or own)
        try:
            with torch.device("meta"):
                self._kind = self._find_class()
                # Named outright, since a configuration may ask for kernels from the hub.
                attention = "sdpa" if self._kind._supports_sdpa else "eager"
                self._options = {"dtype": self.dtype, "attn_implementation": attention}
                self.skeleton = self._kind._from_config(config, **self._options).eval()
                """The model with no memory behind its weights."""
        except Exception as error:
            cause = in_one_line(error)
            raise UsageError(f"transformers cannot build {source}: {cause}") from None

    def load(self, device: torch.device) -> Any:
        if self._scenario.random_weights:
            return self._random(device)
        source = self._scenario.source
        try:
            model, report = self._kind.from_pretrained(
                source, config=self._config, output_loading_info=True, **self._options | self._trust
            )
        except Exception as error:
            raise UsageError(
                f"the weights of {source} cannot be loaded ({in_one_line(error)}): mend that, or "
                f"tune its architecture with {_RANDOM}"
            ) from None
        if len(report["missing_keys"]) > len(model.state_dict()) // 2:
            kind = self._kind.__name__
            raise UsageError(f"the weights in {source} are not a {kind}'s: give others, or {_RANDOM}")
        return model.to(device).eval()

    def _random(self, device: torch.device) -> Any:
        with device:
            model = self._kind._from_config(self._config, **self._options).eval()
        for weight in model.parameters():
            if weight.ndim == 1:  # Biases of 0 and gains of 1 would hide a kernel that skips them.
                weight.data.add_(torch.randn_like(weight), alpha=_VECTOR_NOISE)
        return model

    def _read_config(self) -> Any:
        source = self._scenario.source
        if os.path.isdir(source) and not os.path.isfile(os.path.join(source, "config.json")):
            raise UsageError(f"{source} has no config.json: give a folder that transformers saved")
        try:
            stored, _ = transformers.PreTrainedConfig.get_config_dict(source)
        except Exception as error:
            raise _unreadable(source, error) from None
        known = stored.get("model_type") in CONFIG_MAPPING
        if not known and "auto_map" in stored and not self._scenario.trust_remote_code:
            raise UsageError(
                f"{source} needs its own Python code to be run: read that code, and if you trust "
                "it, add model.trust_remote_code=true"
            )
        try:
            return transformers.AutoConfig.from_pretrained(source, **self._trust)
        except Exception as error:
            cause, version = in_one_line(error), transformers.__version__
            raise UsageError(f"transformers {version} cannot read {source}: {cause}") from None

    def _find_class(self) -> Any:
        config = self._config
        remote = getattr(config, "auto_map", {}) if self._scenario.trust_remote_code else {}
        name = next(iter(config.architectures or ()), "")
        named = None if remote else getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
        # transformers can put a language head on an encoder, too.
        decodes = "AutoModelForCausalLM" in remote or (
            config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
            and config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        )
        auto = transformers.AutoModelForCausalLM if decodes else transformers.AutoModel
        return type(auto.from_config(config, attn_implementation="eager", **self._trust))


def _unreadable(source: str, error: Exception) -> UsageError:
    if os.path.isdir(source):
        return UsageError(f"the config.json in {source} cannot be read: {in_one_line(error)}")
    if "gated" in str(error):
        return UsageError(f"{source} is gated: ask for access on the hub, and run `hf auth login`")
    return UsageError(
        f"there is no model {source}, or the hub cannot be reached ({in_one_line(error)}): give "
        "a hub name, a folder, FILE.py:FUNCTION or a GGUF file"
    )
