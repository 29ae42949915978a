"""Whether prompts, memory and the time of a step stay flat over a long run with a model.

    PYTHONPATH=. python benchmarks/long_run.py RUN_DIR [TRIALS]

The search, litellm and the cpu_c judge are real. The model is a script on a loopback server: it
writes working kernels of several designs, and now and then a broken one, a duplicate or prose.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.model_server import ModelServer, Seen

KERNEL = '''
import numpy as np

from autoresearch.backends.cpu_c import c_function

SPACE = {{"rows_a_call": [64, 32, 16, 8], "spare": [0, 1, 2]}}
SOURCE = r"""
#include <math.h>
#include <stdint.h>
void rmsnorm(const float *x, const float *weight, float *restrict y, int64_t first, int64_t last,
             int64_t cols, double eps) {{
    /* {number} */ const int64_t version_{number} = 0;
    for (int64_t row = first + version_{number}; row < last; row++) {{
        const float *{name} = x + row * cols;
        float {name}_sum = 0{end}
        for (int pass = 0; pass < {passes}; pass++)
            for (int64_t j = 0; j < cols; j++) {name}_sum += {name}[j] * {name}[j];
        float {name}_scale = 1 / sqrt({name}_sum / {passes} / cols + eps);
        for (int64_t j = 0; j < cols; j++) y[row * cols + j] = {name}[j] * {name}_scale * weight[j];
    }}
}}
"""


def run(x, weight, eps, *, rows_a_call, spare):
    y, (rows, cols) = np.empty_like(x), x.shape
    for first in range(0, rows, rows_a_call):
        last = min(rows, first + rows_a_call)
        c_function(SOURCE, "rmsnorm")(x, weight, y, first, last, cols, float(eps))
    return y
'''
BANDS = 5


class Script:
    def __init__(self) -> None:
        self.prompt_bytes: list[int] = []
        self._chance = random.Random(0)
        self._last = ""

    def __call__(self, seen: Seen) -> str:
        self.prompt_bytes.append(len(f"{seen.system}{seen.step}".encode()))
        number, luck = len(self.prompt_bytes), self._chance.random()
        if luck < 0.05:
            return "I would vectorise it."
        if luck > 0.1:
            source = KERNEL.format(
                number=number,
                name=self._chance.choice(["line", "values", "part", "data"]),
                passes=1 if luck > 0.9 else 3,
                end="" if luck < 0.2 else ";",
            )
            idea = f"Idea {number}: " + "keep the row in the cache and sum it in order. " * 5
            self._last = f"Hypothesis: {idea}\n\n```python{source}```\n"
        return self._last


def main(folder: Path, trials: int) -> None:
    script, samples = Script(), []
    with ModelServer(script, remember=False) as server:
        search = subprocess.Popen(
            [
                *(sys.executable, "-m", "autoresearch", "task=rmsnorm", "backend=cpu_c"),
                *("task.rows=64", "task.cols=2048", f"run={folder}", f"budget.trials={trials}"),
                *("budget.minutes=null", "llm.model=openai/scripted", f"llm.api_base={server.url}"),
                *("llm.input_price=0", "llm.output_price=0"),
            ],
            stdout=subprocess.DEVNULL,
            env=os.environ | {"AUTORESEARCH_LIBRARY": "off"},
        )
        parent, journal = psutil.Process(search.pid), folder / "trials.jsonl"
        while search.poll() is None:
            done = journal.read_bytes().count(b"\n") if journal.exists() else 0
            if 0 < done < trials:
                busy = sum(parent.cpu_times()[:2])
                samples.append((done, len(script.prompt_bytes), parent.memory_info().rss, busy))
            time.sleep(1)
    assert search.returncode == 0
    lines = [json.loads(line) for line in journal.read_text().splitlines()]
    elapsed = [line["elapsed_s"] for line in lines]
    print("trials, requests, largest prompt kB, parent MB, its CPU ms, trial ms, baseline µs")
    for band in range(BANDS):
        low, high = trials * band // BANDS, trials * (band + 1) // BANDS
        first, *_, last = inside = [sample for sample in samples if low <= sample[0] < high]
        steps = [elapsed[at + 1] - elapsed[at] for at in range(low, high - 1)]
        baseline = [t["time_us"] * t["speedup"] for t in lines[low:high] if t["time_us"]]
        print(
            f"| {low + 1} to {high} | {last[1] - first[1]} "
            f"| {max(script.prompt_bytes[first[1] : last[1]]) / 1e3:.1f} "
            f"| {max(sample[2] for sample in inside) / 1e6:.0f} "
            f"| {1e3 * (last[3] - first[3]) / (last[0] - first[0]):.1f} "
            f"| {1e3 * statistics.median(steps):.0f} | {statistics.median(baseline):.0f} |"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 5000)
