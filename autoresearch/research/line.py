"""The requests to one model: each in a thread of its own, with a pause after a failure."""

import dataclasses
import queue
import random
import threading
import time
from dataclasses import dataclass

from autoresearch.research.model import Answer, Model, NoAnswer, Trouble
from autoresearch.research.prompts import Prompt
from autoresearch.rewrite import Cost, Request
from autoresearch.store.transcript import Transcript

_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _LONGEST_ASKED_PAUSE_S = 2.0, 300.0, 3600.0
_SHORTEST_USEFUL_REPLY = 1024
_USELESS_BEFORE_PAUSING = 10
# What a request that got no answer can have cost. One that broke at once did no work.
_SOONEST_BILL_S, _MOST_TOKENS_PER_S = 1.0, 1000


@dataclass(frozen=True)
class Arrival:
    sent: Request
    ended: Request
    result: Answer | NoAnswer | OSError
    """The last if it could not be stored."""
    seconds: float


class Line:
    def __init__(self, model: Model, transcript: Transcript, inbox: queue.Queue[Arrival]) -> None:
        self.model = model
        self.in_flight = 0
        self.has_answered = False
        self.given_up = False
        self.latency_s = 0.0
        self._transcript = transcript
        self._inbox = inbox
        self.failures = self._useless = self._longest_reply = 0
        self._not_before = 0.0
        self._storing = threading.Lock()
        self._closed = False

    @property
    def ready(self) -> bool:
        """After a failure, one request alone finds out whether the trouble is over."""
        waiting = time.monotonic() < self._not_before or (self.failures and self.in_flight)
        return not (self.given_up or waiting)

    @property
    def least_reply_tokens(self) -> int:
        """Less room than this would only buy a reply that is cut off."""
        return min(self.model.reply_tokens, max(_SHORTEST_USEFUL_REPLY, self._longest_reply))

    def send(self, request: Request, prompt: Prompt, reply_tokens: int) -> None:
        self._transcript.write(request, prompt=prompt.text)
        self.in_flight += 1
        # A daemon, so that the end of a run does not wait for the model.
        arguments = (request, prompt, reply_tokens)
        threading.Thread(target=self._exchange, args=arguments, daemon=True).start()

    def answered(self, answer: Answer, seconds: float) -> None:
        self.has_answered, self.failures, self.latency_s = True, 0, seconds
        self._longest_reply = max(self._longest_reply, answer.reply_tokens)

    def failed(self, retry_after_s: float) -> float:
        """Returns the seconds until the next try."""
        self.failures += 1
        return self._pause(self.failures - 1, min(retry_after_s, _LONGEST_ASKED_PAUSE_S))

    def rate(self, *, useful: bool) -> bool:
        """Returns whether so many replies in a row were useless that it now pauses."""
        self._useless = 0 if useful else self._useless + 1
        if pausing := self._useless >= _USELESS_BEFORE_PAUSING:
            self._pause(self._useless - _USELESS_BEFORE_PAUSING, 0)
        return pausing

    def close(self) -> None:
        """Nothing is written after this: the folder is no longer ours."""
        with self._storing:
            self._closed = True

    def _pause(self, doublings: int, least_s: float) -> float:
        usual = min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2 ** min(doublings, 20))
        usual *= random.uniform(0.5, 1)
        self._not_before = max(self._not_before, time.monotonic() + max(usual, least_s))
        return self._not_before - time.monotonic()

    def _exchange(self, sent: Request, prompt: Prompt, reply_tokens: int) -> None:
        start = time.monotonic()
        result = self.model.ask(prompt, reply_tokens)
        if isinstance(result, Answer):
            ended = dataclasses.replace(
                sent, cost=result.cost, state="cut_off" if result.cut_off else "answered"
            )
        else:
            cost, seconds = Cost(), time.monotonic() - start
            if result.trouble is Trouble.LOST and seconds > _SOONEST_BILL_S:
                written = min(reply_tokens, int(seconds * _MOST_TOKENS_PER_S))
                cost = self.model.cost(prompt.tokens, written)
            ended = dataclasses.replace(sent, cost=cost, state="failed", message=result.message)
        arrival = Arrival(sent, ended, result, time.monotonic() - start)
        with self._storing:  # Stored at once, so that a reply which was paid for survives a kill.
            try:
                if not self._closed:
                    self._transcript.write(ended, reply=getattr(result, "text", None))
            except OSError as error:
                arrival = dataclasses.replace(arrival, result=error)
        self._inbox.put(arrival)
