"""All that differs between a Mac and the emulator. The rest of the backend is the same on both."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from autoresearch.trial import Status


@dataclass(frozen=True)
class Gpu:
    metal_kernel: Callable[..., Any]
    memory_bytes: int
    """What a run may plan with."""
    build_only: Callable[..., Any] | None = None
    """A `metal_kernel` that compiles and does not run. Apple's compiles only at a launch."""
    clock: Callable[[], float] | None = time.perf_counter
    """None where time says nothing of speed."""
    checks_memory: bool = False
    """Whether a launch itself notices a bad access, and leaves NaN where it does not write."""
    errors: Mapping[type[BaseException], Status] = field(default_factory=dict)
    """Those that it raises beyond MLX's."""
