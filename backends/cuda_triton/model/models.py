"""This backend's side of the seam for whole models."""

import importlib.metadata
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from autoresearch.model.adapter import Adapter
from autoresearch.model.kit import Kit
from autoresearch.model.scenario import Scenario

from .. import cuda_cpp

_MOST_COMPILERS = 12


@dataclass(frozen=True)
class TorchModels:
    interpret: Callable[[], object]
    """Makes this process run kernels in Triton's interpreter."""
    imports: Mapping[str, object] = field(default_factory=dict)

    @property
    def versions(self) -> dict[str, str]:
        try:
            return {"transformers": importlib.metadata.version("transformers")}
        except importlib.metadata.PackageNotFoundError:
            return {}

    def adapter(self, scenario: Scenario) -> Adapter:
        if torch.cuda.is_available():
            device = torch.device("cuda", torch.cuda.current_device())
            cuda_cpp.share_builds()
            # Unlike a baseline, a model has many kernels for Inductor to build.
            processes = min(_MOST_COMPILERS, len(os.sched_getaffinity(0)))
            os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(processes)
        else:
            device = torch.device("cpu")
            self.interpret()  # Before Dynamo imports Triton.
        from .adapter import TorchAdapter

        adapter = TorchAdapter(scenario, device)
        if device.type == "cpu":
            from ..standin import stop_redirecting

            stop_redirecting()  # Dynamo would trace that too, and break graphs that a card's keeps.
        return adapter

    def patch(self, model: Any, kit: Kit, scenario: Scenario) -> Any:
        from .patched import patch

        return patch(model, kit, scenario)
