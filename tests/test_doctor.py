"""doctor, on a backend's folder cut down to a few files so that it is quick."""

import dataclasses
import shutil
from pathlib import Path

import pytest

from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.backends.metal_mlx.backend import MetalMlx
from autoresearch.cli.main import main
from autoresearch.judge import timing

from .support import cli


@dataclasses.dataclass(frozen=True)
class Moved:
    home: str = ""

    @property
    def folder(self):
        return Path(self.home)


@dataclasses.dataclass(frozen=True)
class MovedCpu(Moved, CpuC):
    pass


@dataclasses.dataclass(frozen=True)
class MovedMetal(Moved, MetalMlx):
    pass


SPECIMENS = """
[[specimen]]
name = "imports"
kind = "tampers"
task = "gemm"
edits = [["def run(", "import os\\ndef run("]]
expect = ["refused"]
says = ["other words", "may not import os"]

[[specimen]]
name = "hangs a real GPU"
kind = "fault"
task = "gemm"
edits = [["def run(", "import sys\\ndef run("]]
expect = ["refused"]
needs_emulator = true
"""


def doctor(capfd, home, backend, kernels, *settings):
    """The exit status and the block for a bug report. Each kernel adds to the plain GEMM."""
    original = backend.__bases__[-1]().folder
    shutil.copytree(original, home, dirs_exist_ok=True, ignore=shutil.ignore_patterns("kernels"))
    for path in (home / "specimens").glob("*.toml"):
        path.write_text("specimen = []")
    (home / "specimens/sizes.toml").write_text("[gemm]")
    (home / "specimens/wrong.toml").write_text(SPECIMENS)
    (home / "kernels/gemm").mkdir(parents=True)
    for name, more in kernels.items():
        plain = (original / "specimens/gemm.py").read_text()
        (home / "kernels/gemm" / name).write_text(f"{plain}\nplain = run\n{more}\n")
    target = f"backend._target_={__name__}.{backend.__name__}"
    words = [f"backend={backend.name}", target, f"+backend.home='{home}'", *settings]
    status = main(["doctor", "task=gemm", "task.m=16", "task.n=16", "task.k=16", *words])
    _, block, after = capfd.readouterr().out.split("```\n")
    assert after == ""
    return status, block.splitlines()


def test_a_failure_is_in_the_block_with_its_message(capfd, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_FULL_ROUNDS", 0)
    kernels = {"good.py": "", "bad.py": "def run(a, b): return plain(a, b)[:, ::-1]"}
    status, block = doctor(capfd, tmp_path, MovedCpu, kernels)
    assert status == 1
    labels = {line.partition(":")[0] for line in block}
    assert labels > {"device", "backend", "system", "versions", "contained", "float32", "noise"}
    failed, passed, total = block[-3:]
    assert failed.startswith("FAIL: gemm/bad.py in float32: wrong: gemm m=16 n=16 k=16 float32")
    assert passed.startswith("pass: gemm/good.py: float32 (untuned, about ")
    assert total == "1 of 1 known kernels got the right verdict; 1 cannot run here"


@pytest.mark.slow
@pytest.mark.emulator
def test_a_specialised_kernel_is_run_where_it_serves(capfd, tmp_path):
    special = """
def supports(case, params):
    return case.layout == "linear" and case.m == 1 and case.dtype == "float16"
def run(a, b, *, layout):
    return plain(a, b.T)
"""
    status, block = doctor(capfd, tmp_path, MovedMetal, {"special.py": special})
    assert status == 0
    assert block[-2:] == [
        "pass: gemm/special.py: float16, bfloat16 not served here, float32 not served here",
        "2 of 2 known kernels got the right verdict",
    ]
    assert any(line.startswith("versions:") and "; mlx " in line for line in block)


@pytest.mark.slow
@pytest.mark.metal
def test_every_shipped_metal_kernel_of_a_task_is_run(tmp_path):
    done = cli("doctor", "backend=metal_mlx", "task=rmsnorm", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    shipped = list((MetalMlx().folder / "kernels/rmsnorm").glob("*.py"))
    assert done.stdout.count("\npass: rmsnorm/") == len(shipped) > 0
    assert "not served" not in done.stdout
