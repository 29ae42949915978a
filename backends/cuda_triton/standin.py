"""Makes a process with no card answer a kernel's questions as the named card would."""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner


class _HostForCard(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.to and len(args) > 1 and _names_card(args[1]):
            args = (args[0], "cpu", *args[2:])
        if _names_card(kwargs.get("device")):
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs)


def _names_card(device: object) -> bool:
    named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return named or isinstance(device, int)


def stop_redirecting() -> None:
    """From now on, a tensor that is asked for on the card is not made on the host."""
    if isinstance(mode := torch.overrides._get_current_function_mode(), _HostForCard):
        mode.__exit__(None, None, None)


class StandIn:
    """Also serves as Triton's driver."""

    def __init__(self) -> None:
        self.traits: dict[str, int] = {}
        self._gfx: str | None = None
        self.utils = SimpleNamespace(get_device_properties=self._triton_properties)
        patches: list[tuple[object, str, object]] = [
            (torch.cuda, "get_device_properties", self._torch_properties),
            (torch.cuda, "get_device_capability", lambda *_, **__: self._capability),
            (torch.cuda, "current_device", lambda: 0),
            (torch.cuda, "synchronize", lambda *_, **__: None),
            (torch.cuda, "is_current_stream_capturing", lambda: False),
            (torch.cuda, "device", lambda *_: contextlib.nullcontext()),
            (torch.Tensor, "is_cuda", property(lambda _: True)),  # Dynamo needs a descriptor.
            (torch.Tensor, "get_device", lambda _: 0),
            # With nothing to time, `triton.autotune` takes its first configuration.
            (Autotuner, "_bench", lambda *_, **__: [0.0, 0.0, 0.0]),
        ]
        for owner, name, value in patches:
            setattr(owner, name, value)
        _HostForCard().__enter__()
        triton.runtime.driver.set_active(self)

    def imitate(self, traits: dict[str, int], gfx: str | None) -> None:
        """`gfx` is the architecture of an AMD card, and None for one of NVIDIA's."""
        self.traits, self._gfx = traits, gfx
        torch.version.hip = (torch.version.hip or "7.0") if gfx else None

    def get_current_target(self) -> GPUTarget:
        if self._gfx:
            return GPUTarget("hip", self._gfx, self._warp_size)
        return GPUTarget("cuda", self.traits["capability"], 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_benchmarker(self) -> None:
        return None

    @property
    def _capability(self) -> tuple[int, int]:
        if self._gfx:  # As torch says it: gfx942 is 9.4.
            return int(self._gfx[3:-2]), int(self._gfx[-2], 16)
        return divmod(self.traits["capability"], 10)

    @property
    def _warp_size(self) -> int:
        return 64 if self._gfx and self._gfx.startswith("gfx9") else 32

    def _torch_properties(self, device: object = None) -> SimpleNamespace:
        return SimpleNamespace(
            name="stand-in",
            major=self._capability[0],
            minor=self._capability[1],
            multi_processor_count=self.traits["processors"],
            shared_memory_per_block_optin=self.traits["shared_memory"],
            warp_size=self._warp_size,
            gcnArchName=self._gfx or "",
        )

    def _triton_properties(self, device: object = None) -> dict[str, int]:
        return {
            "multiprocessor_count": self.traits["processors"],
            "max_shared_mem": self.traits["shared_memory"],
            "max_num_regs": 65536,
            "warpSize": self._warp_size,
        }
