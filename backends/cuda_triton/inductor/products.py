"""Products that Inductor would leave to cuBLAS, in forms for which it writes Triton."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.kernel import mm_common

aten = torch.ops.aten
Decompositions = dict[Any, Callable[..., Any]]


def with_thin_products(usual: Decompositions) -> Decompositions:
    """`tl.dot` takes no vector, so a product with an axis of 1 becomes a sum."""

    def product(operation: Any) -> Callable[..., Any]:
        def decomposed(*operands: torch.Tensor, **factors: float) -> Any:
            *bias, a, b = operands
            thin = 1 in (*a.shape[-2:], b.shape[-1]) and a.is_floating_point()
            if not thin or set(factors.values()) - {1}:
                return (
                    usual[operation](*operands, **factors) if operation in usual else NotImplemented
                )
            total = (a.float().unsqueeze(-1) * b.float().unsqueeze(-3)).sum(-2)
            return (total + bias[0] if bias else total).to(a.dtype)

        return decomposed

    return usual | {each.default: product(each.default) for each in (aten.mm, aten.bmm, aten.addmm)}


def is_native_on_a_card(*operands: ir.IRNode) -> bool:
    """Inductor's own test of whether it writes a `tl.dot`, for operands that are on the host."""
    card = torch.device("cuda")
    return bool(
        mm_common.use_native_matmul(
            *(
                SimpleNamespace(get_device=lambda: card, dtype=x.get_dtype(), get_size=x.get_size)
                for x in operands
            )
        )
    )
