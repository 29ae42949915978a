"""Asks the driver's management library about the cards: their parts, and who is using them."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

_BUSY_PERCENT = 25
_ADVICE = "times may be too long, and intervals wide"


def busy_warning() -> str | None:
    for nvml, card in _card():
        with contextlib.suppress(nvml.NVMLError):
            if (percent := nvml.nvmlDeviceGetUtilizationRates(card).gpu) >= _BUSY_PERCENT:
                return f"the card was already {percent}% busy at the start: {_ADVICE}"
    return None


def other_processes(own: int) -> str | None:
    # Counted and not matched, since in a container the driver's process ids are not ours.
    for nvml, card in _card():
        with contextlib.suppress(nvml.NVMLError):
            if len(nvml.nvmlDeviceGetComputeRunningProcesses(card)) > own:
                return f"another process is using the card: {_ADVICE}"
    return None


def has_processes(uuid: str) -> bool:
    for nvml, card in _card(uuid):
        with contextlib.suppress(nvml.NVMLError):
            return bool(nvml.nvmlDeviceGetComputeRunningProcesses(card))
    return False


def mig_instances() -> dict[str, str]:
    """The model of each, by UUID."""
    found: dict[str, str] = {}
    for nvml in _library():
        with contextlib.suppress(nvml.NVMLError):
            for index in range(nvml.nvmlDeviceGetCount()):
                found |= dict(_instances(nvml, index))
    return found


def _instances(nvml: Any, index: int) -> Iterator[tuple[str, str]]:
    with contextlib.suppress(nvml.NVMLError):  # Most cards have no MIG, and some are not ours.
        card = nvml.nvmlDeviceGetHandleByIndex(index)
        for place in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with contextlib.suppress(nvml.NVMLError):  # A place may be empty.
                instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, place)
                yield nvml.nvmlDeviceGetUUID(instance), nvml.nvmlDeviceGetName(instance)


def _card(name: str | None = None) -> Iterator[tuple[Any, Any]]:
    """The library and that card, or else the first visible one, if both are there."""
    name = name or os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    for nvml in _library():
        try:
            if name.isdigit():
                card = nvml.nvmlDeviceGetHandleByIndex(int(name))
            else:
                card = nvml.nvmlDeviceGetHandleByUUID(name)
        except nvml.NVMLError:
            return
        yield nvml, card


def _library() -> Iterator[Any]:
    try:
        import pynvml
    except ImportError:
        return
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return
    yield pynvml
