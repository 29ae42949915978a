"""The page of a run, whether of a task, a GGUF file or a whole model."""

import collections
import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from autoresearch.model.inventory import Inventory, Survey
from autoresearch.report import model, page, plots, whole_model, wording
from autoresearch.report.account import Account, Shape
from autoresearch.report.failures import causes
from autoresearch.report.lineage import lineages
from autoresearch.report.progress import Progress
from autoresearch.report.table import Table
from autoresearch.rewrite import Usage
from autoresearch.store.folder import stored_inventory, stored_proof, stored_survey
from autoresearch.text import counted

_FASTEST_SHOWN, _DECISIONS_SHOWN = 10, 50


@dataclass(frozen=True)
class Lead:
    """What the page opens with."""

    title: str
    verdict: str
    tone: str | None
    notes: Sequence[str] = ()
    lines: Sequence[tuple[str, str]] = ()
    tables: Sequence[Table] = field(default_factory=list)
    """Only a model has any."""


def run_page(account: Account, commands: Mapping[str, str]) -> bytes:
    """`commands` are by their purpose."""
    lead = lead_of(account)
    shapes = account.searched if lead.tables else account.shapes
    several = len(shapes) > 1 or bool(lead.tables)
    ranges = [_range(shape) for shape in shapes]
    return page.render(
        "run",
        account=account,
        lead=lead,
        provisional=account.provisional,
        figures=_figures(account, None if several or not shapes else shapes[0]),
        several=several,
        overall=wording.tally([shape.pedigree for shape in shapes]) if shapes else "",
        axis=plots.range_axis(ranges),
        shapes=[_shape(*pair, account) for pair in zip(shapes, ranges, strict=True)],
        rooflines=plots.rooflines(shapes, numbered=several),
        lineages=lineages(account.folder, shapes),
        causes=causes(account),
        cost=_cost(account),
        models=_models(account),
        environment=_environment(account),
        commands=commands,
    )


def lead_of(account: Account) -> Lead:
    if survey := stored_survey(account.folder.path):
        return _of_model(account, survey)
    inventory = stored_inventory(account.folder.path)
    return _of_file(account, inventory) if inventory else _of_task(account.shapes)


def _of_task(shapes: Sequence[Shape]) -> Lead:
    if not shapes:
        return Lead("A run", "nothing has been tried", None)
    if len(shapes) == 1:
        return Lead(shapes[0].label, shapes[0].verdict, _tone(shapes[0]))
    shared = [w for w in shapes[0].label.split() if all(w in s.label.split() for s in shapes)]
    tones = set(map(_tone, shapes))
    verdict = wording.tally([shape.pedigree for shape in shapes])
    return Lead(" ".join(shared) or "A run", verdict, tones.pop() if len(tones) == 1 else None)


def _of_file(account: Account, inventory: Inventory) -> Lead:
    totals = account.summary.model.totals
    verdict = "; ".join(f"for {total.label}, {total.text}" for total in totals[:1])
    return Lead(
        inventory.source.rpartition("/")[2],
        verdict or _of_task(account.shapes).verdict,
        "faster" if totals and totals[0].faster else None,
        [model.heading(inventory), model.SCOPE],
        [(total.label, total.text) for total in totals[1:]],
        model.plan(inventory),
    )


def _of_model(account: Account, survey: Survey) -> Lead:
    proof, is_proved = stored_proof(account.folder.path), account.summary.model.proved
    passed = any(shape.pedigree.winner for shape in account.shapes)
    return Lead(
        f"{proof.scenario.source}: {survey.description}" if proof else survey.description,
        whole_model.verdict_of(proof, passed=passed, is_proved=is_proved),
        proof.verdict if proof and is_proved else None,
        [] if survey.measured else [whole_model.ESTIMATED],
        whole_model.details(proof) if proof else [],
        [*(whole_model.outcome(proof) if proof else []), *whole_model.plan(survey)],
    )


def _tone(shape: Shape) -> str | None:
    if shape.measurement:
        return shape.measurement.speedup.verdict
    return None if shape.pedigree.winner else "wrong"


def _range(shape: Shape) -> plots.Range | None:
    if shape.measurement is None:
        return None
    speedup = shape.measurement.speedup
    return plots.Range(speedup.low, speedup.ratio, speedup.high, speedup.verdict)


