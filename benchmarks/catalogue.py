"""The catalogue's table: a search with the default budget for each row, against its target.

    python benchmarks/catalogue.py run a.jsonl                       every row
    python benchmarks/catalogue.py run b.jsonl gemm 'softmax-*x50257' --dtype bfloat16 --minutes 9
    python benchmarks/catalogue.py table a.jsonl b.jsonl             Markdown
    python benchmarks/catalogue.py merge a.jsonl b.jsonl             the records that the table uses
    python benchmarks/catalogue.py rows

`run` appends a line for each row as it ends. Of a row's records for one device and dtype, the
latest counts, whether it is better or worse.
"""

import argparse
import collections
import datetime
import fnmatch
import json
import math
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autoresearch.dtypes import canonical_dtype
from autoresearch.errors import UsageError

Record = dict[str, Any]

BEST, COPY = "the best peer", "a copy's bandwidth"
GEMM_MEAN = 1.03
SHORTEST_SEARCH_S = 25


@dataclass(frozen=True)
class Row:
    task: str
    sizes: dict[str, int]
    target: dict[str, float]
    """The least ratio to each of some peers, or to `BEST` or `COPY`."""
    options: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.task}-{'x'.join(map(str, self.sizes.values()))}"

    @property
    def settings(self) -> list[str]:
        keys = [*(f"{name}={size}" for name, size in self.sizes.items()), *self.options]
        return [f"task={self.task}", *(f"task.{key}" for key in keys)]


def rows(task: str, axes: str, shapes: str, target: dict[str, float], *options: str) -> list[Row]:
    listed = (zip(axes.split(), map(int, each.split("x")), strict=True) for each in shapes.split())
    return [Row(task, dict(sizes), target, options) for sizes in listed]


AT_THE_LIMIT = {BEST: 0.99, COPY: 0.95}
HEADS = "batch heads kv_heads seq head_dim"
ALIGNED = rows(
    "gemm",
    "m n k",
    "1024x1024x1024 2048x2048x2048 4096x4096x4096 8192x8192x8192 2048x14336x4096 128x4096x4096 "
    "16x4096x4096 16x14336x4096",
    {"cuBLAS": 0.97},
)
ROWS = [
    *ALIGNED,
    *rows("gemm", "m n k", "4096x50257x768", {"cuBLAS": 3, "torch.compile": 1}),
    *rows("softmax", "rows cols", "4096x4096 16384x8192", AT_THE_LIMIT),
    *rows("softmax", "rows cols", "1024x50257", {BEST: 1.3}),
    *rows("layernorm", "rows cols", "4096x4096 16384x8192", AT_THE_LIMIT),
    *rows("rmsnorm", "rows cols", "4096x4096 16384x8192", AT_THE_LIMIT),
    *rows("cross_entropy", "rows cols", "4096x32000 4096x128256", {"torch.compile": 1.6}),
    *rows("rope", "batch heads seq head_dim", "2x32x2048x128", AT_THE_LIMIT, "interleaved=true"),
    *rows("reduce", "rows cols", "8192x8192", AT_THE_LIMIT),
    *rows("attention", HEADS, "2x32x32x1024x64 2x32x32x4096x128", {"SDPA (cuDNN)": 1}),
    *rows("swiglu_mlp", "m dim hidden", "2048x4096x14336", {"torch.compile": 1.03}),
    *rows("decode_attention", HEADS, "1x32x8x8192x128 16x32x8x8192x128", {BEST: 1}),
    *rows("add_rmsnorm", "rows cols", "4096x4096", AT_THE_LIMIT),
    *rows("swiglu", "rows cols", "2048x14336", AT_THE_LIMIT),
]
COLUMNS = (
    *("task", "sizes", "ours, µs", "kernel", "peers, µs", "over the best peer", "sustained"),
    *("search, s", "target (measured)", "met"),
)


def chosen(patterns: list[str], among: list[Row] = ROWS) -> list[Row]:
    """In the order asked for, so that a time limit cuts off the least wanted."""
    found: dict[str, Row] = {}
    for pattern in patterns or ["*"]:
        matching = [r for r in among if pattern == r.task or fnmatch.fnmatchcase(r.name, pattern)]
        if not matching:
            raise UsageError(f"no row is named {pattern!r}: the command `rows` lists them")
        found |= {row.name: row for row in matching}
    return list(found.values())


def run(options: argparse.Namespace) -> int:
    wanted, dtype = chosen(options.rows), canonical_dtype(options.dtype)
    if options.missing and options.records.exists():
        done = {r["row"] for r in merged([options.records]) if r["dtype"] == dtype and "best" in r}
        wanted = [row for row in wanted if row.name not in done]
    runs = options.runs or Path("runs", time.strftime("catalogue-%Y%m%d-%H%M%S"))
    deadline = time.monotonic() + 60 * options.minutes
    failed = False
    with options.records.open("a", encoding="utf-8") as records:
        for place, row in enumerate(wanted):
            seconds = deadline - time.monotonic()
            folder = runs / f"{row.name}-{dtype}"
            record = seconds > SHORTEST_SEARCH_S and search(
                row, options.backend, dtype, folder, seconds
            )
            if not record:
                print("no time for:", *(row.name for row in wanted[place:]))
                break
            print(json.dumps(record, ensure_ascii=False), file=records, flush=True)
            print(" | ".join(cells(row, record)), flush=True)
            failed |= "error" in record
    return int(failed)


