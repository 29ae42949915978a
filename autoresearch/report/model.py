"""What a run says of its GGUF file: the plan, and the time of a step's products."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autoresearch.model.demand import Subject
from autoresearch.model.inventory import Inventory
from autoresearch.report import wording
from autoresearch.report.table import Table
from autoresearch.search.progress import Standing
from autoresearch.search.session import Result
from autoresearch.text import counted

SCOPE = (
    "Each total is the sum of the covered products alone, timed one at a time. It is not the "
    "model's time for a token, which also has attention, norms and all that is not covered."
)


@dataclass(frozen=True)
class Total:
    """Of one step's products: the winners where they are faster, and elsewhere the baseline."""

    tokens: int
    shapes: int
    faster: int
    baselines: list[str]
    baseline_us: float | None = None
    time_us: float | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    """With every shape at the same end of its interval."""

    @property
    def label(self) -> str:
        return counted(self.tokens, "token")

    @property
    def text(self) -> str:
        if not (self.time_us and self.baseline_us):
            return "untimed, so no total is known"
        before = f"{wording.duration(self.baseline_us)} with {', '.join(self.baselines)}"
        if not self.faster:
            return f"no gain: the products alone sum to {before}, and no kernel is faster"
        return (
            f"the products alone sum to {wording.duration(self.time_us)}, against {before}: "
            f"{self.speedup:.3f}× ({self.speedup_low:.3f} to {self.speedup_high:.3f}), with a "
            f"faster kernel at {self.faster} of {self.shapes} shapes"
        )


def heading(inventory: Inventory) -> str:
    read = f"{inventory.bytes / 1e6:,.1f} MB of weights are read for a token"
    return f"{inventory.source}: {inventory.description}; {read}"


def coverage(inventory: Inventory) -> str:
    covered = _share(sum(operation.bytes for operation in inventory.operations), inventory)
    return f"{covered} of the bytes read for a token"


def plan(inventory: Inventory) -> list[Table]:
    covered: list[tuple[str, ...]] = [
        (
            _share(operation.bytes, inventory),
            str(operation.calls),
            " ".join(f"{key}={value}" for key, value in operation.settings.items()),
            wording.patterns(stored.label for stored in operation.weights),
        )
        for operation in inventory.operations
    ]
    omitted: list[tuple[str, ...]] = [
        (
            _share(each.bytes, inventory),
            str(len(each.names)),
            each.reason,
            wording.patterns(each.names),
        )
        for each in inventory.omissions
    ]
    title = f"Covered, at tokens={','.join(map(str, inventory.tokens))}: {coverage(inventory)}"
    tables = [
        Table(title, ("share", "calls", inventory.task, "tensors"), covered),
        Table("Not covered", ("share", "count", "what", "tensors"), omitted),
    ]
    return [table for table in tables if table.rows]


def totals(result: Result, subject: Subject) -> list[Total]:
    counts = sorted({demand.tokens for demand in subject.demands.values()})
    return [_total(tokens, result, subject) for tokens in counts]


def usage(standing: Standing, subject: Subject | None) -> list[tuple[str, str]]:
    """Lines to go under a workload's verdict."""
    if subject is None:
        return []
    calls = counted(subject.demands[standing.workload].calls, "call")
    if subject.whole:
        return [("model", f"{calls} a request")]
    text = f"{calls} a step"
    if standing.champion and (names := standing.champion.findings.stored):
        part = "" if standing.baseline else "part of "
        text += f"; right on {part}the real weights of {', '.join(names)}"
    elif standing.champion:
        text += "; not checked on real weights, since the file has moved or changed"
    return [("model", text)]


def summary(result: Result, subject: Subject, inventory: Inventory) -> dict[str, Any]:
    demands = subject.demands
    return {
        "source": inventory.source,
        "bytes": inventory.bytes,
        "totals": [vars(total) for total in totals(result, subject)],
        "products": [
            {
                "workload": standing.workload.label,
                "tokens": demands[standing.workload].tokens,
                "calls": demands[standing.workload].calls,
                "bytes": sum(each.bytes for each in demands[standing.workload].weights),
                "checked_on": standing.champion.findings.stored if standing.champion else [],
            }
            for standing in result.standings
        ],
        "not_covered": [vars(omission) for omission in inventory.omissions],
    }


def _total(tokens: int, result: Result, subject: Subject) -> Total:
    standings = [s for s in result.standings if subject.demands[s.workload].tokens == tokens]
    rows: list[Sequence[float]] = []
    names, faster = dict[str, None](), 0
    for standing in standings:
        if standing.baseline is None:
            return Total(tokens, len(standings), 0, [])
        measured = standing.champion and standing.champion.findings.measurement
        before = measured.baseline_us if measured else standing.baseline.time_us
        times = [before] * 4
        held = result.delivery(standing).held(standing)
        if measured and held and (gain := measured.speedup).verdict == "faster":
            ends = (gain.ratio, gain.low, gain.high)
            times[1:] = [measured.time_us * gain.ratio / end for end in ends]
            faster += 1
        rows.append([subject.demands[standing.workload].calls * time for time in times])
        names[measured.baseline if measured else standing.baseline.name] = None
    before, *after = map(sum, zip(*rows, strict=True))
    speedups = (before / time for time in after)
    return Total(tokens, len(standings), faster, list(names), before, after[0], *speedups)


def _share(part: int, inventory: Inventory) -> str:
    return wording.percent(part / max(inventory.bytes, 1))
