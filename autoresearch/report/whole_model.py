"""What a run says of a whole model: its plan, and what was proved of it."""

import dataclasses
from pathlib import Path
from typing import Any

from autoresearch.model.inventory import Phase, Survey
from autoresearch.model.record import Fate, PhaseProof, Placement, Proof
from autoresearch.model.scenario import DECODE, Scenario
from autoresearch.report.table import Table
from autoresearch.report.wording import VERDICTS, duration, interval, patterns, percent
from autoresearch.search.session import Result
from autoresearch.text import counted

ESTIMATED = "Without the device, times are estimated from bytes and FLOPs, not measured."
_REST_SHOWN = 8
_UNPROVED = "the model has not been proved with these kernels: `model run=DIR` does that"


def heading(survey: Survey, scenario: Scenario, trace: Path | None) -> str:
    lines = [f"{scenario.source}: {survey.description}"]
    if not survey.measured:
        lines.append(ESTIMATED)
    return "\n".join(lines + [f"Chrome trace: {trace}"] * bool(trace))


def plan(survey: Survey) -> list[Table]:
    time = "time" if survey.measured else "estimate"
    columns = ("share", time, "calls", "workload", "where")
    return [Table(_title(phase, survey), columns, _rows(phase)) for phase in survey.phases]


def verdict(result: Result) -> str:
    return verdict_of(result.proof, passed=bool(result.champions), is_proved=result.is_proved)


def verdict_of(proof: Proof | None, *, passed: bool, is_proved: bool) -> str:
    """`passed` is whether any kernel has passed the full check."""
    if proof is None:
        return _UNPROVED if passed else "no kernel has passed the full check"
    text = "; ".join(f"{phase.name}: {_phase_verdict(phase)}" for phase in proof.phases)
    return text if is_proved else f"as last proved, {text}. The winners have changed since"


def outcome(proof: Proof) -> list[Table]:
    tables = []
    for phase in proof.phases:
        kernels = [(each.fate.value, each.workload, _account(each)) for each in phase.placements]
        title = (
            f"{phase.name}: kernels for {len(phase.kept)} of {counted(len(kernels), 'workload')}"
        )
        tables.append(Table(title, ("fate", "workload", "evidence"), kernels))
        if phase.time_us:
            rows = [("autoresearch", *_speed(phase, phase.time_us), "")]
            rows += [
                (peer.name, *_speed(phase, peer.time_us), interval(peer.speedup))
                for peer in phase.rivals
            ]
            columns = ("under one loop", "a step", "tokens/s", "our speed over it")
            tables.append(Table(f"{phase.name}: measured", columns, rows))
    return [table for table in tables if table.rows]


def details(proof: Proof) -> list[tuple[str, str]]:
    """Labelled lines to go under the verdict."""
    lines = []
    for phase in proof.phases:
        for check in phase.checks:
            ran = counted(sum(check.calls.values()), "kernel call")
            where = f", at {check.prompt} tokens, with {ran}" if check.prompt else ""
            own = f"the original's own is {check.own_error.overall:.3g}"
            text = f"{phase.name}{where}: {check.error.overall:.3g} against the reference; {own}"
            lines.append(("error", text))
        if phase.skipped:
            skipped = "; ".join(phase.skipped)
            lines.append(("no time", f"in {phase.name}, for {skipped}. Go on with more minutes"))
    placements = (each for phase in proof.phases for each in phase.placements)
    if left := {each.workload for each in placements if each.fate is Fate.UNSEARCHED}:
        mend = "a larger budget opens those that a kernel serves"
        lines.append(("unsearched", f"{counted(len(left), 'workload')}: {mend}"))
    return lines


