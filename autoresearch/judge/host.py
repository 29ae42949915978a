"""What a laptop does to a run: it sleeps, and it slows down to save power."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator

import psutil

_CAFFEINATE, _PMSET, _SYSCTL = "/usr/bin/caffeinate", "/usr/bin/pmset", "/usr/sbin/sysctl"


@contextlib.contextmanager
def awake() -> Iterator[list[str]]:
    """Holds off idle sleep on a Mac, and gives a warning if it cannot."""
    with contextlib.ExitStack() as stack:
        warnings: list[str] = []
        if sys.platform == "darwin":
            try:
                # With -w it ends when we do, even by `kill -9`.
                holder = subprocess.Popen(
                    [_CAFFEINATE, "-i", "-w", str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
            except OSError as error:
                warnings.append(f"this Mac may sleep during the run: caffeinate: {error.strerror}")
            else:
                stack.callback(holder.wait)
                stack.callback(holder.kill)
        yield warnings


def slowdowns() -> list[str]:
    """Warnings of whatever keeps this machine under its real speed."""
    warnings = []
    with contextlib.suppress(OSError, AttributeError, ValueError, RuntimeError):
        if (battery := psutil.sensors_battery()) and battery.power_plugged is False:
            warnings.append("on battery: times may be too long and may drift; plug the machine in")
    if sys.platform == "darwin":
        # Macs that also have a high-power mode call the setting `powermode`.
        if re.search(r"^\s*(low)?powermode\s+1\b", _output(_PMSET, "-g"), re.MULTILINE):
            warnings.append("Low Power Mode is on and slows the chip: turn it off under Battery")
        if _output(_SYSCTL, "-n", "sysctl.proc_translated").strip() == "1":
            warnings.append(
                "this is an x86 Python under Rosetta, which is slow and cannot use the GPU: "
                "install an arm64 Python"
            )
    return warnings


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, timeout=10, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")
