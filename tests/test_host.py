"""A Mac is kept awake for a run, and what would slow it is warned of."""

import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from autoresearch.judge import host

from .support import environment, is_running, wait_until


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("plugged", "settings", "translated", "expected"),
    [
        (True, " lowpowermode 0", 0, []),
        (None, " powermode 2", 0, []),
        (False, " lowpowermode 0", 0, ["on battery"]),
        (True, " sleep 1\n lowpowermode         1", 0, ["Low Power Mode"]),
        (False, " powermode 1", 1, ["on battery", "Low Power Mode", "Rosetta"]),
    ],
)
def test_what_slows_a_laptop_is_warned_of(macos, tmp_path, plugged, settings, translated, expected):
    macos.setattr(psutil, "sensors_battery", lambda: SimpleNamespace(power_plugged=plugged))
    macos.setattr(host, "_PMSET", program(tmp_path / "pmset", f"echo '{settings}'"))
    macos.setattr(host, "_SYSCTL", program(tmp_path / "sysctl", f"echo {translated}"))
    found = host.slowdowns()
    assert len(found) == len(expected)
    assert all(map(str.__contains__, found, expected))


def test_a_mac_without_its_programs_gets_a_warning_and_runs(macos):
    for name in ("_CAFFEINATE", "_PMSET", "_SYSCTL"):
        macos.setattr(host, name, "/nowhere")
    macos.setattr(psutil, "sensors_battery", lambda: None)
    with host.awake() as warnings:
        assert ["may sleep" in line for line in warnings + host.slowdowns()] == [True]


@pytest.mark.parametrize("killed", [False, True])
def test_sleep_is_held_off_no_longer_than_the_run(tmp_path, killed):
    waits = '[ "$1 $2" = "-i -w" ] && while kill -0 "$3"; do sleep 0.05; done'
    real = sys.platform == "darwin"
    caffeinate = host._CAFFEINATE if real else program(tmp_path / "caffeinate", waits)
    script = (
        "import sys; from autoresearch.judge import host\n"
        f"sys.platform, host._CAFFEINATE = 'darwin', {caffeinate!r}\n"
        "with host.awake(): input('awake\\n')\n"
        "input('done\\n')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=environment(), **pipes) as run:
        assert run.stdout.readline() == "awake\n"
        (holder,) = psutil.Process(run.pid).children()
        wait_until(lambda: holder.cmdline()[-3:] == ["-i", "-w", str(run.pid)], seconds=10)
        if killed:
            run.kill()
            run.wait()
        else:
            print(file=run.stdin, flush=True)
            assert run.stdout.readline() == "done\n"
        wait_until(lambda: not is_running(holder), seconds=10)
        run.kill()
