"""How soon a repeat search is back at its earlier best, with a kernel library of its own.

    python benchmarks/repeat.py NEW_DIR task=gemm [more settings]

Times are by the wall clock, with start-up. Exit status 1 says that the target was missed.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

TARGET_S = 20


def lines(journal: Path) -> list[dict]:
    text = journal.read_text(encoding="utf-8") if journal.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def search(run: Path, settings: list[str]) -> dict[str, float]:
    """When its first trial, its first verdict and its end came."""
    environment = os.environ | {"AUTORESEARCH_LIBRARY": str(run.parent / "library")}
    command = [sys.executable, "-m", "autoresearch", f"run={run}", *settings]
    start, times = time.monotonic(), {}
    with run.with_suffix(".log").open("wb") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        while "end" not in times:
            time.sleep(0.1)
            if process.poll() is not None:
                times["end"] = time.monotonic() - start
            for name in ("trials", "verdicts"):
                if name not in times and lines(run / f"{name}.jsonl"):
                    times[name] = time.monotonic() - start
    if process.returncode:
        sys.exit(f"the search failed: see {run.with_suffix('.log')}")
    return times


def kept(run: Path) -> list[tuple[tuple[str, dict], float]]:
    """Each best's kernel and parameters, with its speedup."""
    trials = {t["number"]: (t["source_hash"], t["params"]) for t in lines(run / "trials.jsonl")}
    verdicts = [each for each in lines(run / "verdicts.jsonl") if each["decision"] == "kept"]
    if not verdicts[0]["findings"]["measurement"]:
        sys.exit("there is no device here, so nothing can be timed")
    return [
        (trials[v["trial"]], v["findings"]["measurement"]["speedup"]["ratio"]) for v in verdicts
    ]


def main(folder: Path, settings: list[str]) -> int:
    if folder.exists():
        sys.exit(f"{folder} exists: name a new folder")
    folder.mkdir(parents=True)
    before = search(folder / "first", settings)
    earlier, speedup = kept(folder / "first")[-1]
    summary = json.loads((folder / "first/summary.json").read_bytes())
    print(f"{' '.join(settings)} on {summary['device']}")
    print(f"first:  {speedup:.3f}× {summary['baseline']['name']} after {before['end']:.1f} s")
    times = search(folder / "repeat", settings)
    bests = kept(folder / "repeat")
    if bests[0][0] != earlier:
        print("repeat: its first best was not the earlier one")
        return 1
    print(
        f"repeat: that winner was timed after {times['trials']:.1f} s, and in best.py at "
        f"{bests[0][1]:.3f}× after {times['verdicts']:.1f} s; the search ended at "
        f"{bests[-1][1]:.3f}× after {times['end']:.1f} s"
    )
    return 0 if times["verdicts"] < TARGET_S else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]) if sys.argv[2:] else __doc__)
