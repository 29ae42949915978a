"""`summary.json`."""

import dataclasses
from typing import Any

from autoresearch import __version__
from autoresearch.model.inventory import Inventory, Survey
from autoresearch.report import model, whole_model, wording
from autoresearch.search.progress import Standing
from autoresearch.search.session import Result
from autoresearch.store.folder import FORMAT
from autoresearch.trial import Speedup

_FIGURES = ("time_us", "speedup", "speedup_low", "speedup_high")


def summarise(result: Result) -> dict[str, Any]:
    """The top level describes the first workload, or a whole model, and counts all trials."""
    workloads = [_workload(standing, result) for standing in result.standings]
    used, subject = result.usage, result.subject
    top = workloads[0]
    if subject and isinstance(subject.inventory, Survey):
        top = whole_model.summary(result, subject.inventory)
    elif subject and isinstance(subject.inventory, Inventory):
        top = top | {"model": model.summary(result, subject, subject.inventory)}
    summary = {
        "format": FORMAT,
        "backend": result.backend.name,
        "device": result.device.name,
        "state": result.state,
        **top,
        "trials": sum(workload["trials"] for workload in workloads),
        "elapsed_s": result.elapsed_s,
        "llm": {
            "requests": used.requests,
            "replies": used.replies,
            **dataclasses.asdict(used.cost),
        },
        "note": result.device.note,
        "warnings": result.warnings,
        "versions": {"autoresearch": __version__, **result.device.versions},
    }
    return summary | {"workloads": workloads} if subject or len(workloads) > 1 else summary


def _figures(time_us: float, speedup: Speedup) -> dict[str, Any]:
    return dict(zip(_FIGURES, (time_us, speedup.ratio, speedup.low, speedup.high), strict=True))


def _workload(standing: Standing, result: Result) -> dict[str, Any]:
    delivery = result.delivery(standing)
    workload, champion, found = standing.workload, standing.champion, standing.baseline
    baseline: dict[str, Any] = {"name": found and found.name, "time_us": found and found.time_us}
    best: dict[str, Any] = dict.fromkeys(_FIGURES)
    verdict = None
    if champion:
        verdict = "untimed"
        winner = standing.population.members[champion.trial.source_hash]
        line = [winner, *standing.population.ancestors(winner.rewrite)]
        held = delivery.held(standing)
        best |= {
            "file": held and delivery.name,
            "runs": held and ("framework" if held.lost else "kernel"),
            "trial": champion.trial.number,
            "kernel": champion.trial.kernel,
            "lineage": [member.name for member in reversed(line)],
            "params": champion.trial.params,
            "peak_bytes": champion.findings.peak_bytes,
            "bit_identical": champion.findings.bit_identical,
            "resources": dataclasses.asdict(champion.findings.resources),
            "checked_at": champion.findings.cases,
            "library_calls": champion.findings.library_calls,
        }
    if champion and (measured := champion.findings.measurement):
        verdict, load = measured.speedup.verdict, measured.sustained
        best |= _figures(measured.time_us, measured.speedup) | {
            "samples": measured.samples,
            "roofline_share": measured.roofline_share,
            "launch_us": measured.launch_us,
            "sustained_time_us": load and load.time_us,
            "peers": [
                {"name": peer.name} | _figures(peer.time_us, peer.speedup)
                for peer in measured.peers
            ],
            "copy": measured.copy and dataclasses.asdict(measured.copy),
            "own_share": measured.own_share,
        }
        baseline = {
            "name": measured.baseline,
            "time_us": measured.baseline_us,
            "roofline_share": measured.baseline_roofline_share,
            "launch_us": measured.baseline_launch_us,
            "sustained_time_us": load and load.baseline_us,
        }
    remarks = wording.tolerance(workload) + wording.route(standing, delivery)
    return {
        "workload": workload.label,
        "task": workload.name,
        "sizes": workload.sizes,
        "dtype": workload.dtype,
        "options": workload.options,
        "tolerance": workload.tolerance.name if workload.tolerance else "strict",
        "flops": workload.flops,
        "bytes": workload.bytes,
        "remarks": dict(remarks + model.usage(standing, result.subject)),
        "trials": len(standing.trials),
        "rewrites": len(standing.population.rewrites),
        "verdict": verdict,
        "baseline": baseline,
        "best": best,
        "libraries": [dataclasses.asdict(library) for library in found.libraries] if found else [],
        "ceilings": standing.ceilings and dataclasses.asdict(standing.ceilings),
    }
