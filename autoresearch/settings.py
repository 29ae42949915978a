"""The typed schemas of the `budget`, `search`, `judge` and `llm` groups. Defaults are in conf/."""

import dataclasses
import math
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from autoresearch.errors import UsageError, unknown
from autoresearch.keys import refuse_keys

AUTO = "auto"
_ABSURD = 1e9
# In `llm.extra` these would change what a request costs, unknown to the budget.
_NOT_EXTRA = ("max_tokens", "max_completion_tokens", "n", "num_retries", "fallbacks", "model")
OF_A_MODEL = ("input_price", "output_price", "context_tokens")
OF_A_SERVER = ("api_base", "api_key_env", "extra")
"""Keys of `llm` that must not pass to another: it would be taken for free, or be sent a key."""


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
    build_minutes: float = 10

    def __post_init__(self) -> None:
        for name, value in (("minutes", self.minutes), ("usd", self.usd)):
            if value not in (AUTO, None) and type(value) not in (int, float):
                raise UsageError(f"budget.{name}={value} must be a plain number, null or {AUTO}")
        super().__post_init__()

    @property
    def is_default(self) -> bool:
        """Whether the user has left the amount of tuning to us."""
        return self.minutes == AUTO and self.trials is None

    def seconds(self, workloads: int | None, *, with_model: bool) -> float:
        """`workloads` is None for a whole model, which searches only as many as it can afford."""
        each, whole = (30, 30) if with_model else (1.5, 8)
        usual = whole if workloads is None else workloads * each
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
        refuse_keys("llm", dataclasses.asdict(self))
        super().__post_init__()
        if (self.input_price is None) != (self.output_price is None):
            raise UsageError("give both llm.input_price and llm.output_price, or neither")
        for name in self.extra.keys() & _NOT_EXTRA:
            raise UsageError(f"llm.extra.{name} would get round the budget: see llm.reply_tokens")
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
    shares_device: bool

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
        apart: dict[str, Any] = shared | dict.fromkeys(OF_A_MODEL + OF_A_SERVER) | {"extra": {}}
        return [
            (apart if "api_base" in entry else shared) | entry | {"model": entry["model"].strip()}
            for entry in entries
        ]