def _figures(account: Account, only: Shape | None) -> list[tuple[str, str]]:
    figures = []
    if only and (measured := only.measurement):
        theirs = wording.duration(measured.baseline_us)
        figures.append((wording.duration(measured.time_us), f"a call; the baseline takes {theirs}"))
        share = f"of the roofline; the baseline reaches {measured.baseline_roofline_share:.0%}"
        figures.append((f"{measured.roofline_share:.0%}", share))
    trials, rewrites = len(account.folder.trials.records), len(account.folder.rewrites.records)
    brought = f", and {counted(rewrites, 'rewrite')}" * bool(rewrites)
    figures.append((f"{trials:,}", "trial" + "s" * (trials != 1) + brought))
    figures.append((wording.period(account.elapsed_s), "spent"))
    return figures + page.spending_figures(Usage.of(account.requests).cost)


def _shape(shape: Shape, found: plots.Range | None, account: Account) -> dict[str, object]:
    progress, entry, lines, file = Progress.of(shape, account.elapsed_s), shape.entry, [], None
    for trial, verdict in shape.pedigree.kept[-1:]:
        lines += wording.origin(trial, shape.pedigree, len(shape.trials))
        lines += wording.details(verdict.findings) if verdict.findings else []
        file = entry.best.file if entry.best.trial == trial.number else None
    lines += entry.remarks.items()
    if shape.yardstick and entry.libraries:
        libraries = wording.library_times(entry.libraries, shape.yardstick.floor_us)
        lines.append(("libraries", libraries))
    tables = (_decisions(shape), _fastest(shape))
    return {
        "shape": shape,
        "range": found,
        "plot": progress and plots.progress_plot(progress),
        "lines": lines,
        "file": file,
        "tables": [table for table in tables if table.rows],
    }


def _decisions(shape: Shape) -> Table:
    rows: list[tuple[str, ...]] = []
    for trial in shape.trials:
        if verdict := shape.decisions.get(trial.number):
            measured = verdict.findings and verdict.findings.measurement
            speed = wording.interval(measured.speedup) if measured else ""
            kernel = f"{trial.kernel} {wording.settings(trial.params)}"
            rows.append((str(trial.number), kernel, verdict.decision, speed, verdict.message))
    which = f"The last {_DECISIONS_SHOWN} of the" if len(rows) > _DECISIONS_SHOWN else "The"
    columns = ("trial", "kernel", "decision", "speedup", "why")
    title = f"{which} {counted(len(rows), 'trial')} that met the full check"
    return Table(title, columns, rows[-_DECISIONS_SHOWN:])


def _fastest(shape: Shape) -> Table:
    timed = filter(shape.speed, shape.trials)
    rows: list[tuple[str, ...]] = [
        (str(t.number), t.kernel, wording.settings(t.params), f"{t.speedup:.3f}×")
        for t in heapq.nlargest(_FASTEST_SHOWN, timed, key=lambda trial: trial.speedup or 0)
    ]
    title = "The fastest trials, by the brief timings that only steer the search"
    return Table(title, ("trial", "kernel", "parameters", "speedup"), rows)


def _cost(account: Account) -> list[tuple[str, str]]:
    folder, used = account.folder, Usage.of(account.requests)
    work = [counted(len(folder.trials.records), "trial")]
    work += [counted(len(folder.verdicts.records), "full check")]
    work += [counted(len(folder.rewrites.records), "rewrite")]
    return [
        ("time", wording.period(account.elapsed_s)),
        ("work", ", ".join(work)),
        ("models", wording.usage(used) if used.requests else "no language model was asked"),
    ]


def _models(account: Account) -> Table:
    requests = collections.defaultdict(list)
    for request in account.requests:
        requests[request.model].append(request)
    kept = collections.Counter(
        rewrite.author
        for shape in account.shapes
        for key in {trial.source_hash for trial, _ in shape.pedigree.kept}
        if (rewrite := shape.pedigree.members[key].rewrite)
    )
    usages = {name: Usage.of(own) for name, own in requests.items()}
    rows: list[tuple[str, ...]] = [
        (name, str(used.requests), str(used.replies), str(kept[name]), wording.spending(used.cost))
        for name, used in usages.items()
    ]
    return Table("By model", ("model", "requests", "replies", "kept", "cost"), rows)


def _environment(account: Account) -> list[tuple[str, str]]:
    device, summary = account.device, account.summary
    versions = (device.versions if device else {}) | summary.versions
    ceilings = dict.fromkeys(shape.ceilings for shape in account.shapes if shape.ceilings)
    origins = "; ".join(dict.fromkeys(each.origin for each in account.folder.recalled))
    lines = [
        ("device", account.folder.device or ""),
        ("backend", summary.backend),
        *(("ceilings", wording.ceilings(each)) for each in ceilings),
        ("versions", "; ".join(f"{name} {version}" for name, version in versions.items())),
        ("library", origins and f"it started also from earlier winners, at {origins}"),
    ]
    return [(label, text) for label, text in lines if text]