def launch(
    settings: list[str], backend: str, dtype: str, folder: Path, seconds: float
) -> tuple[Record, Record | None, str | None] | None:
    """What a search's records share, its summary, and how it failed. None if it was cut off."""
    if folder.exists():
        raise UsageError(f"{folder} exists, and would be resumed: give another --runs")
    settings = [*settings, f"task.dtype={dtype}", f"backend={backend}", f"run={folder}"]
    folder.parent.mkdir(parents=True, exist_ok=True)
    log, start = folder.with_name(f"{folder.name}.log"), time.monotonic()
    with log.open("wb") as output:
        try:
            status = subprocess.call(
                [sys.executable, "-m", "autoresearch", *settings],
                stdout=output,
                stderr=output,
                env=os.environ | {"AUTORESEARCH_LIBRARY": "off"},
                timeout=seconds if math.isfinite(seconds) else None,
            )
        except subprocess.TimeoutExpired:
            return None
    record: Record = {
        "dtype": dtype,
        "ended": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "seconds": round(time.monotonic() - start, 1),
    }
    if not (folder / "run.json").is_file():  # It never met its device, so there is no result.
        raise UsageError(f"{folder.name} did not start: {last_line(log)}")
    record["device"] = json.loads((folder / "run.json").read_bytes())["device"]
    file = folder / "summary.json"
    if not file.is_file() or (summary := json.loads(file.read_bytes()))["state"] == "running":
        return record, None, last_line(log)
    if summary["verdict"] == "untimed":
        raise UsageError(f"{backend} has no device here, so nothing can be timed")
    error = last_line(log) if summary["verdict"] else "no correct kernel"
    return record, summary, error if status else None


def search(row: Row, backend: str, dtype: str, folder: Path, seconds: float) -> Record | None:
    """The row's record, or None if it was cut off."""
    if not (ended := launch(row.settings, backend, dtype, folder, seconds)):
        return None
    shared, summary, error = ended
    result = figures(summary, trials_of(folder)) if error is None else {"error": error}
    return {"row": row.name} | shared | result


def trials_of(folder: Path) -> list[Record]:
    return [json.loads(line) for line in (folder / "trials.jsonl").read_bytes().splitlines()]


def last_line(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2]


def figures(summary: Record, trials: list[Record]) -> Record:
    best, baseline = summary["best"], summary["baseline"]
    ratios = {key: best[key] for key in ("speedup", "speedup_low", "speedup_high")}
    kernels: dict[str, float] = collections.defaultdict(float)
    for trial in trials:
        kernels[trial["kernel"]] = max(kernels[trial["kernel"]], round(trial["speedup"] or 0, 3))
    return {
        **{key: summary[key] for key in ("verdict", "trials", "versions", "warnings")},
        "best": {key: best[key] for key in ("kernel", "params", "time_us", "copy")},
        "overlaps": best["resources"]["overlaps"],
        "sustained": baseline["sustained_time_us"] / best["sustained_time_us"],
        # The first is the best.
        "peers": [{key: baseline[key] for key in ("name", "time_us")} | ratios, *best["peers"]],
        "absent": {each["name"]: each["note"] for each in summary["libraries"] if each["note"]},
        "kernels": kernels,
        "tuning_s": [trials[0]["elapsed_s"], trials[-1]["elapsed_s"]],
    }


def merged(paths: list[Path]) -> list[Record]:
    records = []
    for path in paths:
        for number, line in enumerate(path.read_bytes().splitlines(), start=1):
            try:
                if line.strip():
                    record = json.loads(line)
                    key = (record["device"], record["dtype"], record["row"])
                    records.append((record["ended"], len(records), key, record))
            except (ValueError, KeyError, TypeError):
                raise UsageError(f"{path}, line {number}, is no record of this script") from None
    return list({key: record for _, _, key, record in sorted(records)}.values())


def ratio(record: Record, rival: str) -> float | None:
    """Each comes from a race that the winner and that rival were both in."""
    if "error" in record:
        return None
    if rival == COPY:
        return (record["best"]["copy"] or {}).get("share")
    speedups = {peer["name"]: peer["speedup"] for peer in record["peers"]}
    return min(speedups.values()) if rival == BEST else speedups.get(rival)


def is_met(row: Row, record: Record) -> bool:
    return all((ratio(record, rival) or 0) >= least for rival, least in row.target.items())


