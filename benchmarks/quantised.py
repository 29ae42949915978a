"""Quantised products against ggml, with float32 activations: one search for each format's shapes.

    python benchmarks/quantised.py run a.jsonl --ggml llama.cpp/build/bin            every row
    python benchmarks/quantised.py run b.jsonl 'q4_k-*' '*-1x*' --ggml DIR --seconds 15
    python benchmarks/quantised.py table a.jsonl b.jsonl                             Markdown
    python benchmarks/quantised.py rows

`run` appends a line for each row as its search ends, and of a row's records for one device the
latest counts. The folder of its runs can be given whole to `export format=ggml`.
"""

import argparse
import collections
import json
import math
import statistics
import sys
import time
from pathlib import Path

import catalogue
from catalogue import Record, Row

from autoresearch.errors import UsageError

GGML, DTYPE = "ggml", "float32"
FORMATS = ("q4_0", "q8_0", "q4_k", "q5_k", "q6_k")
SHAPES = "1x4096x14336 1x14336x4096 1x4096x4096 8x4096x14336 512x4096x14336"
TARGETS = {1: (1.25, 1.0), 8: (2.0, 0.0), 512: (2.0, 0.0)}
"""For each count of tokens: the least geometric mean over ggml, and the least of any row."""
COLUMNS = ("format", "m×n×k", "ours, µs", "kernel", "ggml, µs", "over ggml", "sustained", "others")

# A row's task is its format here, which is how it is named and chosen.
ROWS = [row for format in FORMATS for row in catalogue.rows(format, "m n k", SHAPES, {})]


def run(options: argparse.Namespace) -> int:
    wanted = catalogue.chosen(options.rows, ROWS)
    if options.missing and options.records.exists():
        done = {r["row"] for r in catalogue.merged([options.records]) if catalogue.ratio(r, GGML)}
        wanted = [row for row in wanted if row.name not in done]
    runs = options.runs or Path("runs", time.strftime("quantised-%Y%m%d-%H%M%S"))
    deadline = time.monotonic() + 60 * options.minutes
    failed = False
    with options.records.open("a", encoding="utf-8") as records:
        for format in dict.fromkeys(row.task for row in wanted):
            rows, seconds = [r for r in wanted if r.task == format], deadline - time.monotonic()
            enough = seconds > catalogue.SHORTEST_SEARCH_S + len(rows) * (options.seconds or 0)
            found = search(rows, options, runs / format, seconds) if enough else []
            if not found:
                print("no time for:", *(row.name for row in rows))
            for row, record in zip(rows, found, strict=False):
                print(json.dumps(record, ensure_ascii=False), file=records, flush=True)
                print(" | ".join(cells(row, record)), flush=True)
                failed |= catalogue.ratio(record, GGML) is None
    return int(failed)


def search(
    rows: list[Row], options: argparse.Namespace, folder: Path, seconds: float
) -> list[Record]:
    """A record for each row, or none if it was cut off."""
    shapes = json.dumps([row.sizes for row in rows]).replace('"', "")
    settings = ["task=quant_matmul", f"task.format={rows[0].task}", f"task.shapes={shapes}"]
    settings.append(f"backend.ggml={options.ggml}")
    if options.seconds:
        settings.append(f"budget.minutes={options.seconds * len(rows) / 60:.3f}")
    if not (ended := catalogue.launch(settings, "cuda_triton", DTYPE, folder, seconds)):
        return []
    shared, summary, error = ended
    if summary is None:
        return [{"row": row.name} | shared | {"error": error} for row in rows]
    results = figures(summary, catalogue.trials_of(folder))
    return [{"row": row.name} | shared | each for row, each in zip(rows, results, strict=True)]


def figures(summary: Record, trials: list[Record]) -> list[Record]:
    """For each workload."""
    labels, results = {trial["number"]: trial["workload"] for trial in trials}, []
    for workload in summary.get("workloads", [summary]):
        if not workload["best"].get("file"):
            results.append({"error": "no correct kernel"})
            continue
        own = [trial for trial in trials if trial["workload"] == labels[workload["best"]["trial"]]]
        results.append(catalogue.figures(summary | workload, own))
    return results


