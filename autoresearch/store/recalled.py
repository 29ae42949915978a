"""What a run took from the kernel library. The run keeps it, so that a resume needs no library."""

from dataclasses import dataclass

from autoresearch.trial import Params


@dataclass(frozen=True)
class Recalled:
    workload: str
    name: str
    source_hash: str
    params: Params
    origin: str
    """The label of the workload that it won at."""
    leads: bool
    """Whether it is the earlier best at this very workload, and so is judged before all else."""
