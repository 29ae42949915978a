"""The sentences in which findings are told, alike in the terminal, the report and `best.py`."""

import collections
import re
import statistics
from collections.abc import Iterable, Sequence

from autoresearch.backend import Ceilings
from autoresearch.judge.baseline import Baseline, LibraryTime
from autoresearch.rewrite import Cost, Rewrite, Usage
from autoresearch.search.delivery import Delivery
from autoresearch.search.population import Member, Pedigree
from autoresearch.search.progress import Standing
from autoresearch.task import Task
from autoresearch.text import counted
from autoresearch.trial import Findings, Measurement, Params, Resources, Speedup, Trial

VERDICTS = {"faster": "faster", "tie": "tie, no gain", "slower": "slower, no gain"}
_NAMES_SHOWN = 4
_OVERLAP = (
    "each timed call started under the end of the one before. Alone, or after a kernel that does "
    "not allow that, expect up to about 1 µs more"
)


def duration(microseconds: float) -> str:
    return f"{microseconds:.4g} µs" if microseconds < 9999 else f"{microseconds / 1e3:.4g} ms"


def period(seconds: float) -> str:
    if seconds < 180:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def interval(gain: Speedup) -> str:
    return f"{gain.ratio:.3f}× ({gain.low:.3f} to {gain.high:.3f})"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def patterns(names: Iterable[str]) -> str:
    """With the layers' numbers left out."""
    found = list(dict.fromkeys(re.sub(r"\.\d+(?=\.|$)", ".*", name) for name in names))
    more = f" and {len(found) - _NAMES_SHOWN} more" * (len(found) > _NAMES_SHOWN)
    return ", ".join(found[:_NAMES_SHOWN]) + more


def settings(params: Params) -> str:
    return " ".join(f"{name}={value!r}" for name, value in params.items())


def ceilings(measured: Ceilings) -> str:
    flops = measured.flops_per_s
    rate = f"{flops / 1e12:.4g} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:.4g} GFLOP/s"
    return f"{measured.bytes_per_s / 1e9:.4g} GB/s copying, {rate} multiplying"


def libraries(baseline: Baseline) -> str:
    return library_times(baseline.libraries, baseline.floor_s * 1e6)


def library_times(found: Sequence[LibraryTime], floor_us: float) -> str:
    return "; ".join(
        f"{library.name} {duration(library.time_us)} "
        f"({floor_us / library.time_us:.0%} of the roofline)"
        if library.time_us
        else f"{library.name}: {library.note}"
        for library in found
    )


def verdict(measured: Measurement | None) -> str:
    if measured is None:
        return "untimed: correct as far as can be checked without the device, and no speed is known"
    speedup = measured.speedup
    return (
        f"{VERDICTS[speedup.verdict]}: {speedup.ratio:.3f}× the speed of {measured.baseline} "
        f"(99% interval {speedup.low:.3f} to {speedup.high:.3f}, {measured.samples} pairs)"
    )


def resources(used: Resources) -> str:
    """Only what the backend could tell."""
    matrix = used.matrix_instructions
    parts = [
        (used.registers, f"{used.registers} registers"),
        (used.spill_bytes, f"{used.spill_bytes} bytes spilled"),
        (used.shared_bytes, f"{used.shared_bytes} bytes of shared memory"),
        (used.occupancy, f"occupancy {used.occupancy or 0:.0%}"),
        (matrix, f"matrix instructions: {matrix or 'none'}"),
    ]
    return ", ".join(text for value, text in parts if value is not None)


def fate(member: Member) -> str:
    if failure := member.failure:
        return f"{failure.status}: {failure.message}"
    if member.best is None:
        return "not tried yet"
    check = "passed the full check" if member.verified else "quick check only"
    speed = f"{member.best.speedup:.3f}× the baseline" if member.best.speedup else "untimed"
    return f"{speed} after {counted(member.tried, 'trial')}; {check}"


def rewrite_fate(rewrite: Rewrite, population: Pedigree) -> str:
    if rewrite.flaw or rewrite.source_hash is None:
        return f"{rewrite.flaw}: {rewrite.message}"
    return fate(population.members[rewrite.source_hash])


def spending(cost: Cost) -> str:
    if cost.unpriced_tokens == cost.tokens > 0:
        return f"{cost.tokens:,} tokens, at no known price"
    unpriced = f" and {cost.unpriced_tokens:,} of them unpriced" if cost.unpriced_tokens else ""
    return f"{cost.tokens:,} tokens, ${max(cost.usd, 0):.2f}{unpriced}"


def usage(used: Usage) -> str:
    replies = "1 reply" if used.replies == 1 else f"{used.replies} replies"
    return f"{replies} to {counted(used.requests, 'request')}; {spending(used.cost)}"


