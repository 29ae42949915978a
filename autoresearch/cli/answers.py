"""What `brief --json` and `submit --json` print. docs/agents.md names the fields."""

import dataclasses
import json
from typing import Any

from autoresearch.cli.display import Display
from autoresearch.report import wording
from autoresearch.research.evidence import Evidence
from autoresearch.search.population import Member
from autoresearch.search.submission import Receipt
from autoresearch.trial import Status


def print_json(answer: dict[str, Any]) -> None:
    Display().say(json.dumps(answer, indent=2))


def of_brief(
    evidence: Evidence, leader: Member | None, shapes: list[dict[str, Any]], text: str, file: str
) -> dict[str, Any]:
    yardstick = evidence.conditions.yardsticks.get(evidence.workload.label)
    return {
        "workload": evidence.workload.label,
        "shapes": shapes,
        "backend": evidence.backend.name,
        "device": evidence.conditions.device.name,
        "baseline": yardstick and {"name": yardstick.baseline, "time_us": yardstick.baseline_us},
        "best": _best(evidence, file),
        "kernel": leader and _kernel(evidence, leader),
        "attempts": evidence.state(leader)["attempts"],
        "text": text,
    }


def of_submission(evidence: Evidence, receipt: Receipt, file: str) -> dict[str, Any]:
    rewrite, member = receipt.rewrite, receipt.member
    status, decision = Status.REFUSED, "rejected"
    if member and member.works:
        leads = member is evidence.population.winner
        status, decision = Status.OK, "kept" if leads else "reverted"
    elif member:
        status = member.failure.status if member.failure else Status.NOT_RUN
    return {
        "name": rewrite.name,
        "workload": rewrite.workload,
        "decision": "duplicate" if member and not rewrite.source_hash else decision,
        "status": status,
        "message": wording.rewrite_fate(rewrite, evidence.population),
        "kernel": member and _kernel(evidence, member),
        "best": _best(evidence, file),
    }


def _kernel(evidence: Evidence, member: Member) -> dict[str, Any]:
    known = evidence.kernel(member)
    best = known["best"]
    return {
        "name": member.name,
        "file": known["path"],
        "trials": member.tried,
        "full_check": member.verified is not None,
        **{key: best and getattr(best, key) for key in ("params", "time_us", "speedup")},
        "roofline_share": known["roofline_share"],
        "resources": best and dataclasses.asdict(best.resources),
        "counters": known["counters"],
    }


def _best(evidence: Evidence, file: str) -> dict[str, Any] | None:
    if (winner := evidence.population.winner) is None:
        return None
    measured = evidence.population.measurement
    return {
        "name": winner.name,
        "file": str(evidence.folder.path / file),
        "verdict": measured.speedup.verdict if measured else "untimed",
        "time_us": measured and measured.time_us,
        "speedup": measured and measured.speedup.ratio,
        "speedup_low": measured and measured.speedup.low,
        "speedup_high": measured and measured.speedup.high,
    }