def cells(row: Row, record: Record | None) -> list[str]:
    def goal(rival: str, least: float) -> str:
        measured = record and ratio(record, rival)
        return f"{least:g}× {rival} ({f'{measured:.3f}' if measured else 'not timed'})"

    sizes = ", ".join(["×".join(map(str, row.sizes.values())), *row.options])
    target = "; ".join(goal(*pair) for pair in row.target.items())
    if record is None:
        return [row.task, sizes, *[""] * 6, target, "not run"]
    closing = [f"{record['seconds']:.0f}", target, "yes" if is_met(row, record) else "**no**"]
    if "error" in record:
        return [row.task, sizes, "", f"failed: {record['error']}", "", "", "", *closing]
    best, rival = record["best"], record["peers"][0]
    peers = [f"{peer['name']} {peer['time_us']:.1f}" for peer in record["peers"]]
    peers += [f"{name}: {note[:60]}" for name, note in record["absent"].items()]
    kernel = best["kernel"].removesuffix(".py") + " †" * record.get("overlaps", False)
    interval = f"{rival['speedup_low']:.3f} to {rival['speedup_high']:.3f}"
    return [
        *(row.task, sizes, f"{best['time_us']:.1f}", kernel),
        *("; ".join(peers), f"{rival['speedup']:.3f}× ({interval}), {record['verdict']}"),
        *(f"{record['sustained']:.3f}×", *closing),
    ]


def gemm_mean(records: dict[str, Record]) -> str:
    ratios = [ratio(records[row.name], "cuBLAS") for row in ALIGNED if row.name in records]
    if not (timed := [each for each in ratios if each]):
        return ""
    mean = statistics.geometric_mean(timed)
    outcome = "met" if mean >= GEMM_MEAN else "**not met**"
    return (
        f"The geometric mean over cuBLAS, on {len(timed)} of the {len(ALIGNED)} aligned GEMMs, is "
        f"{mean:.3f}×: the target of {GEMM_MEAN}× is "
        f"{outcome if len(timed) == len(ALIGNED) else 'undecided'}."
    )


def markdown(columns: tuple[str, ...], body: list[list[str]]) -> str:
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |"
        for line in (columns, ["---"] * len(columns), *body)
    )


def versions(records: dict[str, Record]) -> str:
    known = [record["versions"] for record in records.values() if "versions" in record]
    return "; ".join(sorted({", ".join(map(" ".join, each.items())) for each in known}))


def section(device: str, dtype: str, records: dict[str, Record], *, only_run: bool) -> str:
    run = [row for row in ROWS if row.name in records]
    body = [cells(row, records.get(row.name)) for row in (run if only_run else ROWS)]
    verdicts = collections.Counter(records[row.name].get("verdict", "failed") for row in run)
    met = sum(is_met(row, records[row.name]) for row in run)
    totals = (
        f"Of {len(run)} rows run, {met} met their target. Against the best peer: "
        f"{', '.join(f'{count} {verdict}' for verdict, count in sorted(verdicts.items()))}. "
        f"The median search took {statistics.median(r['seconds'] for r in records.values()):.0f} s."
    )
    warnings = [
        f"- {name}: {warning}"
        for name, record in records.items()
        for warning in record.get("warnings", [])
        if not warning.startswith("the baseline")  # The table shows a weak one's time.
    ]
    parts = [f"### {device}, {dtype}", versions(records), markdown(COLUMNS, body)]
    return "\n\n".join(filter(None, [*parts, totals, gemm_mean(records), "\n".join(warnings)]))


def table(records: list[Record], *, only_run: bool) -> str:
    groups: dict[tuple[str, str], dict[str, Record]] = collections.defaultdict(dict)
    for record in records:
        groups[record["device"], record["dtype"]][record["row"]] = record
    fullest = sorted(groups.items(), key=lambda group: -len(group[1]))
    return "\n\n".join(section(*key, group, only_run=only_run) for key, group in fullest)


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = main.add_subparsers(dest="command", required=True)
    running = commands.add_parser("run")
    running.add_argument("records", type=Path)
    running.add_argument("rows", nargs="*", help="tasks, or rows' names with wildcards")
    running.add_argument("--dtype", default="float16")
    running.add_argument("--backend", default="cuda_triton")
    running.add_argument("--minutes", type=float, default=math.inf, help="for all rows together")
    running.add_argument("--missing", action="store_true", help="skip rows that have a result")
    running.add_argument("--runs", type=Path, help="where the runs' folders and logs go")
    tabling = commands.add_parser("table")
    tabling.add_argument("--only-run", action="store_true", help="leave out rows with no record")
    for command in (tabling, commands.add_parser("merge")):
        command.add_argument("records", type=Path, nargs="+")
    commands.add_parser("rows")
    return main


def main() -> int:
    options = parser().parse_args()
    try:
        match options.command:
            case "run":
                return run(options)
            case "table":
                print(table(merged(options.records), only_run=options.only_run))
            case "merge":
                for record in merged(options.records):
                    print(json.dumps(record, ensure_ascii=False))
            case _:
                for row in ROWS:
                    print(f"{row.name:<34}", *row.settings)
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
