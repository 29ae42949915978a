"""Asks the driver's management library whether anything else is using the card."""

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


def _card() -> Iterator[tuple[Any, Any]]:
    """The library and the first visible card, if both are there."""
    try:
        import pynvml
    except ImportError:
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    try:
        pynvml.nvmlInit()
        if visible.isdigit():
            card = pynvml.nvmlDeviceGetHandleByIndex(int(visible))
        else:
            card = pynvml.nvmlDeviceGetHandleByUUID(visible)
    except pynvml.NVMLError:
        return
    yield pynvml, card