def cells(row: Row, record: Record | None) -> list[str]:
    name = [row.task.upper(), "×".join(map(str, row.sizes.values()))]
    if record is None or "error" in record:
        return [*name, "", f"failed: {record['error']}" if record else "not run", *[""] * 4]
    best, rival = record["best"], record["peers"][0]
    own = [*name, f"{best['time_us']:.1f}", best["kernel"].removesuffix(f"_{row.task}.py")]
    others = "; ".join(
        f"{p['name']} {p['time_us']:.1f}" for p in record["peers"] if p["name"] != GGML
    )
    if rival["name"] != GGML:
        return [*own, f"not timed: {record['absent'].get(GGML, '')[:80]}", "", "", others]
    ratio = f"{rival['speedup']:.3f}× ({rival['speedup_low']:.3f} to {rival['speedup_high']:.3f})"
    return [*own, f"{rival['time_us']:.1f}", ratio, f"{record['sustained']:.3f}×", others]


def mean(tokens: int, records: dict[str, Record]) -> str:
    rows = [row for row in ROWS if row.sizes["m"] == tokens]
    ratios = [catalogue.ratio(records[row.name], GGML) for row in rows if row.name in records]
    if not (timed := [each for each in ratios if each]):
        return f"- m={tokens}: not timed."
    (wanted, floor), found = TARGETS[tokens], statistics.geometric_mean(timed)
    outcome = "met" if found >= wanted else "**not met**"
    if min(timed) < floor:
        outcome = "**not met**"
    elif len(timed) < len(rows):
        outcome = "undecided"
    target = f"{wanted:g}×" + f" with none under {floor:g}×" * bool(floor)
    return (
        f"- m={tokens}: the geometric mean over ggml, on {len(timed)} of {len(rows)} rows, is "
        f"{found:.3f}×, and the least {min(timed):.3f}×. The target of {target} is {outcome}."
    )


def table(records: list[Record]) -> str:
    devices: dict[str, dict[str, Record]] = collections.defaultdict(dict)
    for record in records:
        devices[record["device"]][record["row"]] = record
    parts = []
    for device, own in devices.items():
        rows = sorted(ROWS, key=lambda row: row.sizes["m"])
        warnings = {
            f"- {warning}"
            for record in own.values()
            for warning in record.get("warnings", [])
            if "of the roofline" not in warning  # The table shows a weak baseline's time.
        }
        parts += [
            *(f"### {device}", catalogue.versions(own)),
            catalogue.markdown(COLUMNS, [cells(row, own.get(row.name)) for row in rows]),
            "\n".join(mean(tokens, own) for tokens in TARGETS),
            "\n".join(sorted(warnings)),
        ]
    return "\n\n".join(filter(None, parts))


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = main.add_subparsers(dest="command", required=True)
    running = commands.add_parser("run")
    running.add_argument("records", type=Path)
    running.add_argument("rows", nargs="*", help="formats, or rows' names with wildcards")
    running.add_argument("--ggml", type=Path, required=True, help="the folder of its libraries")
    running.add_argument("--seconds", type=float, help="for each row, in place of the default")
    running.add_argument("--minutes", type=float, default=math.inf, help="for all rows together")
    running.add_argument("--missing", action="store_true", help="skip rows that have a result")
    running.add_argument("--runs", type=Path, help="where the runs' folders and logs go")
    commands.add_parser("table").add_argument("records", type=Path, nargs="+")
    commands.add_parser("rows")
    return main


def main() -> int:
    options = parser().parse_args()
    try:
        match options.command:
            case "run":
                return run(options)
            case "table":
                print(table(catalogue.merged(options.records)))
            case _:
                print(*(row.name for row in ROWS), sep="\n")
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
