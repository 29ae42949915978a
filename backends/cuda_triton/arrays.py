"""torch tensors, as the engine uses them."""

import os
from collections.abc import Sequence

import array_api_compat.torch
import torch

from autoresearch.backend import Layout

from . import driver

# Not psutil: exports copy this file, and do not depend on it.
_MOST_PINNED = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8


class TorchArrays:
    xp = array_api_compat.torch

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self._pinned: torch.Tensor | None = None

    def raw(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device_type)

    def typed(self, raw: torch.Tensor, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return tensor_over(raw, getattr(torch, dtype), shape, ())

    def host(self, memory: memoryview) -> torch.Tensor:
        shared = torch.frombuffer(memory, dtype=torch.uint8)
        if self.device_type == "cuda":
            # Pinned memory moves several times faster. Where pinning fails, copies still work.
            self.wait()
            if self._pinned is not None:
                driver.unpin(self._pinned.data_ptr())
            pinned = shared.nbytes <= _MOST_PINNED and driver.pin(shared.data_ptr(), shared.nbytes)
            self._pinned = shared if pinned else None
        return shared

    def normal(self, count: int, seed: int) -> torch.Tensor:
        generator = torch.Generator(self.device_type).manual_seed(seed)
        return torch.randn(count, generator=generator, device=self.device_type)

    def layout(self, value: object) -> Layout | None:
        if type(value) is not torch.Tensor or value.device.type != self.device_type:
            return None
        return Layout(tuple(value.shape), str(value.dtype).removeprefix("torch."), value.data_ptr())

    def wait(self) -> None:
        if self.device_type == "cuda":
            torch.cuda.synchronize()


def tensor_over(
    raw: torch.Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    """A tensor with a storage of its own over `raw`, so that it looks like any other."""
    start = raw.storage_offset()
    storage = raw.untyped_storage()[start : start + raw.numel()]
    return torch.empty(0, dtype=dtype, device=raw.device).set_(storage, 0, shape, strides)
