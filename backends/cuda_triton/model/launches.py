"""Reads from a Chrome trace how long the card worked for each named range of the host's."""

import bisect
import collections
import json
from pathlib import Path

_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_CALLS = ("cuda_runtime", "cuda_driver")


def device_times(trace: Path) -> dict[str, float]:
    """Microseconds, of the launches that were made within each `record_function`, by its name.

    A launch is found by the number that CUPTI gives to both the call and the work.
    """
    events = json.loads(trace.read_bytes().decode(errors="replace"), strict=False)["traceEvents"]
    work: dict[int, float] = collections.defaultdict(float)
    for event in events:
        if event.get("cat") in _WORK:
            work[event["args"]["correlation"]] += event["dur"]
    starts, sums = [], [0.0]
    for call in sorted((e for e in events if e.get("cat") in _CALLS), key=lambda e: e["ts"]):
        starts.append(call["ts"])
        sums.append(sums[-1] + work.pop(call["args"].get("correlation"), 0.0))
    times: dict[str, float] = collections.defaultdict(float)
    for event in events:
        if event.get("cat") == "user_annotation":
            ends = event["ts"], event["ts"] + event["dur"]
            first, last = (bisect.bisect_left(starts, each) for each in ends)
            times[event["name"]] += sums[last] - sums[first]
    return times
