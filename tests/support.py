import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from autoresearch.settings import JudgeSettings

ROOT = Path(__file__).parent.parent
JUDGE = JudgeSettings(deterministic=False, compile_seconds=120, call_seconds=60, memory_gb=None)
NEEDS = {"cpu_c": [], "cuda_triton": [pytest.mark.triton], "metal_mlx": [pytest.mark.metal]}
SMALL_GEMM = ["task=gemm", "backend=cpu_c", "task.m=96", "task.n=80", "task.k=64"]
SMALL_RMSNORM = ["task=rmsnorm", "backend=cpu_c", "task.rows=32", "task.cols=512"]


def command(*words):
    return [sys.executable, "-m", "autoresearch", *map(str, words)]


def environment(**extra):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths} | extra


def cli(*words, cwd, **variables):
    return subprocess.run(
        command(*words), cwd=cwd, env=environment(**variables), capture_output=True, text=True
    )


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def records(journal):
    return [json.loads(line) for line in journal.read_text().split("\n")[:-1]]


def trials(folder):
    return records(folder / "trials.jsonl")


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)
