"""Reads a few hardware counters with Nsight Compute, and says them in words."""

import collections
import contextlib
import csv
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from autoresearch.errors import Rejection
from autoresearch.trial import Status

_SHARE = "avg.pct_of_peak_sustained_elapsed"
_DURATION = "gpu__time_duration.sum"
_PERCENTAGES = {
    f"sm__pipe_tensor_cycles_active.{_SHARE}": "tensor cores busy",
    f"sm__issue_active.{_SHARE}": "instruction issue",
    f"dram__throughput.{_SHARE}": "DRAM throughput",
    f"lts__throughput.{_SHARE}": "L2 throughput",
    f"l1tex__throughput.{_SHARE}": "L1 and shared memory throughput",
    "lts__t_sector_hit_rate.pct": "L2 hit rate",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "achieved occupancy",
}
_COUNTS = {"launch__grid_size": "blocks", "launch__waves_per_multiprocessor": "waves"}
_STALLS = {
    f"smsp__warp_issue_stalled_{reason}_per_warp_active.pct": words
    for reason, words in {
        "long_scoreboard": "global memory",
        "short_scoreboard": "shared memory or special functions",
        "barrier": "barriers",
        "math_pipe_throttle": "a full arithmetic pipe",
        "mio_throttle": "a full shared memory queue",
        "lg_throttle": "a full global memory queue",
        "wait": "fixed latencies",
    }.items()
}
_MOST_LAUNCHES = 4


def find() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("ncu") or shutil.which("ncu", path=toolkit)


class Nsight:
    def __init__(self, program: str) -> None:
        self._program = program

    def command(self, log: Path) -> list[str]:
        metrics = ",".join([_DURATION, *_PERCENTAGES, *_COUNTS, *_STALLS])
        return [
            *(self._program, "--csv", "--print-units", "base", "--log-file", str(log)),
            *("--metrics", metrics, "--launch-count", str(_MOST_LAUNCHES)),
            # Left alone, it would lock the card's clocks.
            *("--clock-control", "none", "--profile-from-start", "off"),
            *("--target-processes", "application-only"),
        ]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        import torch

        with torch.cuda.profiler.profile():
            yield

    def read(self, log: str) -> list[str]:
        launches: dict[tuple[str, str], dict[str, float]] = collections.defaultdict(dict)
        for row in csv.DictReader(line for line in log.splitlines() if line.startswith('"')):
            with contextlib.suppress(KeyError, ValueError, AttributeError):  # "n/a" on some cards.
                value = float(row["Metric Value"].replace(",", ""))
                launches[row["ID"], row["Kernel Name"][:60]][row["Metric Name"]] = value
        if not launches:
            errors = [line for line in log.splitlines() if line.startswith("==ERROR==")]
            reason = (
                errors[0].removeprefix("==ERROR==").strip() if errors else "it recorded nothing"
            )
            raise Rejection(Status.NOT_RUN, f"ncu does not work here: {reason[:300]}")
        return [_in_words(name, values) for (_, name), values in launches.items()]


def _in_words(name: str, values: dict[str, float]) -> str:
    parts = [f"{values[key]:g} {words}" for key, words in _COUNTS.items() if key in values]
    parts += [f"{words} {values[key]:.0f}%" for key, words in _PERCENTAGES.items() if key in values]
    stalls = sorted((key for key in _STALLS if key in values), key=values.__getitem__)[:-4:-1]
    waits = ", ".join(f"{_STALLS[key]} {values[key]:.0f}%" for key in stalls)
    text = f"`{name}`, {values.get(_DURATION, 0) / 1e3:.4g} µs: {', '.join(parts)}"
    return f"{text}. Warps wait on {waits}" if waits else text
