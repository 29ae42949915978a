"""Plays another run's replies again, each on the parent that it was written for."""

import collections
import dataclasses

from autoresearch.errors import UsageError
from autoresearch.research.adoption import adopt_reply
from autoresearch.rewrite import Cost
from autoresearch.search.loop import Author
from autoresearch.search.session import Session
from autoresearch.store.folder import RunFolder


class Replay(Author):
    def __init__(self, original: RunFolder) -> None:
        self.writing = True
        self._original = original
        self._waiting = collections.deque(r for r in original.requests if r.has_reply)
        if not self._waiting:
            raise UsageError(f"{original.path} holds no reply of a model to replay")
        self._session: Session

    def admit(self, session: Session) -> None:
        self._session = session
        played = {rewrite.request for rewrite in session.folder.rewrites.records}
        own = {request.number: request.parent for request in session.folder.requests}
        if not own.items() <= {request.number: request.parent for request in self._waiting}.items():
            raise UsageError(f"{session.folder.path} holds other requests: replay into a new run=")
        self._waiting = collections.deque(r for r in self._waiting if r.number not in played)

    def attend(self) -> None:
        session, original = self._session, self._original
        if any(study.ladder.climbing for study in session.studies):
            return
        if not self._waiting:
            self.writing, self.ending = False, "the replay is over"
            return
        request = self._waiting.popleft()
        by_label = {study.standing.workload.label: study for study in session.studies}
        study = by_label.get(request.workload, session.studies[0])  # The sizes may differ now.
        reply = original.requests.reply(request)
        parent = original.source(request.parent) if request.parent else ""
        free = dataclasses.replace(request, cost=Cost(), elapsed_s=session.meter.elapsed_s)
        session.folder.keep_source(parent)
        session.folder.requests.write(free, prompt=original.requests.prompt(request), reply=reply)
        adopt_reply(study, free, reply, parent)
        study.settled.clear()
