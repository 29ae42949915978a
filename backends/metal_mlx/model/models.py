"""This backend's side of the seam for whole models."""

import importlib.metadata
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from autoresearch.backend import Backend
from autoresearch.errors import UsageError
from autoresearch.model.kit import Kit
from autoresearch.model.scenario import Scenario

from ..arrays import dtype_name
from ..gpu import Gpu
from .adapter import MlxAdapter
from .launcher import Launcher
from .loading import decodes
from .modules import Module, dtype_of
from .overlay import Overlay
from .patch import Twin, with_kit
from .recognition import recognise


class MlxModels:
    def __init__(self, backend: Backend, gpu: Gpu, room: int) -> None:
        self._launcher, self._gpu, self._room = Launcher(backend, gpu), gpu, room

    @property
    def imports(self) -> Mapping[str, object]:
        if self._gpu.metal_kernel is mx.fast.metal_kernel:
            return {}
        fast = Overlay(mx.fast, metal_kernel=self._gpu.metal_kernel)
        core = Overlay(mx, fast=fast, metal=Overlay(mx.metal, is_available=lambda: True))
        return {"mlx": SimpleNamespace(core=core), "mlx.core": core, "mlx.core.fast": fast}

    @property
    def versions(self) -> dict[str, str]:
        return {each.name: each.version for each in importlib.metadata.distributions(name="mlx-lm")}

    def adapter(self, scenario: Scenario) -> MlxAdapter:
        return MlxAdapter(self._launcher, self._gpu, scenario, self._room)

    def patch(self, model: Any, kit: Kit, scenario: Scenario) -> Module:
        if not isinstance(model, nn.Module):
            raise UsageError(
                f"this run is for an mlx.nn.Module, and not for a {type(model).__name__}"
            )
        original: Module = model.original if isinstance(model, Twin) else model
        twin = with_kit(original, recognise(original), kit, self._launcher)
        if decodes(original) and not hasattr(original, "generate"):
            type(twin).generate = _generate
        for caution in self._cautions(original, kit):
            warnings.warn(caution, stacklevel=4)
        return twin

    def _cautions(self, model: Module, kit: Kit) -> list[str]:
        cautions, dtype = [], dtype_name(dtype_of(model))
        tuned = {site.dtype for sites in kit.sites.values() for site in sites}
        if model.training:
            cautions.append("the model is in training mode, and uses no kernel until its eval()")
        if tuned and dtype not in tuned:
            was = " and ".join(sorted(tuned))
            cautions.append(f"the model is {dtype} and the run was {was}, so it uses no kernel")
        if self._gpu.clock is None:
            cautions.append("there is no Apple GPU: kernels run in the emulator, which is slow")
        return cautions


def _generate(model: Module, tokenizer: Any, prompt: Any, **options: Any) -> str:
    """mlx-lm's `generate`."""
    import mlx_lm

    return mlx_lm.generate(model, tokenizer, prompt, **options)
