"""Has Inductor write its module for a function, with no card and without compiling or running it.

This changes torch for good, so it needs a process of its own.
"""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, ir, scheduler
from torch._inductor.compile_fx import compile_fx
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.kernel import bmm, mm
from torch._inductor.runtime.hints import ReductionHint
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import _pop_mode_temporarily

from autoresearch.backend import Device

from .. import standin
from . import Untranslatable
from .products import is_native_on_a_card, with_thin_products
from .tracing import Example, trace

_SETTINGS = {
    "force_disable_caches": True,
    "compile_threads": 1,
    "cpu_backend": "triton",
    # These run things on the card.
    "joint_graph_constant_folding": False,
    "max_autotune": False,
    "max_autotune_gemm": False,
    "shape_padding": False,
    # These need Inductor's own launcher or checks.
    "assert_indirect_indexing": False,
    "graph_partition": False,
    "triton.cudagraphs": False,
    "triton.mix_order_reduction": False,
    # So that no stride depends on what a library that cannot be asked would choose.
    "layout_optimization": False,
}


@dataclass(frozen=True)
class Generated:
    module: str
    arrays: list[str]
    scalars: list[str]
    """As in `Traced`: what the module's `call` takes."""


class _Written(BaseException):
    """Carries the module's text past Inductor's handlers."""


class Generator:
    def __init__(self, device: Device) -> None:
        os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)  # This process may write only at home.
        card = standin.StandIn()
        card.imitate(device.traits, device.versions.get("architecture"))
        del torch.Tensor.is_cuda, torch.Tensor.get_device  # Fake tensors answer for themselves.
        # A build of torch without CUDA cannot index even a fake tensor on a card. Inductor then
        # writes Triton for the host, which runs on a card too but is divided for fewer processors.
        self._device = "cuda:0" if torch.backends.cuda.is_built() else "cpu"
        properties = SimpleNamespace(
            **vars(torch.cuda.get_device_properties(0)),
            regs_per_multiprocessor=65536,
            max_threads_per_multi_processor=2048,
            total_memory=device.memory_bytes,
        )
        patches: list[tuple[object, str, object]] = [
            (torch.cuda, "get_device_properties", lambda *_, **__: properties),
            (CudaInterface, "get_device_properties", staticmethod(lambda *_: properties)),
            (CudaInterface.Worker, "get_device_properties", staticmethod(lambda *_: properties)),
            (CudaInterface, "is_bf16_supported", staticmethod(lambda *_, **__: True)),
            (scheduler, "has_triton", lambda: True),
            # A split scan's programs wait for each other, which only some block sizes make safe.
            (ir.Scan, "num_splits", staticmethod(lambda **_: (ReductionHint.DEFAULT, 1))),
            (GraphLowering, "compile_to_module", _stop_at_text),
        ]
        if self._device == "cpu":
            patches += [(each, "use_native_matmul", is_native_on_a_card) for each in (mm, bmm)]
        for owner, name, value in patches:
            setattr(owner, name, value)

    def generate(
        self, function: Callable[..., Any], examples: Mapping[str, Example], *, library: bool
    ) -> Generated:
        """Without the `library`, products too are written in Triton."""
        settings = _SETTINGS | {"triton.native_matmul": not library}
        # The stand-in's mode would send to the host what is asked for on the card.
        placing = contextlib.nullcontext if self._device == "cpu" else _pop_mode_temporarily
        with torch.no_grad(), config.patch(settings), placing():
            table = select_decomp_table() if library else with_thin_products(select_decomp_table())
            # The fused attentions are private to PyTorch, so no kernel file could call them.
            with FakeTensorMode(allow_non_fake_inputs=True), sdpa_kernel(SDPBackend.MATH):
                traced = trace(function, examples, self._device, table)
            try:
                compile_fx(traced.graph, traced.inputs)
            except _Written as written:
                return Generated(written.args[0], traced.arrays, traced.scalars)
        raise Untranslatable("it finds nothing to compute")


def _stop_at_text(graph: GraphLowering) -> NoReturn:
    raise _Written(graph.codegen()[0].value)
