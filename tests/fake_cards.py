"""A machine with several NVIDIA cards: a mock of NVML and of the driver's listing, and a backend.

FAKE_CARDS names the cards in NVML's order, a letter each; FAKE_ORDER is CUDA's, if it differs.
Card `f` is of another model, and card `e` is cut into the MIG instances 1, 2 and 3. Another program
is on those in FAKE_BUSY.
"""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.report import chart
from autoresearch.search import session

from . import scripted_judge

_DRIVER = r"""
#include <stdlib.h>
#include <string.h>
static char shown[64];
int cuInit(int flags) {
    const char *order = getenv("FAKE_ORDER") ? getenv("FAKE_ORDER") : getenv("FAKE_CARDS");
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    memset(shown, 0, sizeof shown);
    if (!entry) strcpy(shown, order);
    for (int n = 0; entry && *entry; entry = strchr(entry, ',') ? strchr(entry, ',') + 1 : 0) {
        if (*entry >= '0' && *entry - '0' < (int)strlen(order)) shown[n++] = order[*entry - '0'];
        else if (!strncmp(entry, "MIG-", 4) || (*entry == 'G' && strchr(order, entry[4])))
            shown[n++] = entry[4];
        else break;
    }
    char *part = strpbrk(shown, "e123");
    if (part) { shown[0] = *part == 'e' ? '1' : *part; shown[1] = 0; }
    return 0;
}
int cuDeviceGetCount(int *count) { *count = strlen(shown); return 0; }
int cuDeviceGet(int *card, int ordinal) { *card = shown[ordinal]; return 0; }
int cuDeviceGetName(char *name, int size, int card) {
    strncpy(name, card == 'f' ? "other" : "scripted", size);
    return 0;
}
int cuDeviceGetUuid_v2(char *bytes, int card) {
    memset(bytes, 17 * strtol((char[]){card, 0}, 0, 16), 16);
    return 0;
}
"""


def build_driver(folder):
    path = folder / "libcuda.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=_DRIVER.encode(), check=True
    )
    return str(path)


def name_of(letter):
    return f"{'MIG' if letter.isdigit() else 'GPU'}-{uuid.UUID(32 * letter)}"


class NVMLError(Exception):
    pass


def _instances(card):
    if card != "e":
        raise NVMLError
    return 7


def _instance(card, place):
    if place not in (0, 2, 3):
        raise NVMLError
    return str(max(place, 1))


NVML = SimpleNamespace(
    NVMLError=NVMLError,
    nvmlInit=lambda: None,
    nvmlDeviceGetCount=lambda: len(os.environ["FAKE_CARDS"]),
    nvmlDeviceGetHandleByIndex=lambda index: os.environ["FAKE_CARDS"][index],
    nvmlDeviceGetHandleByUUID=lambda name: name[4],
    nvmlDeviceGetMaxMigDeviceCount=_instances,
    nvmlDeviceGetMigDeviceHandleByIndex=_instance,
    nvmlDeviceGetUUID=name_of,
    nvmlDeviceGetName=lambda card: "scripted",
    nvmlDeviceGetComputeRunningProcesses=lambda c: [1] * (c in os.environ.get("FAKE_BUSY", "")),
)


class WatchedLab(scripted_judge.Lab):
    """Logs which card its workers would get, and when. The seed may tell it to misbehave."""

    def __init__(self, backend, settings, compilers, workloads):
        super().__init__(backend)
        self.rows = workloads[0].sizes["rows"]

    def __enter__(self):
        self._log("start")
        if self.rows == KILLED:
            os.kill(os.getpid(), signal.SIGKILL)
        while os.path.exists(f"hold-{self.rows}"):
            time.sleep(0.02)
        return self

    def __exit__(self, *_):
        self._log("end")

    def _log(self, event):
        cards = CudaTriton().slots()
        entry = [event, [card.name[4] for card in cards], self.rows, os.getpid()]
        with Path("cards.jsonl").open("a") as log:
            log.write(json.dumps(entry) + "\n")


KILLED = 13
"""A job with this many rows dies outright. One with N waits while the file hold-N exists."""


@dataclass(frozen=True)
class Carded(CpuC):
    """Searches with the scripted judge, on those cards. It takes over the process that makes it."""

    folder = CpuC().folder

    def __post_init__(self):
        sys.modules["pynvml"] = NVML
        session.Lab, session.Examiner = WatchedLab, scripted_judge.Examiner
        chart.progress_chart = lambda *_: b""

    def slots(self):
        return CudaTriton().slots()

    def is_busy(self, slot):
        return CudaTriton().is_busy(slot)
