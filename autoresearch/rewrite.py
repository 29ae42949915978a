"""What is recorded about new kernels, and about the requests to a model that brought them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal


class Flaw(StrEnum):
    """Why a proposal never reached the device."""

    EMPTY = "empty"
    NO_CODE = "no_code"
    CUT_OFF = "cut_off"
    BAD_EDIT = "bad_edit"
    UNCHANGED = "unchanged"
    DUPLICATE = "duplicate"
    REFUSED = "refused"


@dataclass(frozen=True, kw_only=True)
class Proposal:
    author: str
    """A model's name, or `submit`."""
    parent: str | None
    """The hash of the source that it was made from."""
    hypothesis: str
    repairs: int = 0
    """How many failures in a row lie between it and the idea."""
    request: int | None = None
    flaw: Flaw | None = None
    message: str = ""


@dataclass(frozen=True, kw_only=True)
class Rewrite(Proposal):
    number: int
    workload: str
    source_hash: str | None
    """None if it brought no new source."""
    fingerprint: str | None
    elapsed_s: float

    @property
    def name(self) -> str:
        return f"rewrite {self.number}"


@dataclass(frozen=True)
class Cost:
    tokens: int = 0
    usd: float = 0.0
    unpriced_tokens: int = 0
    """Those of `tokens` that `usd` does not cover, since their model has no known price."""

    def __add__(self, other: "Cost") -> "Cost":
        unpriced = self.unpriced_tokens + other.unpriced_tokens
        return Cost(self.tokens + other.tokens, self.usd + other.usd, unpriced)

    def __sub__(self, other: "Cost") -> "Cost":
        return self + Cost(-other.tokens, -other.usd, -other.unpriced_tokens)


@dataclass(frozen=True, kw_only=True)
class Request:
    number: int
    workload: str
    model: str
    parent: str | None
    repairs: int
    elapsed_s: float
    cost: Cost
    """Until it is known, the most that it can be."""
    state: Literal["sent", "answered", "cut_off", "failed"] = "sent"
    message: str = ""

    @property
    def has_reply(self) -> bool:
        return self.state in ("answered", "cut_off")


@dataclass(frozen=True)
class Usage:
    """The sum of a run's requests."""

    requests: int = 0
    replies: int = 0
    cost: Cost = field(default_factory=Cost)

    @classmethod
    def of(cls, requests: Iterable[Request]) -> "Usage":
        count, replies, cost = 0, 0, Cost()
        for request in requests:
            count, replies, cost = count + 1, replies + request.has_reply, cost + request.cost
        return cls(count, replies, cost)
