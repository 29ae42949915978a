"""What launches did, for tests of how a kernel is built."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counts:
    """Accesses are counted as the source writes them, before any optimisation."""

    launches: int = 0
    bytes_loaded: Counter[str] = field(default_factory=Counter)
    """By the name of the input or output."""
    bytes_stored: Counter[str] = field(default_factory=Counter)
    loads: Counter[str] = field(default_factory=Counter)
    """Load instructions, one for each thread that runs one. A vector is one load."""
    matrix_multiplies: int = 0
    """This and the next three count once for a whole simdgroup."""
    matrix_loads: int = 0
    simd_collectives: int = 0
    simdgroup_barriers: int = 0
    barriers: int = 0
    """Threadgroup barriers, once for a whole threadgroup."""
    threadgroup_bytes: int = 0
    """The most that any one kernel declared."""
