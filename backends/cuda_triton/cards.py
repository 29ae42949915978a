"""The cards, or MIG instances, that CUDA_VISIBLE_DEVICES leaves to this process.

They go by UUID, since Slurm and containers renumber them, and NVML's order is not CUDA's.
"""

import os

from autoresearch.backend import Slot

from . import driver, occupancy

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible() -> list[Slot]:
    """The driver reads the variable, but shows a process only one of a card's MIG instances."""
    shown = driver.nvidia_cards()
    instances = occupancy.mig_instances() if shown else {}
    allowed = list(instances)
    if _VISIBLE in os.environ:
        entries = [entry.strip() for entry in os.environ[_VISIBLE].split(",")]
        allowed = [name for e in entries if e for name in instances if name.startswith(e)]
    models = {name: instances[name] for name in allowed} or {
        f"MIG-{uuid}" if f"MIG-{uuid}" in instances else f"GPU-{uuid}": model
        for uuid, model in shown.items()
    }
    return [Slot(name, model, {_VISIBLE: name}) for name, model in models.items()]
