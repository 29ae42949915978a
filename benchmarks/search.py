"""Runs a search as a user would, from cold caches, and reports what it cost.

    python benchmarks/search.py RUN_DIR task=gemm backend=cuda_triton [more settings]

Prints the wall time with start-up, the result, the rate of trials, and resident memory for every
hundred trials.
"""

import collections
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROLES = ("parent", "judge or library", "worker", "compiler")


def role_of(child: psutil.Process) -> str:
    if child.nice() > psutil.Process().nice():
        return "compiler"
    # A process that loads candidates works in a folder of its own inside the run's scratch.
    return "judge or library" if Path(child.cwd()).name.startswith("autoresearch-") else "worker"


def resident_mb(parent: psutil.Process) -> dict[str, float]:
    """The largest process of each role."""
    largest = dict.fromkeys(ROLES, 0.0)
    with contextlib.suppress(psutil.Error):
        largest["parent"] = parent.memory_info().rss / 1e6
        for child in (child for keeper in parent.children() for child in keeper.children()):
            role = role_of(child)
            largest[role] = max(largest[role], child.memory_info().rss / 1e6)
    return largest


def main(folder: Path, settings: list[str]) -> None:
    journal = folder / "trials.jsonl"
    if folder.exists():
        sys.exit(f"{folder} exists, and would be resumed: name a new folder")
    memory: dict[int, list[dict[str, float]]] = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as cold:
        caches = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
        environment = os.environ | {name: f"{cold}/{name}" for name in caches}
        environment["AUTORESEARCH_LIBRARY"] = "off"
        start = time.monotonic()
        command = [sys.executable, "-m", "autoresearch", f"run={folder}", *settings]
        search = psutil.Popen(command, env=environment)
        while True:
            try:
                status = search.wait(1)
                break
            except psutil.TimeoutExpired:
                if journal.exists():
                    memory[journal.read_bytes().count(b"\n") // 100].append(resident_mb(search))
        wall = time.monotonic() - start
    if status:
        raise subprocess.CalledProcessError(status, command)
    summary = json.loads((folder / "summary.json").read_text())
    trials = [json.loads(line) for line in journal.read_text().splitlines()]
    timed = sum(trial["time_us"] is not None for trial in trials[1:])
    span = trials[-1]["elapsed_s"] - trials[0]["elapsed_s"]
    print(f"\n{summary['device']}; {summary['versions']}")
    print(
        f"wall time {wall:.1f} s; {summary['best']['speedup']:.3f}× {summary['baseline']['name']}"
    )
    print(f"{len(trials)} trials; {timed / span:.2f} timed a second, with full checks counted in")
    print("\nmost resident MB\ntrials   " + "  ".join(ROLES))
    for hundred, samples in sorted(memory.items()):
        peaks = [f"{max(sample[role] for sample in samples):{len(role)}.0f}" for role in ROLES]
        print(f"{100 * hundred:>6}+  " + "  ".join(peaks))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
