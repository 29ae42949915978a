"""The typed schemas of the `budget`, `search`, `judge` and `llm` groups. Defaults are in conf/."""

import dataclasses
import math
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from autoresearch.errors import UsageError, unknown

AUTO = "auto"
_ABSURD = 1e9
_SECRET_NAME = re.compile(r"(key|token|secret|password|credentials?|authorization)$", re.IGNORECASE)
# In an address, or in a dict that is still the text of an override.
_SECRET_INSIDE = re.compile(
    r"//[^/]*@|[?&{,] *[\w-]*(key|token|secret|authorization) *[=:]", re.IGNORECASE
)


@dataclass(frozen=True)
class _Group:
    group: ClassVar[str]
    may_be_zero: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            zero = name in self.may_be_zero
            if type(value) in (int, float) and not (0 < value < _ABSURD or (zero and value == 0)):
                least = "of zero or more" if zero else "above zero"
                raise UsageError(f"{self.group}.{name}={value} must be a number {least}, under 1e9")


@dataclass(frozen=True)
class Budget(_Group):
    group = "budget"
    minutes: Any
    """Like `usd`: a number, None for no limit, or `AUTO`, which depends on who proposes."""
    trials: int | None
    usd: Any = AUTO
    tokens: int | None = None
    replies: int | None = None

    def __post_init__(self) -> None:
        for name, value in (("minutes", self.minutes), ("usd", self.usd)):
            if value not in (AUTO, None) and type(value) not in (int, float):
                raise UsageError(f"budget.{name}={value} must be a plain number, null or {AUTO}")
        super().__post_init__()

    def seconds(self, *, with_model: bool) -> float:
        usual = 30 if with_model else 1.5
        return 60 * (usual if self.minutes == AUTO else self.minutes or math.inf)

    @property
    def dollars(self) -> float:
        return 5.0 if self.usd == AUTO else self.usd or math.inf


@dataclass(frozen=True)
class SearchSettings(_Group):
    group = "search"
    random_trials: int
    exploration: float
    untimed_trials: int
    compilers: int | None
    short_trials: int
    long_trials: int


@dataclass(frozen=True)
class JudgeSettings(_Group):
    group = "judge"
    deterministic: bool
    compile_seconds: float
    call_seconds: float
    memory_gb: float | None


@dataclass(frozen=True)
class ModelSettings(_Group):
    """The keys of `llm` that each of several models may set for itself."""

    group = "llm"
    may_be_zero = ("input_price", "output_price", "repairs")
    model: Any
    api_base: str | None
    api_key_env: str | None
    input_price: float | None
    output_price: float | None
    context_tokens: int | None
    reply_tokens: int
    timeout_seconds: float
    extra: dict[str, Any]

    def __post_init__(self) -> None:
        refuse_secrets("llm", dataclasses.asdict(self))
        super().__post_init__()
        if (self.input_price is None) != (self.output_price is None):
            raise UsageError("give both llm.input_price and llm.output_price, or neither")
        if self.api_base and not re.match(r"https?://\S+$", self.api_base):
            raise UsageError("llm.api_base must be an address that starts with http:// or https://")
        if self.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise UsageError("llm.api_key_env takes the name of a variable, such as MY_API_KEY")


@dataclass(frozen=True)
class LlmSettings(ModelSettings):
    concurrency: int
    repairs: int
    templates: str | None
    untimed: bool

    def entries(self) -> list[dict[str, Any]]:
        """For each model, its values for `ModelSettings`."""
        shared = {key.name: getattr(self, key.name) for key in dataclasses.fields(ModelSettings)}
        listed = self.model if isinstance(self.model, list) else [self.model]
        named = [] if self.model is None else listed
        entries = [each if isinstance(each, dict) else {"model": each} for each in named]
        for entry in entries:
            for key in entry.keys() - shared.keys():
                raise unknown("key of a model in llm.model", str(key), shared)
            if not isinstance(entry.get("model"), str) or not entry["model"].strip():
                raise UsageError("llm.model takes a name such as openai/NAME, or a list of them")
        return [shared | entry | {"model": entry["model"].strip()} for entry in entries]


def refuse_secrets(key: str, value: object) -> None:
    """The configuration is stored with the run, so it may not hold a key. Never echoes one."""
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            refuse_secrets(f"{key}.{name}", inner)
    elif isinstance(value, str) and (_SECRET_NAME.search(key) or _SECRET_INSIDE.search(value)):
        raise UsageError(
            f"{key} would store a key with the run: put it in the provider's environment "
            "variable, or in one that llm.api_key_env names"
        )
