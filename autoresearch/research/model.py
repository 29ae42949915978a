"""One language model, reached through litellm: its price, its limits, and its kinds of failure."""

import contextlib
import functools
import logging
import math
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from autoresearch.errors import UsageError
from autoresearch.keys import without_keys
from autoresearch.research.prompts import Prompt, estimated_tokens
from autoresearch.rewrite import Cost
from autoresearch.settings import ModelSettings
from autoresearch.text import clipped

_UNKNOWN_CONTEXT = 32768
_TOO_LONG = re.compile(r"context.{0,20}(length|size|window|limit)|prompt is too long", re.I)
# A provider with other ways to sign in is left to say so itself.
_NEED_A_KEY = ("anthropic", "deepseek", "gemini", "groq", "mistral", "openai", "openrouter", "xai")


class Trouble(Enum):
    DENIED = auto()
    """The key or the model's name."""
    BAD_REQUEST = auto()
    TOO_LONG = auto()
    UNREACHABLE = auto()
    LOST = auto()
    """It was sent and no answer came, so it may have been paid for."""
    BUSY = auto()


@dataclass(frozen=True)
class Answer:
    text: str
    cut_off: bool
    cost: Cost
    reply_tokens: int


@dataclass(frozen=True)
class NoAnswer:
    trouble: Trouble
    message: str
    retry_after_s: float = 0.0


@functools.cache
def _litellm() -> Any:
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # Else it fetches one.
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")  # Else it loads any .env that it finds.
    import litellm

    litellm.suppress_debug_info = True
    logging.getLogger("LiteLLM").disabled = True  # Its lines would not be cleared of keys.
    warnings.filterwarnings("ignore", module="pydantic")
    return litellm


class Model:
    def __init__(self, settings: ModelSettings) -> None:
        """Raises `UsageError` for all that can be seen to be wrong without a request."""
        self.name: str = settings.model
        self.settings = settings
        litellm = _litellm()
        try:
            bare, self._provider, *_ = litellm.get_llm_provider(
                self.name, api_base=settings.api_base
            )
        except litellm.BadRequestError:
            raise UsageError(
                f"litellm knows no provider for llm.model={self.name}: write PROVIDER/NAME, such "
                "as openai/NAME for any OpenAI-compatible server at llm.api_base"
            ) from None
        self._key = self._find_key()
        listed = (litellm.model_cost.get(key, {}) for key in (f"{self._provider}/{bare}", bare))
        self._facts: dict[str, Any] = next(filter(None, listed), {})
        self.context_tokens: int = (
            settings.context_tokens or self._facts.get("max_input_tokens") or _UNKNOWN_CONTEXT
        )
        self._prices = self._find_prices()

    @property
    def priced(self) -> bool:
        return self._prices is not None

    @property
    def reply_tokens(self) -> int:
        own: int = self._facts.get("max_output_tokens") or self.settings.reply_tokens
        return min(self.settings.reply_tokens, own, self.context_tokens // 3)

    def cost(self, prompt_tokens: int, reply_tokens: int) -> Cost:
        """With no help from the provider's cache, and so the most that it can be."""
        tokens = prompt_tokens + reply_tokens
        if self._prices is None:
            return Cost(tokens, 0.0, tokens)
        return Cost(tokens, prompt_tokens * self._prices[0] + reply_tokens * self._prices[1])

    def ask(self, prompt: Prompt, reply_tokens: int) -> Answer | NoAnswer:
        system: object = prompt.system
        if self._facts.get("cache_creation_input_token_cost") and "claude" in self.name:
            system = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
        # Ollama cuts a prompt to its own small default in silence.
        context = {"num_ctx": self.context_tokens} if self._provider.startswith("ollama") else {}
        own = {
            "model": self.name,
            "messages": [
                {"role": "system", "content": system},
                {"role": "user", "content": prompt.step},
            ],
            "max_tokens": reply_tokens,
            "timeout": self.settings.timeout_seconds,
            "max_retries": 0,
            "stream": False,
        }
        address = {"api_base": self.settings.api_base, "api_key": self._key}
        try:
            response = _litellm().completion(**context | address | self.settings.extra | own)
            return self._answer(response, prompt)
        except Exception as error:  # litellm raises its own, openai's, httpx's and plain ones.
            message = without_keys(str(error), self.settings.api_key_env)
            message = re.sub(r"litellm\.\w+: ", "", message).partition("Traceback (most")[0]
            return NoAnswer(_trouble(error), clipped(message, 300), _retry_after(error))

    def _answer(self, response: Any, prompt: Prompt) -> Answer:
        choice = next(iter(response.choices), None)
        text = (choice and choice.message.content) or ""
        usage = getattr(response, "usage", None)
        if usage and usage.prompt_tokens:
            reply_tokens = usage.completion_tokens
            cost = self.cost(usage.prompt_tokens, reply_tokens)
            billed = response._hidden_params.get("response_cost")
            if billed and self.priced and self.settings.input_price is None:
                cost = Cost(cost.tokens, billed)
        else:
            reply_tokens = estimated_tokens(text)
            cost = self.cost(prompt.tokens, reply_tokens)
        cut_off = bool(choice) and getattr(choice, "finish_reason", None) == "length"
        return Answer(without_keys(text, self.settings.api_key_env), cut_off, cost, reply_tokens)

    def _find_key(self) -> str | None:
        """None leaves it to litellm to read the provider's variable."""
        if variable := self.settings.api_key_env:
            if not (key := os.environ.get(variable, "").strip()):
                raise UsageError("the variable that llm.api_key_env names is not set")
            return key
        if self._provider not in _NEED_A_KEY:
            return None
        if not (missing := _litellm().validate_environment(self.name)["missing_keys"]):
            return None
        if self.settings.api_base:
            return "none"  # A server of one's own needs no key, but the client insists on one.
        raise UsageError(f"{self.name} needs a key: set {' or '.join(missing)}")

    def _find_prices(self) -> tuple[float, float] | None:
        """Dollars a token. In litellm's table, zero can also mean unknown."""
        given = self.settings
        if given.input_price is not None and given.output_price is not None:
            return given.input_price / 1e6, given.output_price / 1e6
        names = ("input_cost_per_token", "cache_creation_input_token_cost", "output_cost_per_token")
        plain, caching, output = (self._facts.get(name) or 0.0 for name in names)
        return (max(plain, caching), output) if plain and output else None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = []
    while error and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__ or error.__context__


def _trouble(error: Exception) -> Trouble:
    """litellm calls most failures of the connection a 500, so their causes are read too."""
    kinds = {type(cause).__name__ for cause in _causes(error)}
    status = getattr(error, "status_code", None)
    if kinds & {"ConnectError", "ConnectTimeout"}:
        return Trouble.UNREACHABLE
    if "ContextWindowExceededError" in kinds or (status == 400 and _TOO_LONG.search(str(error))):
        return Trouble.TOO_LONG
    if status in (401, 402, 403, 404) or "insufficient_quota" in str(error):
        return Trouble.DENIED
    if status in (400, 413, 422) or status is None:
        return Trouble.BAD_REQUEST
    answered = kinds & {"HTTPStatusError", "MaskedHTTPStatusError"}
    return Trouble.BUSY if answered and status not in (408, 504) else Trouble.LOST


def _retry_after(error: Exception) -> float:
    for cause in _causes(error):
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
            seconds = float(cause.response.headers["retry-after"])  # type: ignore[attr-defined]
            return seconds if math.isfinite(seconds) else 0.0
    return 0.0
