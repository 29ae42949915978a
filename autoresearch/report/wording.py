"""The sentences in which findings are told, alike in the terminal, the report and `best.py`."""

from autoresearch.backend import Ceilings
from autoresearch.judge.baseline import Baseline
from autoresearch.rewrite import Cost, Rewrite, Usage
from autoresearch.search.population import Member, Population
from autoresearch.search.progress import Standing
from autoresearch.trial import Findings, Measurement, Params, Resources


def duration(microseconds: float) -> str:
    return f"{microseconds:.4g} µs" if microseconds < 9999 else f"{microseconds / 1e3:.4g} ms"


def settings(params: Params) -> str:
    return " ".join(f"{name}={value!r}" for name, value in params.items())


def ceilings(measured: Ceilings) -> str:
    flops = measured.flops_per_s
    rate = f"{flops / 1e12:.4g} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:.4g} GFLOP/s"
    return f"{measured.bytes_per_s / 1e9:.4g} GB/s copying, {rate} multiplying"


def libraries(baseline: Baseline) -> str:
    return "; ".join(
        f"{library.name} {duration(library.time_us)} "
        f"({baseline.floor_s * 1e6 / library.time_us:.0%} of the roofline)"
        if library.time_us
        else f"{library.name}: {library.note}"
        for library in baseline.libraries
    )


def verdict(measured: Measurement | None) -> str:
    if measured is None:
        return "untimed: correct as far as can be checked without the device, and no speed is known"
    speedup = measured.speedup
    lead = {"faster": "faster", "tie": "tie, no gain", "slower": "slower, no gain"}[speedup.verdict]
    return (
        f"{lead}: {speedup.ratio:.3f}× the speed of {measured.baseline} "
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
    return f"{speed} after {member.tried} trial{'s' * (member.tried != 1)}; {check}"


def rewrite_fate(rewrite: Rewrite, population: Population) -> str:
    if rewrite.flaw or rewrite.source_hash is None:
        return f"{rewrite.flaw}: {rewrite.message}"
    return fate(population.members[rewrite.source_hash])


def spending(cost: Cost) -> str:
    if cost.unpriced_tokens == cost.tokens > 0:
        return f"{cost.tokens:,} tokens, at no known price"
    unpriced = f" and {cost.unpriced_tokens:,} of them unpriced" if cost.unpriced_tokens else ""
    return f"{cost.tokens:,} tokens, ${max(cost.usd, 0):.2f}{unpriced}"


def usage(used: Usage) -> str:
    return f"{used.replies} replies to {used.requests} requests; {spending(used.cost)}"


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
    if findings.peak_bytes is not None:
        repeats = "bit-identical" if findings.bit_identical else "not bit-identical"
        lines.append(("memory", f"{findings.peak_bytes / 1e6:.4g} MB a call; repeats {repeats}"))
    if used := resources(findings.resources):
        lines.append(("compiled", used))
    lines.append(("checked", f"{len(findings.cases)} sizes, against float64"))
    return lines


def outcome(standing: Standing) -> tuple[str, list[tuple[str, str]]]:
    """A search's verdict on one workload, and the lines under it."""
    champion = standing.champion
    if champion is None:
        return f"no kernel has passed the full check, in {len(standing.trials)} trials", []
    trial = champion.trial
    origin = f"{trial.kernel} {settings(trial.params)}".strip()
    lines = [("kernel", f"{origin} (trial {trial.number} of {len(standing.trials)})")]
    rewrite = standing.population.members[trial.source_hash].rewrite
    if rewrite and rewrite.hypothesis:
        lines.append(("idea", f"{rewrite.hypothesis} ({rewrite.author})"))
    return verdict(champion.findings.measurement), lines + details(champion.findings)
