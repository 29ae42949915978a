"""What the report costs at the end of a long night: to write, and to open in Chromium.

    python benchmarks/report.py [--trials 10000] [--keep DIR]

The run is made up, from a shipped kernel and random edits: only the report's times are real.
They are CPU time.
"""

import argparse
import dataclasses
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from autoresearch import shipped
from autoresearch.backend import Ceilings, Device
from autoresearch.cli import report
from autoresearch.kernel import Kernel
from autoresearch.report.account import Account, Summary
from autoresearch.rewrite import Cost, Request, Rewrite
from autoresearch.store.conditions import Conditions, Yardstick
from autoresearch.store.folder import RunFolder
from autoresearch.trial import Findings, Measurement, Speedup, Status, Trial, Verdict

_LABEL = "attention batch=2 heads=32 kv_heads=32 seq=1024 head_dim=64 float16"
_DEVICE = Device("a made-up card", True, 1 << 36, ["float16"], {}, {"python": "3.12"})
_BASELINE, _BASELINE_US, _FLOOR_US = "a library", 100.0, 55.0
_TRIALS_A_REWRITE, _SECONDS_A_TRIAL = 12, 2.9
_FAULTS = {
    Status.UNFIT: "needs {} bytes of shared memory",
    Status.COMPILE_ERROR: "line {}: error: no such name",
    Status.WRONG: "element {} is off by more than its tolerance",
}


def make_night(path: Path, count: int) -> None:
    chance = random.Random(0)
    file = shipped.backend("cuda_triton").folder / "kernels/attention/gluon_specialised.py"
    start = Kernel.parse(file.name, file.read_text(encoding="utf-8"))
    path.mkdir(parents=True)
    folder = RunFolder(path)
    config = "task: {name: attention}\nbackend: {name: cuda_triton}\nbudget: {minutes: 480}\n"
    folder.begin(_DEVICE.name, [("attention", start)], config)
    yardstick = Yardstick(_BASELINE, _BASELINE_US, _FLOOR_US, Ceilings(3e12, 7e14))
    folder.keep_conditions(Conditions(_DEVICE, {_LABEL: yardstick}))
    leader, best, trials, verdicts, rewrites = start.source, 0.5, [], [], []
    for number, first in enumerate(range(1, count + 1, _TRIALS_A_REWRITE), start=1):
        source, now = _edited(leader, chance), first * _SECONDS_A_TRIAL
        folder.keep_source(source)
        key, parent = Kernel.hash_of(source), Kernel.hash_of(leader)
        idea = {"author": "a model", "parent": parent, "hypothesis": "A made-up idea. " * 12}
        place = {"number": number, "workload": _LABEL, "elapsed_s": now}
        rewrites.append(Rewrite(**idea, **place, source_hash=key, fingerprint=None))
        asked = {"model": "a model", "parent": parent, "repairs": 0, "state": "answered"}
        folder.requests.write(Request(**asked, **place, cost=Cost(9000, 0.02)))
        reach = best + (1.5 - best) * chance.gauss(-0.06, 0.05)
        numbers = range(first, min(first + _TRIALS_A_REWRITE, count + 1))
        trials += (own := [_trial(each, rewrites[-1], reach, chance) for each in numbers])
        top = max(own, key=lambda trial: trial.speedup or 0)
        if (speedup := top.speedup or 0) > 0.99 * best:
            verdicts.append(_verdict(top, speedup > best))
            leader, best = (source, speedup) if speedup > best else (leader, best)
    for name, records in (("trials", trials), ("verdicts", verdicts), ("rewrites", rewrites)):
        folder.write(f"{name}.jsonl", msgspec.json.Encoder().encode_lines(records))
    summary = Summary(_LABEL, flops=55e-6 * 7e14, bytes=3.4e7, backend="cuda_triton", trials=count)
    folder.write("summary.json", msgspec.json.encode(summary))


def _edited(source: str, chance: random.Random) -> str:
    lines = source.splitlines()
    for _ in range(12):
        at = chance.randrange(len(lines))
        lines[at] = f"{lines[at].partition('  # ')[0]}  # {chance.random():.6f}"
    return "\n".join(lines) + "\n"


def _trial(number: int, rewrite: Rewrite, reach: float, chance: random.Random) -> Trial:
    speedup = reach / (1 + chance.expovariate(4) ** 2 * 4)
    trial = Trial(
        Status.OK,
        time_us=_BASELINE_US / speedup,
        speedup=speedup,
        number=number,
        workload=_LABEL,
        kernel=rewrite.name,
        source_hash=rewrite.source_hash or "",
        params={name: 2 ** chance.randrange(8) for name in ("block_m", "block_n", "stages")},
        elapsed_s=number * _SECONDS_A_TRIAL,
    )
    if chance.random() > 0.03:
        return trial
    status = chance.choices(list(_FAULTS), (6, 3, 1))[0]
    message = _FAULTS[status].format(chance.randrange(1 << 18))
    return dataclasses.replace(trial, status=status, message=message, time_us=None, speedup=None)


def _verdict(trial: Trial, kept: bool) -> Verdict:
    if not (kept and trial.speedup and trial.time_us):
        return Verdict(trial.number, "reverted", trial.elapsed_s)
    speedup = Speedup(trial.speedup, trial.speedup * 0.995, trial.speedup * 1.005)
    shares = (_FLOOR_US / trial.time_us, _FLOOR_US / _BASELINE_US)
    measured = Measurement(trial.time_us, _BASELINE, _BASELINE_US, speedup, 90, *shares)
    findings = Findings([_LABEL], None, None, measurement=measured)
    return Verdict(trial.number, "kept", trial.elapsed_s, findings=findings)


def _seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def _seconds_to_open(page: Path, chromium: str) -> float:
    """Of the tab's main thread, up to the first frame after the page has loaded."""
    from playwright.sync_api import sync_playwright

    painted = "new Promise(go => requestAnimationFrame(() => setTimeout(go)))"
    times = []
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        for _ in range(5):
            with browser.new_page() as tab:
                tools = tab.context.new_cdp_session(tab)
                tools.send("Performance.enable")
                tab.goto(page.resolve().as_uri())
                tab.evaluate(painted)
                metrics = tools.send("Performance.getMetrics")["metrics"]
                times += [each["value"] for each in metrics if each["name"] == "ThreadTime"]
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--keep", type=Path, help="a new folder to leave the run in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = options.keep or Path(scratch, "night")
        make_night(path, options.trials)
        folder, page = RunFolder(path), path / "report.html"

        def refresh() -> None:
            report.write(Account(folder, running=False), with_chart=False)

        print(f"{options.trials:,} trials, {len(folder.rewrites.records):,} rewrites")
        print(f"first write: {_seconds(refresh):.2f} s, {page.stat().st_size / 1e6:.1f} MB")
        print(f"each later one: {statistics.median(_seconds(refresh) for _ in range(5)):.2f} s")
        if chromium := shutil.which("chromium"):
            print(f"to open: {_seconds_to_open(page, chromium):.2f} s")


if __name__ == "__main__":
    main()
