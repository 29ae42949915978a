"""Turns a stored reply into a rewrite of the run."""

from autoresearch.research.replies import read_reply
from autoresearch.rewrite import Proposal, Request, Rewrite
from autoresearch.search.study import Study


def adopt_reply(study: Study, request: Request, reply: str, parent_source: str) -> Rewrite:
    reading = read_reply(reply, parent_source, cut_off=request.state == "cut_off")
    proposal = Proposal(
        author=request.model,
        parent=request.parent,
        hypothesis=reading.hypothesis,
        repairs=request.repairs,
        request=request.number,
        flaw=reading.flaw,
        message=reading.message,
    )
    return study.adopt(proposal, reading.source)[0]
