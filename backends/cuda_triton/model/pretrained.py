"""A model of transformers', by its hub name or its folder."""

import os
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from autoresearch.errors import UsageError
from autoresearch.model.pretrained import VECTOR_NOISE, bad_weights, needs_remote_code, not_fetched
from autoresearch.model.scenario import Scenario
from autoresearch.text import in_one_line

_WEIGHTS = (".safetensors", ".bin")


class Pretrained:
    """Reads only the configuration, until `load`."""

    def __init__(self, scenario: Scenario, narrow: torch.dtype) -> None:
        """`narrow` is the dtype for a model that names no 16-bit one."""
        transformers.utils.logging.disable_progress_bar()
        self._scenario = scenario
        self._trust = {"trust_remote_code": scenario.trust_remote_code}
        config = self._config = self._read_config()
        source = scenario.source
        wanted = os.path.isdir(source) and not scenario.random_weights
        if wanted and not any(name.endswith(_WEIGHTS) for name in os.listdir(source)):
            raise bad_weights(f"{source} has no weights")
        own = config.dtype if config.dtype in (torch.float16, torch.bfloat16) else None
        self.dtype: torch.dtype = (
            getattr(torch, scenario.dtype) if scenario.dtype else own or narrow
        )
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
            cause = in_one_line(error)
            raise bad_weights(f"the weights of {source} cannot be loaded ({cause})") from None
        if len(report["missing_keys"]) > len(model.state_dict()) // 2:
            raise bad_weights(f"the weights in {source} are not a {self._kind.__name__}'s")
        return model.to(device).eval()

    def _random(self, device: torch.device) -> Any:
        with device:
            model = self._kind._from_config(self._config, **self._options).eval()
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.data.add_(torch.randn_like(weight), alpha=VECTOR_NOISE)
        return model

    def _read_config(self) -> Any:
        source = self._scenario.source
        try:
            stored, _ = transformers.PreTrainedConfig.get_config_dict(source)
        except Exception as error:
            raise not_fetched(source, error) from None
        known = stored.get("model_type") in CONFIG_MAPPING
        if not known and "auto_map" in stored and not self._scenario.trust_remote_code:
            raise needs_remote_code(source)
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
