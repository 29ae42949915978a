"""Sweeps through joblib and submitit, in processes of their own, on fake cards."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from types import SimpleNamespace

import psutil
import pytest

from autoresearch.cli import submitit_jobs
from autoresearch.store.sweep import read_sweep

from . import fake_cards
from .scripted_judge import kernel
from .support import command, environment, records, wait_until

pytestmark = pytest.mark.skipif(
    not (sys.platform == "linux" and find_spec("joblib") and find_spec("submitit")),
    reason="needs Linux, and the launchers' extras",
)
slow = pytest.mark.slow
BACKEND = "defaults: [cpu_c, _self_]\n_target_: tests.fake_cards.Carded\n"


class Machine:
    def __init__(self, folder):
        self.folder = folder
        (folder / "k.py").write_text(kernel(2))
        (folder / "conf/backend").mkdir(parents=True)
        (folder / "conf/backend/carded.yaml").write_text(BACKEND)
        fake_cards.build_driver(folder)
        self._variables = {"LD_LIBRARY_PATH": str(folder), "FAKE_CARDS": "abc"}
        self.started = []

    def sweep(self, launcher, *rows, ctrl_c=signal.SIG_DFL, **extra):
        """On cards c and a. Each job waits, with its card, until it is released."""
        for count in rows:
            (self.folder / f"hold-{count}").touch()
        line = [
            "-m",
            "task=rmsnorm",
            "backend=carded",
            "--config-dir",
            "conf",
            "start=k.py",
            "run=s",
        ]
        line += [f"task.rows={','.join(map(str, rows))}", f"hydra/launcher={launcher}"]
        variables = environment(**self._variables, CUDA_VISIBLE_DEVICES="2,0", **extra)
        options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, ctrl_c)
        self.started.append(psutil.Popen(command(*line), cwd=self.folder, env=variables, **options))
        return self.started[-1]

    def release(self):
        for path in self.folder.glob("hold-*"):
            path.unlink()

    def events(self):
        log = self.folder / "cards.jsonl"
        return records(log) if log.exists() else []

    def starts(self, count):
        """Waits for that many, and gives each one's rows and process."""
        wait_until(lambda: sum(event == "start" for event, *_ in self.events()) >= count)
        return [(rows, pid) for event, _, rows, pid in self.events() if event == "start"]

    def states(self):
        return [str(job.state) for job in read_sweep(self.folder / "s").jobs]


@pytest.fixture
def machine(tmp_path):
    yield (made := Machine(tmp_path))
    for process in made.started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.stdout.close()
        process.wait()


@pytest.mark.parametrize("launcher", ["joblib", pytest.param("submitit_local", marks=slow)])
def test_jobs_spread_over_the_visible_cards_and_never_share_one(machine, launcher):
    sweep = machine.sweep(launcher, 0, 1, 2, 3)
    machine.starts(2)
    if launcher == "submitit_local":  # It starts them all.
        logs = machine.folder.glob
        wait_until(lambda: any("waiting for" in log.read_text() for log in logs("s/*/job.log")))
    page = machine.folder / "s/report.html"
    wait_until(lambda: page.exists() and "jobs to finish" in page.read_text())
    machine.release()
    assert "3 of 4 jobs done" in sweep.communicate()[0]
    assert sweep.returncode == 1
    assert {cards[0] for _, cards, *_ in machine.events()[:2]} == {"a", "c"}
    for card in "ac":
        events = [event for event, cards, *_ in machine.events() if cards == [card]]
        assert events == ["start", "end"] * (len(events) // 2)
    jobs = read_sweep(machine.folder / "s").jobs
    assert [job.objective for job in jobs] == [None, 2, 2, 2]
    assert {job.device for job in jobs[1:]} == set(map(fake_cards.name_of, "ac"))


@slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_job_that_is_killed_fails_alone(machine, launcher):
    sweep = machine.sweep(launcher, fake_cards.KILLED, 1, 2)
    machine.starts(2)
    machine.release()
    assert sweep.wait() == 1
    assert machine.states() == ["failed", "done", "done"]


@slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_the_sweep_stops_its_jobs_and_the_same_command_goes_on(machine, launcher, stop):
    # What is stopped with `kill` was often started by a script's `&`, and so ignores Ctrl-C.
    ctrl_c = signal.SIG_DFL if stop == signal.SIGINT else signal.SIG_IGN
    sweep = machine.sweep(launcher, 1, 2, ctrl_c=ctrl_c)
    workers = [psutil.Process(pid) for _, pid in machine.starts(2)]
    (os.killpg if stop == signal.SIGINT else os.kill)(sweep.pid, stop)  # Ctrl-C reaches them all.
    assert sweep.wait() == 130
    assert not psutil.wait_procs(workers, timeout=60)[1]
    assert machine.states() == ["interrupted"] * 2
    sweep = machine.sweep(launcher, 1, 2)
    machine.release()
    assert sweep.wait() == 0
    assert machine.states() == ["done"] * 2


@slow
def test_a_job_that_outlives_its_sweep_is_waited_for_and_not_run_twice(machine):
    sweep = machine.sweep("submitit_local", 1)
    machine.starts(1)
    sweep.kill()
    sweep = machine.sweep("submitit_local", 1)
    assert "running on" in sweep.stdout.readline()
    machine.release()
    assert sweep.wait() == 0
    assert len(machine.starts(1)) == 1


@slow
def test_a_preempted_job_is_queued_again(machine):
    sweep = machine.sweep("submitit_local", 1)
    ((_, pid),) = machine.starts(1)
    os.kill(pid, signal.SIGUSR2)
    assert machine.starts(2)[1][1] != pid
    machine.release()
    assert sweep.wait() == 0
    assert machine.states() == ["done"]


@slow
def test_slurms_sigterm_stops_a_job_and_leaves_its_fate_to_the_queue(machine):
    sweep = machine.sweep("submitit_local", 1, SLURM_JOB_ID="1")
    ((_, pid),) = machine.starts(1)
    os.kill(pid, signal.SIGTERM)
    wait_until(lambda: machine.states() == ["interrupted"])
    os.kill(pid, signal.SIGTERM)
    time.sleep(2)
    assert not list(machine.folder.glob("s/.submitit/*/*result.pkl"))
    os.kill(pid, signal.SIGUSR2)
    machine.starts(2)
    machine.release()
    assert sweep.wait() == 0
    assert machine.states() == ["done"]


@pytest.mark.parametrize(
    ("squeue", "waits"),
    [
        ("echo 7_0 PD", True),
        ("echo Unable to contact slurm controller >&2; exit 1", True),
        ("true", False),
        ("echo Invalid job id specified >&2; exit 1", False),
    ],
)
def test_a_job_that_has_left_slurms_queue_is_not_waited_for(tmp_path, monkeypatch, squeue, waits):
    from submitit import SlurmJob

    (tmp_path / "squeue").write_text(f"#!/bin/sh\n{squeue}\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    clock, polls = itertools.count(step=100), iter([False] * 5 + [True])
    fast = SimpleNamespace(monotonic=lambda: next(clock), sleep=lambda _: None)
    monkeypatch.setattr(submitit_jobs, "time", fast)
    job = SlurmJob(tmp_path, "7_0")
    job.done, job.exception, job.results = lambda: next(polls), lambda: None, lambda: ["its result"]
    assert (submitit_jobs.Submitted(job).results() == ["its result"]) == waits
