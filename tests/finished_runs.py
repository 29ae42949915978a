"""Folders as searches leave them, with made-up figures, for the export command to read."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass

import pytest

from autoresearch.backend import Device
from autoresearch.backends.cuda_triton.backend import ARCHITECTURES
from autoresearch.cli.main import main
from autoresearch.kernel import Kernel
from autoresearch.search.delivery import file_names
from autoresearch.store.conditions import Conditions
from autoresearch.store.folder import RunFolder
from autoresearch.task import Task
from autoresearch.trial import Findings, Measurement, Speedup, Status, Trial, Verdict

H100 = Device("H100", True, 1 << 36, ["float32"], ARCHITECTURES["sm90"], {})
HOST = Device("a host", True, 1 << 32, ["float32"], {"vector_bytes": 32}, {"numpy": "2.0.1"})
MAC_TRAITS = {"generation": 13, "threadgroup_memory": 32768, "max_threads": 1024}
EMULATED = Device("no GPU (Metal emulator)", False, 1 << 32, [], MAC_TRAITS, {})


@dataclass
class Won:
    workload: Task
    kernel: Kernel
    ratio: float | None = None
    """Its speedup over the 20 µs of `rival`."""
    rival: str = ""
    lost: bool = False


def finished_run(path, backend, device, *winners):
    path.mkdir(parents=True)
    folder, workloads = RunFolder(path), []
    folder.begin(device.name, [], "")
    folder.keep_conditions(Conditions(device))
    for name, content in winners[0].workload.files.items():
        folder.write(name, content)
    files = file_names([won.workload for won in winners], apart=False)
    for number, won in enumerate(winners, start=1):
        workload, kernel, measured = won.workload, won.kernel, None
        folder.keep_source(kernel.source)
        origin = {"kernel": kernel.name, "source_hash": kernel.hash, "params": kernel.defaults}
        place = {"number": number, "workload": workload.label, "elapsed_s": 0}
        folder.trials.append(Trial(Status.OK, **origin, **place))
        if won.ratio:
            speedup = Speedup(won.ratio, won.ratio - 0.01, won.ratio + 0.01)
            measured = Measurement(20 / won.ratio, won.rival, 20, speedup, 9, 0.5, 0.5)
        findings = Findings([], None, None, measurement=measured)
        folder.verdicts.append(Verdict(number, "kept", 0, findings=findings))
        described = {name: getattr(workload, name) for name in ("sizes", "dtype", "options")}
        runs = "framework" if won.lost else "kernel"
        best = {"trial": number, "file": files[workload], "runs": runs}
        workloads.append({"task": workload.name, "best": best} | described)
    summary = workloads[0] | {"backend": backend, "workloads": workloads}
    folder.write("summary.json", json.dumps(summary).encode())
    return path


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def export(*words):
    with (
        contextlib.redirect_stdout(output := io.StringIO()),
        contextlib.redirect_stderr(output),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("signal.signal", lambda *_: None)
        return main(["export", *words]), output.getvalue()


def installed(project, site):
    pip = "-m pip install -q --no-deps --no-index --no-build-isolation --no-compile".split()
    subprocess.run([sys.executable, *pip, "--target", site, project], check=True)
    return site


def without_us(site, *words, **variables):
    """Python with `site` first on its path, where importing autoresearch fails."""
    site.mkdir(exist_ok=True)
    (site / "autoresearch.py").write_text("raise ImportError('an export may not need this')")
    variables |= {
        "PYTHONPATH": os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    }
    return subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=site,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


def exported(run, format="package", *words):
    status, said = export(f"run={run}", f"format={format}", *words)
    assert status == 0, said
    return run / "export" / format


def checks(out, site, *options):
    """Its own tests. Returns their outcomes, by name."""
    options = ["-m", "pytest", "-p", "no:cacheprovider", "-rA", out / "checks", *options]
    done = without_us(site, *options, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    found = re.findall(r"^(PASSED|FAILED|ERROR) .+?::(\S+)", done.stdout, re.M)
    assert found, done.stdout + done.stderr
    return {name: outcome for outcome, name in found}, done.stdout


def spoil(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
