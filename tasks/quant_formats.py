"""The quantised formats: each weight is `scale * code + offset`, with an unsigned code.

The `gguf` package defines GGUF's. It dequantises on one core of the host, too slowly for every
reference, so these do the same on the judge's device, and `confirm` holds them to it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from autoresearch.errors import UsageError, unknown
from autoresearch.task import Array

Unpacked: TypeAlias = tuple[Array, Array, Array]
"""Codes, in groups along the last axis; and each group's scale and offset, in float64."""

_RECIPE = re.compile(r"(ud-)?(q\d_k_(s|m|l|xl)|iq[23]_m|iq3_xs|mxfp4_moe)")


@dataclass(frozen=True)
class Blocks:
    """One of GGUF's formats."""

    weights: int
    bytes: int
    bits: int
    halves: dict[int, int]
    """Where each float16 field starts, and the largest integer that multiplies it."""
    unpack: Callable[[Any, Array], Unpacked]
    """Takes the namespace and an array with a block in each row."""


def fields(xp: Any, packed: Array, bits: int, axis: int = -2) -> Array:
    """The bit fields of bytes, lowest first, along a new axis."""
    mask = (1 << bits) - 1
    return xp.stack([(packed >> shift) & mask for shift in range(0, 8, bits)], axis=axis)


def _half(xp: Any, blocks: Array, start: int) -> Array:
    pairs = xp.stack([blocks[:, start], blocks[:, start + 1]], axis=-1)
    return xp.astype(pairs.view(xp.float16), xp.float64)


def _grouped(xp: Any, values: Array, length: int = 32) -> Array:
    return xp.reshape(values, (values.shape[0], -1, length))


def _five_bits(xp: Any, tail: Array) -> Array:
    fifth = fields(xp, tail[:, :4], 1, axis=-1)
    return _grouped(xp, fields(xp, tail[:, 4:], 4)) | _grouped(xp, fifth) << 4


def _q4_0(xp: Any, blocks: Array) -> Unpacked:
    d = _half(xp, blocks, 0)
    return _grouped(xp, fields(xp, blocks[:, 2:], 4)), d, -8 * d


def _q5_0(xp: Any, blocks: Array) -> Unpacked:
    d = _half(xp, blocks, 0)
    return _five_bits(xp, blocks[:, 2:]), d, -16 * d


def _q5_1(xp: Any, blocks: Array) -> Unpacked:
    return _five_bits(xp, blocks[:, 4:]), _half(xp, blocks, 0), _half(xp, blocks, 2)


def _q8_0(xp: Any, blocks: Array) -> Unpacked:
    d = _half(xp, blocks, 0)
    return _grouped(xp, blocks[:, 2:] ^ 128), d, -128 * d


def _q4_k(xp: Any, blocks: Array) -> Unpacked:
    def six_bits(own: Array, nibbles: Array) -> Array:
        """The last four of the eight keep their top two bits above the first four."""
        return xp.astype(xp.concat([own & 63, nibbles | (own >> 6) << 4], axis=1), xp.float64)

    scales = _half(xp, blocks, 0) * six_bits(blocks[:, 4:8], blocks[:, 12:16] & 15)
    minima = _half(xp, blocks, 2) * six_bits(blocks[:, 8:12], blocks[:, 12:16] >> 4)
    return _grouped(xp, fields(xp, _grouped(xp, blocks[:, -128:]), 4)), scales, -minima


def _q5_k(xp: Any, blocks: Array) -> Unpacked:
    nibbles, scales, offsets = _q4_k(xp, blocks)
    return nibbles | fields(xp, blocks[:, 16:48], 1) << 4, scales, offsets


def _q6_k(xp: Any, blocks: Array) -> Unpacked:
    low = fields(xp, _grouped(xp, blocks[:, :128], 64), 4)
    high = fields(xp, _grouped(xp, blocks[:, 128:192]), 2)
    scales = _half(xp, blocks, 208) * (xp.astype(blocks[:, 192:208] ^ 128, xp.float64) - 128)
    return _grouped(xp, low, 16) | _grouped(xp, high, 16) << 4, scales, -32 * scales


GGUF = {
    "q4_0": Blocks(32, 18, 4, {0: 8}, _q4_0),
    "q5_0": Blocks(32, 22, 5, {0: 16}, _q5_0),
    "q5_1": Blocks(32, 24, 5, {0: 31, 2: 1}, _q5_1),
    "q8_0": Blocks(32, 34, 8, {0: 128}, _q8_0),
    "q4_k": Blocks(256, 144, 4, {0: 63 * 15, 2: 63}, _q4_k),
    "q5_k": Blocks(256, 176, 5, {0: 63 * 31, 2: 63}, _q5_k),
    "q6_k": Blocks(256, 210, 6, {208: 128 * 32}, _q6_k),
}
AFFINE = {"affine4": 4, "affine8": 8}
"""MLX's formats, with their bits."""


def canonical_format(spelling: str) -> str:
    name, covered = spelling.strip().lower(), [*GGUF, *AFFINE]
    if name in covered:
        return name
    if _RECIPE.fullmatch(name):
        raise UsageError(
            f"task.format={spelling} names a mix of formats, which differ from tensor to tensor: "
            "run `python -m autoresearch model model=FILE.gguf`, or give one format, such as q4_k"
        )
    import gguf

    if name.upper() in gguf.GGMLQuantizationType.__members__:
        raise UsageError(f"ggml's type {name.upper()} is not covered, only {', '.join(covered)}")
    raise unknown("format", spelling, covered)


def confirm(name: str, row: Array, weights: Array) -> None:
    """Raise unless `weights` are exactly what the `gguf` package makes of a `row` of bytes."""
    import gguf
    import numpy as np

    kind = gguf.GGMLQuantizationType[name.upper()]
    defined = gguf.dequantize(np.array(row.tolist(), np.uint8), kind)
    if not np.array_equal(np.array(weights.tolist(), np.float32), defined, equal_nan=True):
        raise RuntimeError(f"the reference's {name} differs from the gguf package's")
