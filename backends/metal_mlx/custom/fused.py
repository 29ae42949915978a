"""MLX's fused operations in plain ones. Given float64, its own still compute in float32."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx


def _rms_norm(x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
    normed = x * mx.rsqrt(mx.square(x).mean(-1, keepdims=True) + eps)
    return normed if weight is None else normed * weight


def _layer_norm(
    x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float
) -> mx.array:
    normed = _rms_norm(x - x.mean(-1, keepdims=True), weight, eps)
    return normed if bias is None else normed + bias


def _convolution(
    x: mx.array,
    weight: mx.array,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> mx.array:
    """A product for each place in the window."""
    filters, *window, depth = weight.shape
    strides, pads, gaps = (
        [each] * len(window) if isinstance(each, int) else each
        for each in (stride, padding, dilation)
    )
    x = mx.pad(x, [(0, 0), *((pad, pad) for pad in pads), (0, 0)])
    spans = [n - gap * (taps - 1) for n, gap, taps in zip(x.shape[1:-1], gaps, window, strict=True)]
    total = mx.zeros((), x.dtype)
    for place in itertools.product(*map(range, window)):
        axes = zip(place, gaps, spans, strides, strict=True)
        seen = x[:, *(slice(at * gap, at * gap + span, step) for at, gap, span, step in axes)]
        taps = weight[:, *place].reshape(groups, -1, depth)
        total = total + seen.reshape(-1, groups, depth).swapaxes(0, 1) @ taps.swapaxes(1, 2)
    return total.swapaxes(0, 1).reshape(*seen.shape[:-1], filters)


def _rope(
    a: mx.array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | mx.array,
    freqs: mx.array | None = None,
    stream: object = None,
) -> mx.array:
    half, x = dims // 2, a.astype(mx.float32)
    if freqs is None:
        assert base is not None
        rates = mx.exp(mx.arange(half) * (-math.log(base) / half))
    else:
        rates = 1 / freqs.astype(mx.float32)
    if isinstance(offset, mx.array):  # One for all, or one for each of the batch.
        offset = offset.reshape(-1, *[1] * (a.ndim - 1))
    angles = (mx.arange(a.shape[-2])[:, None] + offset).astype(mx.float32) * scale * rates
    cos, sin = mx.cos(angles), mx.sin(angles)
    one, two = (
        (x[..., :dims:2], x[..., 1:dims:2]) if traditional else (x[..., :half], x[..., half:dims])
    )
    pairs = mx.stack([one * cos - two * sin, one * sin + two * cos], -1 if traditional else -2)
    return mx.concatenate([pairs.flatten(-2), x[..., dims:]], -1).astype(a.dtype)


IN_FLOAT64: dict[str, Callable[..., Any]] = {
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
}
"""Each still counts as one step."""
IN_STEPS: dict[str, Callable[..., Any]] = {"rope": _rope}
"""Most of the error is that of a value inside: an angle, in float32."""
