"""From `model=` and the `model` group of keys to a checked `Scenario`."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from autoresearch.dtypes import BYTES, DTYPES, canonical_dtype
from autoresearch.errors import UsageError, unknown
from autoresearch.model.pretrained import KINDS, check_config
from autoresearch.model.scenario import DECODE, FORWARD, PREFILL, Input, Scenario

_HUB_NAME = re.compile(r"(?:https?://(?:huggingface|hf)\.co/)?(\w[\w.-]*(?:/\w[\w.-]*)?)/?")
_PHASES = (PREFILL, DECODE, FORWARD)
_MOST = 1 << 24


def source_of(text: str) -> str | None:
    """As `Scenario.source` wants it. None for what is, or is meant to be, a GGUF file."""
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if os.path.isdir(path):
        if os.path.isfile(path / "config.json"):
            check_config(path / "config.json")
            return str(path)
        if not any(path.glob("*.gguf")):
            raise UsageError(f"the folder {text} has no config.json: {KINDS}")
        return None
    if factory := Scenario(str(path)).factory:
        if not os.path.isfile(factory[0]):
            raise UsageError(f"there is no file {factory[0]}: check the path")
        if not factory[1].isidentifier():
            raise UsageError(f"model={text} must end in a function's name, as in FILE.py:make")
        return str(path)
    if path.suffix == ".py":
        raise UsageError(f"name the function that makes the model: model={text}:FUNCTION")
    if path.suffix in (".json", ".safetensors") and os.path.isfile(path.with_name("config.json")):
        raise UsageError(f"give the model's folder, not a file in it: model={path.parent}")
    if os.path.isfile(path) or path.suffix.lower() == ".gguf":
        return None
    if not (named := _HUB_NAME.fullmatch(text.strip())):
        raise UsageError(f"there is no file or folder {text}, and that is no hub name: {KINDS}")
    return named[1]


def scenario_of(values: Any) -> Scenario:
    if not isinstance(values, Mapping):
        raise UsageError("model is a group of keys: write model.KEY=VALUE")
    given, known = dict(values), [field.name for field in dataclasses.fields(Scenario)]
    for key in given.keys() - known:
        raise unknown("key", f"model.{key}", [f"model.{name}" for name in known[1:]])
    for key in ("batch", "prompt", "generate", "cache"):
        value = given.get(key, 1)
        if not (type(value) is int and 0 < value < _MOST) and (key, value) != ("cache", None):
            raise UsageError(f"model.{key}={value} must be a whole number from 1 to {_MOST - 1}")
    for key in ("random_weights", "trust_remote_code"):
        if type(given.get(key, False)) is not bool:
            raise UsageError(f"model.{key}={given[key]} must be true or false")
    if given.get("dtype") is not None:
        given["dtype"] = canonical_dtype(str(given["dtype"]))
    given |= {"inputs": _inputs(given.get("inputs")), "phases": _phases(given.get("phases"))}
    given.setdefault("source", "")  # A stored run brings its own.
    scenario = Scenario(**given)
    least = scenario.prompt + scenario.generate
    if scenario.cache_tokens < least:
        raise UsageError(
            f"model.cache={scenario.cache} cannot hold model.prompt={scenario.prompt} and "
            f"model.generate={scenario.generate}: give at least {least}"
        )
    return scenario


def _phases(given: Any) -> list[str] | None:
    if given is None:
        return None
    names = [str(name).lower() for name in (given if isinstance(given, list) else [given])]
    for name in {*(names or [""])} - {*_PHASES}:
        raise unknown("phase", name, _PHASES)
    return [name for name in _PHASES if name in names]


def _inputs(given: Any) -> dict[str, Input]:
    mend = (
        "write 'model.inputs={x:[8,1024]}', or for integers under 500 "
        "'model.inputs={ids:{shape:[8,128],dtype:int64,high:500}}', with the quotes"
    )
    if not isinstance(given or {}, Mapping):
        raise UsageError(f"model.inputs must name each input: {mend}")
    found = {}
    for name, entry in (given or {}).items():
        if not str(name).isidentifier():
            raise UsageError(f"model.inputs has {name!r}, which is no argument's name: {mend}")
        keys = dict(entry) if isinstance(entry, Mapping) else {"shape": entry}
        for key in keys.keys() - Input.__dataclass_fields__:
            raise unknown(f"key of model.inputs.{name}", str(key), Input.__dataclass_fields__)
        try:
            one = msgspec.convert(keys, Input)
        except msgspec.ValidationError as error:
            raise UsageError(f"model.inputs.{name}: {error}: {mend}") from None
        if min([*one.shape, one.high]) < 1:
            raise UsageError(f"the sizes of model.inputs.{name}, and its high, must be 1 or more")
        if one.dtype is not None and one.dtype not in BYTES.keys() - DTYPES:
            try:
                one = dataclasses.replace(one, dtype=canonical_dtype(one.dtype))
            except UsageError:
                raise unknown(f"dtype of model.inputs.{name}", one.dtype or "", BYTES) from None
        found[name] = one
    return found
