"""What a run may still spend on models. A request counts at its dearest until its bill is known."""

import math
from collections.abc import Sequence

from autoresearch.errors import UsageError
from autoresearch.research.model import Model
from autoresearch.rewrite import Request, Usage
from autoresearch.settings import AUTO, Budget

_UNPRICED_TOKENS = 1_000_000
_PRICES = "give llm.input_price and llm.output_price (dollars a million tokens; 0 if it is free)"


class Purse:
    def __init__(self, budget: Budget, models: Sequence[Model], earlier: Usage) -> None:
        self.spent = earlier.cost
        self.warnings: list[str] = []
        self._budget = budget
        self._replies = earlier.replies
        self._most_unpriced = math.inf
        for name in (model.name for model in models if not model.priced):
            if budget.usd not in (AUTO, None):
                raise UsageError(f"budget.usd cannot hold, as {name} has no known price: {_PRICES}")
            warning = f"{name} has no known price, so no limit in dollars holds for it"
            if budget.usd == AUTO and budget.tokens is None:
                self._most_unpriced = _UNPRICED_TOKENS
                warning += (
                    f", and it stops at {_UNPRICED_TOKENS:,} tokens unless budget.tokens is set"
                )
            self.warnings.append(f"{warning}: {_PRICES}")

    def allowance(self, model: Model, prompt_tokens: int) -> tuple[int, str]:
        """How long a reply can be paid for, and the limit that says so."""
        budget, fixed = self._budget, self.spent + model.cost(prompt_tokens, 0)
        each = model.cost(0, 1)
        room = {"budget.tokens": (budget.tokens or math.inf) - fixed.tokens}
        if each.usd:
            room["budget.usd"] = (budget.dollars - fixed.usd) / each.usd
        elif fixed.usd > max(self.spent.usd, budget.dollars):  # Only its prompts have a price.
            room["budget.usd"] = -math.inf
        if each.unpriced_tokens:
            room["the limit on tokens of no known price"] = (
                self._most_unpriced - fixed.unpriced_tokens
            )
        if self._replies >= (budget.replies or math.inf):
            room["budget.replies"] = -math.inf
        limit = min(room, key=room.__getitem__)
        return int(max(0, min(room[limit], model.reply_tokens))), limit

    def reserve(self, sent: Request) -> None:
        self.spent += sent.cost
        self._replies += 1

    def settle(self, sent: Request, ended: Request) -> None:
        self.spent += ended.cost - sent.cost
        self._replies -= not ended.has_reply
