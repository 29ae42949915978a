"""From a scenario to a model in memory, and the inputs that every entrant gets."""

import dataclasses
import importlib.util
import sys
from typing import Any

import torch
from torch.utils import _pytree as pytree

from autoresearch.errors import UsageError, unknown
from autoresearch.model.factory import Arguments
from autoresearch.model.scenario import Input, Scenario

from . import factory, guessing, memory

_SEED = 0


def is_transformers(module: object) -> bool:
    library = sys.modules.get("transformers")
    return library is not None and isinstance(module, library.PreTrainedModel)


def dtype_of(module: torch.nn.Module) -> torch.dtype:
    """That of the most weights."""
    floats = [each for each in module.parameters() if each.is_floating_point()]
    return max(floats, key=torch.numel).dtype if floats else torch.float32


def most_positions(module: Any) -> int:
    config = module.config.get_text_config() if is_transformers(module) else None
    most = getattr(config, "max_position_embeddings", None)
    return most if isinstance(most, int) and most > 1 else sys.maxsize


def fitted(scenario: Scenario, module: Any) -> Scenario:
    """With no more tokens than the model has positions for."""
    if not is_transformers(module):
        return scenario
    most = most_positions(module)
    if not module.can_generate():
        # RoBERTa and its kin count their positions from after the padding token's.
        tables = (m for name, m in module.named_modules() if name.endswith("position_embeddings"))
        first = getattr(next(tables, None), "padding_idx", None)
        most -= 0 if first is None else first + 1
        return dataclasses.replace(scenario, prompt=min(scenario.prompt, most))
    return scenario.within(most)


class Source:
    """`outline` is the model, or for one of transformers', its shape without weights."""

    def __init__(self, scenario: Scenario, device: torch.device) -> None:
        self._device = device
        self._example: Arguments | None = None
        self._pretrained = None
        self.warnings: list[str] = []
        self.outline: Any
        if scenario.factory:
            torch.manual_seed(_SEED)
            self.outline, self._example = factory.build(*scenario.factory)
            self.outline.eval()
            if scenario.dtype:
                self.outline.to(getattr(torch, scenario.dtype))
        else:
            if importlib.util.find_spec("transformers") is None:
                raise UsageError("it needs transformers: pip install 'autoresearch[transformers]'")
            from .pretrained import Pretrained

            old = device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
            self._pretrained = Pretrained(scenario, torch.float16 if old else torch.bfloat16)
            self.outline = self._pretrained.skeleton
            if self._pretrained.narrowed:
                name = str(self._pretrained.dtype).removeprefix("torch.")
                self.warnings.append(
                    f"the model names no 16-bit dtype, and is tuned in {name}: load it so for "
                    "`apply`, or give model.dtype="
                )
        self.scenario = fitted(scenario, self.outline)
        if self.has_prompt and self.scenario.prompt != scenario.prompt:
            self.warnings.append(
                f"the prompt is {self.scenario.prompt} tokens: the model has no positions for more"
            )

    @property
    def has_inputs(self) -> bool:
        return bool(self.scenario.inputs) or self._example is not None

    @property
    def has_prompt(self) -> bool:
        """Whether `model.prompt` sets the length of its input."""
        model = self.outline
        if self.has_inputs or not is_transformers(model):
            return False
        return model.main_input_name == "input_ids" or (
            model.can_generate() and not guessing.has_decoder(model)
        )

    def load(self) -> Any:
        memory.require_room(self.outline, self._device)
        if self._pretrained is None:
            return self.outline.to(self._device)
        torch.manual_seed(_SEED)
        return self._pretrained.load(self._device)

    def tokens(self, length: int, device: torch.device) -> torch.Tensor:
        config = self.outline.config.get_text_config()
        shape = self.scenario.batch, length
        return torch.randint(config.vocab_size, shape, generator=_generator()).to(device)

    def arguments(self, prompt: int, device: torch.device) -> Arguments:
        """For a forward pass."""
        dtype = dtype_of(self.outline)

        def placed(tensor: torch.Tensor) -> torch.Tensor:
            cast = self.scenario.dtype and tensor.is_floating_point()
            # A copy, since the model may write into it.
            return tensor.detach().to(device, dtype if cast else tensor.dtype, copy=True)

        if self._example is not None and not self.scenario.inputs:
            example: Arguments = pytree.tree_map_only(torch.Tensor, placed, self._example)
            return example
        generator = _generator()
        inputs = self.scenario.inputs or self._usual_inputs(prompt)
        named: dict[str, Any] = {
            name: _drawn(each, dtype, generator).to(device) for name, each in inputs.items()
        }
        if is_transformers(model := self.outline):
            # Dynamo cannot trace a growing cache on the meta device.
            if model.can_generate() or (
                device.type == "meta" and "use_cache" in guessing.parameters(model)
            ):
                named.setdefault("use_cache", False)
            if self.has_prompt and guessing.has_decoder(model):
                guessing.end_once(named["input_ids"], getattr(model.config, "eos_token_id", None))
        return (), named

    def asking_for_inputs(self) -> str:
        """With the model's own arguments, and the likeliest shapes."""
        model, scenario = self.outline, self.scenario
        if is_transformers(model):
            inputs = guessing.for_transformers(model, scenario.batch, scenario.prompt)
        else:
            inputs = guessing.for_any_module(model)
        return (
            "return them from a factory, or give each argument's own shape, as in "
            f"'model.inputs={guessing.as_override(inputs)}'"
        )

    def _usual_inputs(self, prompt: int) -> dict[str, Input]:
        model = self.outline
        main = model.main_input_name if is_transformers(model) else ""
        if main == "input_ids" or (main == "pixel_values" and not guessing.has_decoder(model)):
            return guessing.likely(model, [main], self.scenario.batch, prompt)
        kind = type(model).__name__
        raise UsageError(f"the inputs of {kind} are not known: {self.asking_for_inputs()}")


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(_SEED)


def _drawn(wanted: Input, usual: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    kinds = {name: kind for name, kind in vars(torch).items() if isinstance(kind, torch.dtype)}
    if wanted.dtype and wanted.dtype not in kinds:
        raise unknown("dtype in model.inputs", wanted.dtype, kinds)
    dtype = kinds[wanted.dtype] if wanted.dtype else usual
    if dtype.is_floating_point:
        return torch.randn(wanted.shape, generator=generator).to(dtype)
    return torch.randint(wanted.high, wanted.shape, generator=generator).to(dtype)
