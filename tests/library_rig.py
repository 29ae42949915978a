"""Searches and entries for the kernel library's tests, with a scripted judge."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from autoresearch import operation
from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.cli.main import main
from autoresearch.export.best import standalone
from autoresearch.kernel import Candidate, Kernel
from autoresearch.search.librarian import Librarian
from autoresearch.search.progress import Champion, Standing
from autoresearch.store.library import VARIABLE, Library
from autoresearch.tasks.softmax import Softmax

from . import scripted_judge
from .scripted_judge import kernel
from .support import ROOT, trials

STORED = ROOT / "tests/stored/library-1"
GAINS = (1, 1.1, 1.2, 1.3, 1.4)
X = np.ones((8, 16), np.float32)


def empty_library(monkeypatch, tmp_path):
    """The one shipped kernel has at best 1.4 times the baseline's speed."""
    monkeypatch.setenv(VARIABLE, str(tmp_path / "my library"))
    monkeypatch.setattr("autoresearch.export.best._helpers_names", lambda _: [])  # It is slow.
    monkeypatch.setattr(operation, "_device", lambda _: scripted_judge.Lab.device)
    ship(monkeypatch, kernel(1, gains=GAINS))
    return Library.chosen()


def ship(monkeypatch, source):
    monkeypatch.setattr("autoresearch.catalogue.shipped_kernels", lambda *_: [parsed(source)])


def parsed(source):
    return Kernel.parse("k.py", source)


def change_device(monkeypatch, **changes):
    device = dataclasses.replace(scripted_judge.Lab.device, **changes)
    monkeypatch.setattr(scripted_judge.Lab, "device", device)


def search(*words, rows=8):
    run = Path(f"run{len(list(Path().glob('run*')))}")
    usual = ["task=softmax", "backend=cpu_c", f"task.rows={rows}", "task.cols=16", f"run={run}"]
    assert main([*words, *usual]) == 0
    return run


def submit(source, *words, **keywords):
    Path("mine.py").write_text(source)
    return search("submit", "kernel=mine.py", *words, **keywords)


def plant(speed, rows=8):
    """What a submission would leave, without the cost of a command."""
    lab, workload = scripted_judge.Lab(CpuC()), Softmax(rows=rows, cols=16, dtype="float32")
    candidate = Candidate(parsed(kernel(speed)), {"gain": 1})
    exported = standalone(candidate, workload, lab.backend, lab.device).kernel
    with scripted_judge.Examiner(lab, {}).full(candidate, workload) as examination:
        findings = examination.measured(sustained=True)
    champion = Champion(SimpleNamespace(kernel="planted"), candidate, exported, findings)
    librarian = Librarian(Library.chosen(), lab.backend, lab.device, Path("earlier"), pytest.fail)
    librarian.keep(Standing(workload, SimpleNamespace(kept=[]), champion=champion))


def speeds(run):
    return [trial["speedup"] for trial in trials(run)]


def held(library):
    return {entry.sizes["rows"]: entry.measurement.speedup.ratio for entry in library.entries()}


def runs_kernel(loaded, x=X):
    """A scripted kernel returns nothing."""
    if (result := loaded(x)) is not None:
        np.testing.assert_allclose(result, 1 / x.shape[-1])
    return result is None
