"""Keeps models writing: chooses each step, pays for it, and hands what comes back to the search."""

import collections
import contextlib
import dataclasses
import queue
import random
import time
from collections.abc import Iterator, Sequence

from autoresearch.errors import UsageError
from autoresearch.research.adoption import adopt_reply
from autoresearch.research.evidence import Evidence
from autoresearch.research.line import Arrival, Line
from autoresearch.research.model import Model, NoAnswer, Trouble
from autoresearch.research.prompts import Move, Prompt, Step, Templates
from autoresearch.research.purse import Purse
from autoresearch.rewrite import Request, Rewrite, Usage
from autoresearch.search.loop import Author
from autoresearch.search.session import Session
from autoresearch.search.study import Study
from autoresearch.settings import Budget, LlmSettings, ModelSettings
from autoresearch.store.folder import RunFolder

_MOVES: dict[Move, float] = {"refine": 0.65, "rethink": 0.2, "combine": 0.15}
# A refusal comes back at once, so this long shows a bad key before the libraries are timed.
_OPENING_S = 5.0
_CONTEXT_CUT = 0.7
_SETBACKS = 1


class Researcher(Author):
    def __init__(
        self,
        settings: LlmSettings,
        models: Sequence[ModelSettings],
        budget: Budget,
        folder: RunFolder,
    ) -> None:
        self.writing = True
        self._settings, self._folder = settings, folder
        self._templates = Templates(settings.templates)
        self._inbox: queue.Queue[Arrival] = queue.Queue()
        lines = (Line(Model(each), folder.requests, self._inbox) for each in models)
        self._lines = collections.deque(lines)
        self._purse = Purse(budget, [line.model for line in self._lines], Usage.of(folder.requests))
        self._in_flight: dict[int, tuple[Line, Step, int]] = {}
        self._repairs: collections.deque[Step] = collections.deque()
        self._number = 0
        self._short_of_money = self._under_way = False
        self._reached_before: set[str] = set()
        self._session: Session

    def admit(self, session: Session) -> None:
        if not (session.lab.device.timed or self._settings.untimed):
            raise UsageError(
                f"{session.plan.backend.name} cannot time kernels here, so a model would be paid "
                "for nothing: use another backend, or add llm.untimed=true to ask it anyway"
            )
        self._session = session

    def begin(self) -> None:
        session = self._session
        self._studies = {study.standing.workload.label: study for study in session.studies}
        for warning in self._purse.warnings:
            session.warn(warning)
        adopted = {rewrite.request for rewrite in self._folder.rewrites.records}
        for request in self._folder.requests:
            self._number = request.number
            if request.has_reply:
                self._reached_before.add(request.model)
                if request.number not in adopted:
                    self._adopt(request, self._folder.requests.reply(request))
        self._chance = random.Random(f"{session.plan.seed} {self._number}")
        for study in session.weights:  # The last failure may not have had its repair.
            climbing = [member.rewrite for member in study.ladder.climbing]
            for rewrite in study.population.rewrites[-1:]:
                if rewrite not in (*climbing, *study.settled):
                    self._repair_if_failed(study, rewrite)
        for line in self._lines:
            self._ask(line)
        self._under_way = True
        deadline = time.monotonic() + _OPENING_S
        while self._in_flight and (left := deadline - time.monotonic()) > 0:
            self._receive(left)
        self._leave_the_device()

    def attend(self) -> None:
        while not self._inbox.empty():
            self._receive(0)
        for study in self._studies.values():
            while study.settled:
                self._repair_if_failed(study, study.settled.popleft())
        for _ in range(len(self._lines) * self._settings.concurrency):
            climbing = sum(len(s.ladder.climbing) for s in self._studies.values() if s.is_open)
            if not self.writing or climbing + len(self._in_flight) >= self._settings.concurrency:
                break
            if self._lines[0].ready:
                self._ask(self._lines[0])
            self._lines.rotate(-1)
        self._leave_the_device()
        if not self._in_flight and all(line.given_up for line in self._lines):
            self.writing = False

    def wait(self) -> None:
        self._session.observer.doing("waiting for the model")
        self._receive(0.25)

    def close(self) -> None:
        for line in self._lines:
            line.close()

    def _leave_the_device(self) -> None:
        """A time taken while a model works on the same device would be the model's as well."""
        meter = self._session.meter
        while self._settings.shares_device and self._in_flight and meter.seconds_left > 0:
            self.wait()

    def _ask(self, line: Line) -> None:
        """Send a request, if it can be paid for and answered in time."""
        model, session = line.model, self._session
        if self._short_of_money or session.meter.seconds_left < line.latency_s:
            return
        for step in self._steps(with_repairs=not line.failures):
            room = model.context_tokens - model.reply_tokens
            if prompt := self._prompt(step, room):
                break
        else:
            self._give_up(
                line,
                f"no prompt fits the context of {model.name} ({model.context_tokens} tokens); if "
                "it has more, set llm.context_tokens",
            )
            return
        reply_tokens, limit = self._purse.allowance(model, prompt.tokens)
        if reply_tokens < (model.reply_tokens if self._in_flight else line.least_reply_tokens):
            self._repairs.extendleft([step] if step.previous else [])
            if self._in_flight:  # They will give back what they do not use.
                self._short_of_money = True
            else:
                line.given_up = True
                if all(each.given_up for each in self._lines):
                    self.ending = f"{limit} is reached"
            return
        self._number += 1
        request = Request(
            number=self._number,
            workload=step.workload,
            model=model.name,
            parent=step.parent.source_hash if step.parent else None,
            repairs=step.repairs,
            elapsed_s=session.meter.elapsed_s,
            cost=model.cost(prompt.tokens, reply_tokens),
        )
        self._purse.reserve(request)
        self._in_flight[request.number] = line, step, prompt.tokens + reply_tokens
        line.send(request, prompt, reply_tokens)
        session.observer.spending(self._purse.spent)

    def _steps(self, *, with_repairs: bool) -> Iterator[Step]:
        """Repairs, then new ideas, in the order in which to try them for size."""
        while with_repairs and self._repairs:
            yield self._repairs.popleft()
        steps = [step for _, step, _ in self._in_flight.values()]
        asked = collections.Counter(step.parent.source_hash for step in steps if step.parent)
        waiting = collections.Counter(step.workload for step in steps)
        weights = self._session.weights
        label, study = min(
            (pair for pair in self._studies.items() if pair[1] in weights),
            key=lambda s: (1 + len(s[1].population.rewrites) + waiting[s[0]]) / weights[s[1]],
        )
        parents = study.population.parents(self._chance, asked)
        if not parents:
            yield Step(label, None)
        for parent in parents:
            others = [other for other in parents if other is not parent and other.works]
            moves = {move: odds for move, odds in _MOVES.items() if others or move != "combine"}
            (move,) = self._chance.choices(list(moves), list(moves.values()))
            yield Step(label, parent, move, others[0] if move == "combine" else None)
        for smaller in [*study.population.fastest(), *study.population.starts]:
            yield Step(label, smaller)

    def _prompt(self, step: Step, most_tokens: int) -> Prompt | None:
        evidence = self._evidence(step)
        try:
            return self._templates.prompt(evidence, step, most_tokens)
        except UsageError as error:
            if self._settings.templates is None or not self._under_way:
                raise
            self._session.warn(f"the shipped templates stand in where yours fail: {error}")
            return Templates(None).prompt(evidence, step, most_tokens)

    def _evidence(self, step: Step) -> Evidence:
        session, study = self._session, self._studies[step.workload]
        plan, workload = session.plan, study.standing.workload
        return Evidence(
            plan.backend, workload, plan.search, session.conditions, study.population, self._folder
        )

    def _receive(self, patience_s: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._handle(self._inbox.get(timeout=patience_s))

    def _handle(self, arrival: Arrival) -> None:
        line, step, size = self._in_flight.pop(arrival.sent.number)
        line.in_flight -= 1
        self._short_of_money = False
        self._purse.settle(arrival.sent, arrival.ended)
        self._session.observer.spending(self._purse.spent)
        if isinstance(arrival.result, OSError):
            raise arrival.result
        if isinstance(arrival.result, NoAnswer):
            if step.previous and step.setbacks < _SETBACKS:  # Its prompt may be the cause.
                self._repairs.append(dataclasses.replace(step, setbacks=step.setbacks + 1))
            self._recover(line, arrival.result, size)
            return
        line.answered(arrival.result, arrival.seconds)
        rewrite = self._adopt(arrival.ended, arrival.result.text)
        if line.rate(useful=rewrite.flaw is None):
            self._session.warn(
                f"many replies in a row from {line.model.name} brought no new kernel, so it is "
                "asked less often until one does"
            )

    def _adopt(self, request: Request, reply: str) -> Rewrite:
        study = self._studies.get(request.workload, self._session.studies[0])
        parent = self._folder.source(request.parent) if request.parent else ""
        return adopt_reply(study, request, reply, parent)

    def _repair_if_failed(self, study: Study, rewrite: Rewrite) -> None:
        """From the failed source; or if the reply gave none, from its parent again."""
        member = study.population.members.get(rewrite.source_hash or rewrite.parent or "")
        failed = rewrite.flaw or (member and member.failure)
        if failed and rewrite.request and rewrite.repairs < self._settings.repairs:
            self._repairs.append(Step(rewrite.workload, member, previous=rewrite))

    def _recover(self, line: Line, failure: NoAnswer, size: int) -> None:
        model, trouble = line.model, failure.trouble
        if trouble is Trouble.TOO_LONG:
            model.context_tokens = min(model.context_tokens, int(size * _CONTEXT_CUT))
            text = f"{model.name} found a prompt too long: now using {model.context_tokens} tokens"
            self._session.observer.note(text)
        elif trouble is Trouble.DENIED or (
            trouble is Trouble.BAD_REQUEST and not line.has_answered
        ):
            mend = "check its key, its name and the other llm keys"
            self._give_up(line, f"{model.name} refused the request ({failure.message}): {mend}")
        elif trouble is Trouble.UNREACHABLE and not (
            line.has_answered or model.name in self._reached_before
        ):
            where = model.settings.api_base or "its provider's address"
            self._give_up(
                line, f"nothing answers at {where}: start the server, or check the network"
            )
        else:
            pause = line.failed(failure.retry_after_s)
            self._session.warn(f"some requests to {model.name} failed; requests/ has the reasons")
            self._session.observer.note(
                f"{model.name}: {failure.message}; asking again in {pause:.0f} s, tuning meanwhile"
            )

    def _give_up(self, line: Line, reason: str) -> None:
        """One that never worked is a mistake in the set-up; a night is not lost to one that did."""
        if not line.has_answered:
            raise UsageError(reason)
        line.given_up = True
        self._session.warn(f"{line.model.name} is no longer asked: {reason}")
