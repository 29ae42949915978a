"""Stopping a run by any means, and going on with it."""

import contextlib
import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from autoresearch.cli.main import main

from .support import (
    ROOT,
    SMALL_GEMM,
    cli,
    command,
    environment,
    is_running,
    summary,
    trials,
    wait_until,
)

STORED = ROOT / "tests/stored/format-1"


def lines(folder):
    path = folder / "trials.jsonl"
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


@contextlib.contextmanager
def started(*words, cwd, **variables):
    options = {"stdout": subprocess.PIPE, "text": True, "env": environment(**variables)}
    # A background shell ignores Ctrl-C, and children inherit that unless it is handled here.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with psutil.Popen(command(*words), cwd=cwd, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def test_no_finished_trial_is_lost_or_repeated(tmp_path):
    run, kept = tmp_path / "r", []
    for stop in (signal.SIGINT, signal.SIGKILL):
        with started(*SMALL_GEMM, "run=r", cwd=tmp_path) as process:
            wait_until(lambda kept=kept: len(lines(run)) >= len(kept) + 2)
            if stop == signal.SIGINT:
                busy = cli("run=r", cwd=tmp_path)
                assert (busy.returncode, "is in use" in busy.stderr) == (2, True)
            process.send_signal(stop)
            output = process.communicate()[0]
        assert lines(run)[: len(kept)] == kept
        kept = lines(run)
        if stop == signal.SIGINT:
            assert "To go on: python -m autoresearch run=r" in output
            assert summary(run)["trials"] == len(kept)
    with (run / "trials.jsonl").open("ab") as journal:
        journal.write(b'{"status":"ok","mess')
    run = run.rename(tmp_path / "moved")
    done = cli("run=moved", f"budget.trials={len(kept) + 2}", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert lines(run)[: len(kept)] == kept
    assert [trial["number"] for trial in trials(run)] == list(range(1, len(kept) + 3))
    assert len({json.dumps(trial["params"]) for trial in trials(run)}) == len(kept) + 2
    assert summary(run)["sizes"] == {"m": 96, "n": 80, "k": 64}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands a daemon back to the keeper")
def test_nothing_outlives_a_killed_parent(tmp_path):
    (tmp_path / "k.py").write_text('''
from autoresearch.backends.cpu_c import c_function
SOURCE = """
#include <unistd.h>
void escape(void) { if (!fork()) { setsid(); if (fork()) _exit(0); } sleep(100); }
"""
def run(a, b):
    c_function(SOURCE, "escape")()
''')
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with started(*SMALL_GEMM, "start=k.py", cwd=tmp_path, TMPDIR=str(scratch)) as process:

        def has_daemon():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                family = set(process.children(recursive=True)) - set(process.children())
                sessions = {keeper.pid for keeper in process.children()}
                return any(os.getsid(member.pid) not in sessions for member in family)

        wait_until(has_daemon)
        family = process.children(recursive=True)
        process.kill()
    wait_until(lambda: not any(map(is_running, family)), seconds=10)
    assert not list(scratch.iterdir())


def test_a_full_disk_stops_the_run_cleanly(tmp_path, monkeypatch, capfd):
    run, sync = tmp_path / "r", os.fsync

    def full(descriptor):
        if len(lines(run)) > 2:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - 9)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert main([*SMALL_GEMM, "budget.trials=4", f"run={run}"]) == 2
    (error,) = capfd.readouterr().err.splitlines()
    assert error.startswith("error: the disk is full")
    assert error.endswith(f"go on with run={run}")
    assert main([f"run={run}"]) == 0
    assert [trial["status"] for trial in trials(run)] == ["ok"] * 4


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("task=gemm", "is a run of task=rmsnorm, not gemm"),
        ("backend=cuda_triton", "is a run of backend=cpu_c, not cuda_triton"),
        ("task.rows=9", "was run with task.rows=32"),
        ("seed=3", "was run with seed=0"),
        ("judge.deterministic=true", "was run with judge.deterministic=False"),
        (f"start={ROOT}/backends/cpu_c/kernels/gemm/packed.py", "did not start from this"),
        ("-m task=rmsnorm", "is a single run"),
        ("task.dtype=fp32", "was run on Another Processor, and this is"),
    ],
)
def test_another_run_is_refused_and_left_as_it_was(stored, words, message, capfd):
    before = {path: path.read_bytes() for path in stored.rglob("*.*")}
    assert main([f"run={stored}", *words.split()]) == 2
    assert message in capfd.readouterr().err
    assert {path: path.read_bytes() for path in before} == before


def test_a_newer_format_is_refused(stored, capfd):
    (stored / "run.json").write_text('{"format": 2}')
    assert main([f"run={stored}"]) == 2
    assert "newer autoresearch" in capfd.readouterr().err


def test_a_run_stored_in_format_1_opens_whole(stored, cpu_examiner):
    identity = stored / "run.json"
    device = cpu_examiner.lab.device.name
    identity.write_text(identity.read_text().replace("Another Processor", device))
    assert main([f"run={stored}", "budget.trials=3"]) == 0
    assert lines(stored)[:2] == lines(STORED)
    assert summary(stored)["trials"] == 3


@pytest.mark.slow
def test_a_broken_machine_does_not_cost_the_winner(tmp_path):
    assert cli(*SMALL_GEMM, "budget.trials=1", "run=r", cwd=tmp_path).returncode == 0
    best = (tmp_path / "r/best.py").read_text()
    broken = tmp_path / "cc"
    broken.write_text('#!/bin/sh\ncase "$*" in *-DROWS*) exit 1;; esac\nexec cc "$@"\n')
    broken.chmod(0o755)
    assert cli("run=r", cwd=tmp_path, CC=str(broken)).returncode == 1
    assert (tmp_path / "r/rejected_best.py").read_text() == best
    assert cli("run=r", cwd=tmp_path).returncode == 0
    assert summary(tmp_path / "r")["best"]["trial"] == 1