def details(findings: Findings) -> list[tuple[str, str]]:
    """Labelled lines to go under the verdict."""
    lines = []
    if measured := findings.measurement:
        rival = measured.baseline
        own = f"{duration(measured.time_us)}, {measured.roofline_share:.0%} of the roofline"
        theirs = f"{duration(measured.baseline_us)}, {measured.baseline_roofline_share:.0%}"
        lines.append(("time", f"{own}; {rival} {theirs}"))
        if load := measured.sustained:
            pair = f"{duration(load.time_us)}; {rival} {duration(load.baseline_us)}"
            lines.append(("sustained", f"{pair} ({load.baseline_us / load.time_us:.3f}×)"))
        if measured.peers:
            others = (
                f"{peer.name} {duration(peer.time_us)} ({peer.speedup.ratio:.3f}×)"
                for peer in measured.peers
            )
            lines.append(("others", "; ".join(others)))
        if copy := measured.copy:
            rate = f"{copy.bytes_per_s / 1e9:.4g} GB/s"
            lines.append(("bandwidth", f"{copy.share:.1%} of a same-size copy's {rate}"))
        if measured.launch_us and measured.baseline_launch_us:
            text = f"{duration(measured.launch_us)} from Python; {rival} "
            text += duration(measured.baseline_launch_us)
            if measured.launch_us > measured.time_us:
                text += ". That exceeds the device's time, so outside a graph it sets the pace"
            lines.append(("launch", text))
        if findings.resources.overlaps:
            lines.append(("overlap", _OVERLAP))
    if findings.library_calls:
        share = measured and measured.own_share
        split = "not measured" if share is None else f"{share:.1%} of the time"
        left = ", ".join(findings.library_calls)
        lines.append(("own share", f"{split}; it leaves the rest to {left}"))
    if findings.peak_bytes is not None:
        repeats = "bit-identical" if findings.bit_identical else "not bit-identical"
        lines.append(("memory", f"{findings.peak_bytes / 1e6:.4g} MB a call; repeats {repeats}"))
    if used := resources(findings.resources):
        lines.append(("compiled", used))
    lines.append(("checked", f"{counted(len(findings.cases), 'size')}, against float64"))
    return lines


def tolerance(workload: Task) -> list[tuple[str, str]]:
    used = workload.tolerance
    return [("tolerance", f"{used.name}, which admits {used.admits}")] if used else []


def outcome(standing: Standing) -> tuple[str, list[tuple[str, str]]]:
    """A search's verdict on one workload, and the lines under it."""
    champion = standing.champion
    if champion is None:
        return no_winner(len(standing.trials)), []
    lines = origin(champion.trial, standing.population, len(standing.trials))
    lines += details(champion.findings) + tolerance(standing.workload)
    return verdict(champion.findings.measurement), lines


def no_winner(tried: int) -> str:
    return f"no kernel has passed the full check, in {counted(tried, 'trial')}"


def origin(winner: Trial, population: Pedigree, tried: int) -> list[tuple[str, str]]:
    kernel = f"{winner.kernel} {settings(winner.params)}".strip()
    lines = [("kernel", f"{kernel} (trial {winner.number}; {tried} tried)")]
    rewrite = population.members[winner.source_hash].rewrite
    if rewrite and rewrite.hypothesis:
        lines.append(("idea", f"{rewrite.hypothesis} ({rewrite.author})"))
    return lines


def route(standing: Standing, delivery: Delivery) -> list[tuple[str, str]]:
    """A line on what the file runs at this shape, if that is not the winner."""
    if (held := delivery.held(standing)) and held.lost:
        return [(delivery.name, "calls the framework here, which is faster")]
    if standing.champion and not held:
        return [(delivery.name, "does not hold this kernel")]
    return []


def brief_outcome(standing: Standing, delivery: Delivery) -> tuple[str, list[tuple[str, str]]]:
    """For one shape of several."""
    text, lines = outcome(standing)
    wanted = ("kernel", "idea", "time", "sustained", "overlap", "tolerance")
    kept = [line for line in lines if line[0] in wanted]
    return text, kept + route(standing, delivery)


def tally(populations: Sequence[Pedigree]) -> str:
    verdicts: collections.Counter[str] = collections.Counter()
    for population in populations:
        measured = population.measurement
        unmeasured = "untimed" if population.winner else "with no correct kernel"
        verdicts[measured.speedup.verdict if measured else unmeasured] += 1
    text = f"{len(populations)} shapes: {', '.join(f'{n} {word}' for word, n in verdicts.items())}"
    ratios = [each.measurement.speedup.ratio for each in populations if each.measurement]
    if len(ratios) < len(populations):
        return text
    return f"{text}; geometric mean {statistics.geometric_mean(ratios):.3f}× the best library"


def tags(workloads: Sequence[Task]) -> dict[str, str]:
    """For each label, the words that tell it from the others: nothing, if it is alone."""
    labels = [workload.label for workload in workloads]
    common = set.intersection(*(set(label.split()) for label in labels)) if labels else set()
    return {label: " ".join(w for w in label.split() if w not in common) for label in labels}
