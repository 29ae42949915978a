"""A sweep and a custom task's run, as their first formats stored them."""

import shutil
from pathlib import Path

import pytest

from autoresearch.cli.main import main
from autoresearch.store.sweep import read_sweep, stored_command

from .support import ROOT, cli, summary, trials

STORED = ROOT / "tests/stored"


@pytest.mark.usefixtures("scripted_search")
def test_a_stored_sweep_keeps_its_jobs(capfd):
    """It was run with other defaults than today's."""
    folder = shutil.copytree(STORED / "sweep-1", Path("sweep-1"))
    before = read_sweep(folder).jobs
    assert main(list(stored_command(folder))) == 0
    assert read_sweep(folder).jobs == before
    assert "0.535× (0.424 to 0.675 over 2 seeds)" in " ".join(capfd.readouterr().out.split())


@pytest.mark.usefixtures("scripted_search")
def test_a_stored_custom_run_is_read_without_its_file(capfd):
    shutil.copytree(STORED / "custom-1", "run")
    assert main(["brief", "run=run"]) == 0
    assert "x_0=8 x_1=200" in capfd.readouterr().out
    assert main(["report", "run=run"]) == 0
    assert "gated_norm_triton.py" in Path("run/report.html").read_text()


@pytest.mark.slow
@pytest.mark.no_gpu
def test_a_stored_custom_run_goes_on(tmp_path):
    run = shutil.copytree(STORED / "custom-1", tmp_path / "run")
    done = cli("run=run", "budget.trials=2", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert trials(run)[:1] == trials(STORED / "custom-1")
    assert summary(run)["trials"] == 2
