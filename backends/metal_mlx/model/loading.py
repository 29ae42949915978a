"""From a scenario to a model, and the work that every entrant does with it."""

import dataclasses
import inspect

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from autoresearch.errors import UsageError, unknown
from autoresearch.model.factory import Arguments, call_factory
from autoresearch.model.scenario import DECODE, FORWARD, PREFILL, Input, Scenario

from ..arrays import dtype_name
from . import pretrained
from .layers import FEW_ROWS
from .modules import Module, dtype_of, is_float, weight_bytes
from .steps import UNTIMED_TOKENS, Decode, Forward, Prefill, Steps

_SEED = 0
_EMULATED_BYTES = 1 << 28
"""Of weights, times the tokens that pass through them: some seconds' work."""
_RETURNS = "return `module, inputs`, where inputs is an array, a tuple or a dict by argument"


@dataclasses.dataclass(frozen=True)
class Subject:
    model: Module
    phases: dict[str, Steps]
    warnings: list[str]

    @property
    def description(self) -> str:
        modules = self.model.modules()
        bits = sorted({each.bits for each in modules if "scales" in each and hasattr(each, "bits")})
        quantised = f", quantised to {' and '.join(map(str, bits))} bits" if bits else ""
        name = getattr(self.model, "model_type", type(self.model).__name__)
        size = f"{weight_bytes(self.model) / 1e6:,.1f} MB of weights"
        return f"{name}, {size}, {dtype_name(dtype_of(self.model))}{quantised}"


def load(scenario: Scenario, *, emulated: bool) -> Subject:
    mx.random.seed(_SEED)
    model, example = _made(*scenario.factory) if scenario.factory else (None, None)
    model = pretrained.load(scenario) if model is None else model
    model.eval()
    if scenario.dtype:
        dtype = getattr(mx, scenario.dtype)
        model.set_dtype(dtype)
        example = tree_map(lambda x: x.astype(dtype) if is_float(x) else x, example)
    if scenario.inputs:
        example = (), {name: _drawn(each, model) for name, each in scenario.inputs.items()}
    warnings: list[str] = []
    phases: dict[str, Steps]
    if example is not None:
        phases = {FORWARD: Forward(example)}
    elif decodes(model):
        pretrained.require_mlx_lm()
        fitted = _fitted(scenario, model)
        if fitted.prompt != scenario.prompt:
            warnings.append(f"the prompt is {fitted.prompt} tokens: the model has room for no more")
        if (checked := _affordable(fitted, model) if emulated else fitted) != fitted:
            lengths = f"a prompt of {checked.prompt} tokens, and {checked.generate} more"
            warnings.append(f"the emulator is slow, so the model is checked on {lengths}")
        shared = model, fitted, checked
        phases = {PREFILL: Prefill(*shared), DECODE: Decode(*shared)}
    else:
        raise UsageError(
            f"the inputs of {type(model).__name__} are not known: return them from the factory, or "
            "give each argument as 'model.inputs={x:{shape:[8,512]}}'"
        )
    for name in scenario.phases or ():
        if name not in phases:
            raise UsageError(f"this model has no phase {name}, only {' and '.join(phases)}")
    wanted = {name: steps for name, steps in phases.items() if name in (scenario.phases or phases)}
    return Subject(model, wanted, warnings)


def decodes(model: Module) -> bool:
    """Whether it is a language model, as mlx-lm's `generate` wants one."""
    has_layers = hasattr(model, "layers") or hasattr(model, "make_cache")
    return has_layers and "cache" in inspect.signature(model.__call__).parameters


def _made(file: str, name: str) -> tuple[Module, Arguments | None]:
    module, arguments = call_factory(file, name)
    if not (isinstance(module, nn.Module) and callable(module)):
        kind = f"{type(module).__module__}.{type(module).__name__}"
        raise UsageError(f"{name} in {file} gave a {kind}, not an mlx.nn.Module: {_RETURNS}")
    return module, arguments


def _fitted(scenario: Scenario, model: Module) -> Scenario:
    """With no more tokens than the model has positions for."""
    settings = getattr(model, "args", None)
    most = getattr(settings, "n_positions", 0) or getattr(settings, "max_position_embeddings", 0)
    return scenario.within(most - UNTIMED_TOKENS) if most else scenario


def _affordable(scenario: Scenario, model: Module) -> Scenario:
    tokens = _EMULATED_BYTES // max(weight_bytes(model), 1) // scenario.batch
    prompt, generate = max(tokens, FEW_ROWS + 4), max(tokens // 8, 2)
    return dataclasses.replace(
        scenario, prompt=min(scenario.prompt, prompt), generate=min(scenario.generate, generate)
    )


def _drawn(wanted: Input, model: Module) -> mx.array:
    kinds = {dtype_name(each): each for each in vars(mx).values() if isinstance(each, mx.Dtype)}
    if wanted.dtype and wanted.dtype not in kinds:
        raise unknown("dtype in model.inputs", wanted.dtype, kinds)
    dtype = kinds[wanted.dtype] if wanted.dtype else dtype_of(model)
    if mx.issubdtype(dtype, mx.floating):
        return mx.random.normal(wanted.shape).astype(dtype)
    return mx.random.randint(0, wanted.high, wanted.shape).astype(dtype)