def summary(result: Result, survey: Survey) -> dict[str, Any]:
    """The top level of `summary.json`, whose figures are those of the model's last phase."""
    proof = result.proof
    phases = {phase.name: phase for phase in proof.phases} if proof else {}
    last = phases.get(survey.phases[-1].name)
    rival = last.rivals[0] if last and last.rivals else None
    gain = rival and rival.speedup
    return {
        "task": "model",
        "verdict": proof and proof.verdict,
        "baseline": {"name": rival and rival.name, "time_us": rival and rival.time_us},
        "best": {
            "time_us": last and last.time_us,
            "speedup": gain and gain.ratio,
            "speedup_low": gain and gain.low,
            "speedup_high": gain and gain.high,
        },
        "model": {
            "description": survey.description,
            "measured": survey.measured,
            "proved": result.is_proved,
            "phases": [_phase_summary(phase, phases.get(phase.name)) for phase in survey.phases],
        },
    }


def _phase_summary(phase: Phase, proof: PhaseProof | None) -> dict[str, Any]:
    found = {"name": phase.name, "tokens": phase.tokens, "peak_bytes": phase.peak_bytes}
    found["uncovered_share"] = _uncovered(phase)
    if proof is None:
        return found
    rivals = [
        dataclasses.asdict(peer) | {"tokens_per_s": _rate(proof, peer.time_us)}
        for peer in proof.rivals
    ]
    own = {"verdict": proof.verdict, "tokens_per_s": _rate(proof, proof.time_us)}
    return found | dataclasses.asdict(proof) | own | {"rivals": rivals}


def _title(phase: Phase, survey: Survey) -> str:
    tokens = f" of {counted(phase.tokens, 'token')}" * bool(phase.tokens)
    parts = [
        f"{duration(phase.time_us)} {'on the device' if survey.measured else 'estimated'}",
        f"no task covers {percent(_uncovered(phase))}",
        *([f"peak memory {phase.peak_bytes / 1e6:,.0f} MB"] if phase.peak_bytes else []),
    ]
    step = "a decode step" if phase.name == DECODE else phase.name
    return f"{step.capitalize()}{tokens}: {'; '.join(parts)}"


def _rows(phase: Phase) -> list[tuple[str, ...]]:
    def row(time_us: float, calls: int, what: str, where: str) -> tuple[str, ...]:
        return percent(time_us / (phase.time_us or 1)), duration(time_us), str(calls), what, where

    sites = sorted(phase.sites, key=lambda site: -site.time_us)
    rest = sorted(phase.rest, key=lambda each: -each.time_us)
    rows = [row(s.time_us, s.calls, s.workload.label, patterns(s.names)) for s in sites]
    rows += [row(r.time_us, r.calls, f"not covered: {r.what}", "") for r in rest[:_REST_SHOWN]]
    if more := rest[_REST_SHOWN:]:
        totals = sum(each.time_us for each in more), sum(each.calls for each in more)
        rows.append(row(*totals, f"not covered: {len(more)} more", ""))
    return rows


def _uncovered(phase: Phase) -> float:
    return sum(each.time_us for each in phase.rest) / (phase.time_us or 1)


def _phase_verdict(phase: PhaseProof) -> str:
    if phase.failure:
        return f"cannot be used, since even with no kernel {phase.failure}"
    if not phase.rivals:
        return f"right with {counted(len(phase.kept), 'kernel')}, and untimed"
    best, bare = phase.rivals[0], ", with no kernel of ours" * (not phase.kept)
    return f"{VERDICTS[phase.verdict]}: {interval(best.speedup)} the speed of {best.name}{bare}"


def _account(placement: Placement) -> str:
    if placement.fate is not Fate.KEPT:
        return placement.reason
    ran = f"ran {counted(placement.calls, 'time')}"
    return f"{ran}; {interval(placement.gain)} the model without it" if placement.gain else ran


def _rate(phase: PhaseProof, time_us: float | None) -> float | None:
    return phase.tokens / time_us * 1e6 if phase.tokens and time_us else None


def _speed(phase: PhaseProof, time_us: float) -> tuple[str, str]:
    rate = _rate(phase, time_us)
    return duration(time_us), f"{rate:,.0f}" if rate else ""
