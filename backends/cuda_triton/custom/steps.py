"""What each ATen operation costs, and where a kernel that does its work may round."""

import math
from collections.abc import Callable

import torch
from torch.utils.flop_counter import flop_registry

from .tape import Step

# These move or choose values, and compute none. An error in one would break `x == x.max()`.
_EXACT = frozenset(
    """abs amax amin aminmax cat ceil clamp clamp_max clamp_min clone constant_pad_nd cummax cummin
    embedding empty empty_like empty_strided flip floor gather hardtanh index index_copy
    index_fill index_select kthvalue masked_fill masked_scatter max max_pool2d_with_indices
    max_pool3d_with_indices maximum median min minimum neg new_empty new_ones new_zeros ones
    ones_like reflection_pad1d reflection_pad2d reflection_pad3d relu repeat replication_pad1d
    replication_pad2d replication_pad3d roll round scatter select_scatter sgn sign slice_scatter
    sort stack topk tril triu trunc unsafe_split _unsafe_index _unsafe_view where zero zeros
    zeros_like fill full full_like new_full scalar_tensor""".split()
)
_COPIES = ("_to_copy", "copy")
_ALONG_AN_AXIS = ("softmax", "cumsum", "cumprod", "logcumsumexp")

Adding = Callable[..., torch.Tensor]
_ADDITIONS: dict[str, Adding] = {
    "index_copy": torch.index_add,
    "index_put": lambda *args: torch.ops.aten.index_put(*args, True),
    "scatter": torch.scatter_add,
}


def is_exact(step: Step) -> bool:
    name = step.name.removesuffix("_")
    if name in _COPIES:
        source, target = step.operands[-1].dtype, step.results[0].dtype
        return source == target or (source.is_floating_point and target.itemsize > source.itemsize)
    views = step.operation.is_view or torch.Tag.inplace_view in step.operation.tags
    return bool(views) or name in _EXACT


def is_quantising(step: Step) -> bool:
    """A cast to an 8-bit float is meant, as `round` is. A kernel may not leave it out."""
    target = step.results[0].dtype
    casts = step.name.removesuffix("_") in _COPIES
    return casts and target.is_floating_point and target.itemsize == 1


def as_addition(step: Step) -> Adding | None:
    """For a step that overwrites indexed places with an array's values: one that adds them."""
    name = step.name.removesuffix("_")
    if name not in _ADDITIONS or "reduce" in step.kwargs:
        return None
    if name == "index_put":
        accumulates = any(step.args[3:])
        return None if accumulates or step.args[2].numel() == 1 else _ADDITIONS[name]
    return _ADDITIONS[name] if isinstance(step.args[3], torch.Tensor) else None


def is_product(step: Step) -> bool:
    return step.operation.overloadpacket in flop_registry


def is_choice(step: Step) -> bool:
    """Whether it gives the places of some values, which ties leave open."""
    floats = any(each.is_floating_point() for each in step.operands)
    places = any(each.dtype == torch.int64 for each in step.results)
    return floats and places and is_exact(step)


def flops(step: Step) -> int:
    """torch's own count for a product. For the rest, one for each element."""
    if is_product(step):
        count = flop_registry[step.operation.overloadpacket]
        return int(count(*step.args, **step.kwargs, out_val=step.result))
    if is_exact(step) or step.name.removesuffix("_") in _COPIES:
        return 0
    return max(each.numel() for each in (*step.operands, *step.results))


def terms(step: Step) -> int:
    """How many values it adds up for one result."""
    if is_exact(step) or torch.Tag.pointwise in step.operation.tags or not step.operands:
        return 1
    results = [each.numel() for each in step.results if each.numel()] or [1]
    first = step.operands[0]
    if is_product(step):
        return max(1, flops(step) // (2 * results[0]))
    if any(word in step.name for word in _ALONG_AN_AXIS) and "backward" not in step.name:
        return first.shape[step.args[1]] if first.dim() else 1
    # A norm also returns its statistics, and a loss has more inputs than outputs.
    fewest = min(results) if "norm" in step.name else results[0]
    return math.ceil(max(each.numel() for each in step.operands) / fewest)
