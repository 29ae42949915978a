"""Draws an input of a plain task: like its example, but varied, and within its domain."""

import math

from autoresearch.custom.definition import Domain, Input
from autoresearch.dtypes import DTYPES
from autoresearch.judge.values import NORMAL
from autoresearch.task import Array, Sizes, Values, evaluate_axis

_FINEST_SHARE = 1 << 16
_WHOLE_ROWS = {"small": True, "large": False}
"""By distribution, whether the first row is special. Chance seldom empties or fills a row."""


def scalar(values: Values, domain: Domain) -> float:
    assert domain.low is not None
    assert domain.high is not None
    size = values.scalar(abs(domain.mean), domain.low, domain.high)
    return math.copysign(min(max(size, domain.low), domain.high), domain.mean)


def bounds(domain: Domain) -> tuple[float, float]:
    """Of a scalar, whose domain holds sizes."""
    low, high = sorted(math.copysign(end or 0, domain.mean) for end in (domain.low, domain.high))
    return low, high


def array(values: Values, one: Input, sizes: Sizes) -> Array:
    assert one.axes is not None
    assert one.dtype is not None
    xp, domain = values.xp, one.domain
    shape = tuple(evaluate_axis(axis, sizes) for axis in one.axes)
    count = math.prod(shape)
    if one.dtype in DTYPES:
        drawn = _floats(values, one, count)
    else:
        drawn = _integers(values, domain, count, sizes)
    if domain.order == "ascending":
        drawn = xp.sort(drawn)
    if domain.special is not None:
        special = float(domain.special) if one.dtype in DTYPES else int(float(domain.special))
        drawn[xp.reshape(_special_places(values, domain, shape), (count,))] = special
    return values.stored(xp.reshape(drawn, shape), one.dtype)


def whole_range(domain: Domain, sizes: Sizes) -> tuple[int, int]:
    assert domain.low is not None
    assert domain.high is not None
    high = min([int(domain.high), *(evaluate_axis(cap, sizes) for cap in domain.caps)])
    return min(int(domain.low), high), high


def nudged(one: Input, element: float, sizes: Sizes) -> float:
    domain = one.domain
    if one.dtype == "bool":
        return not element
    if domain.order != "any" or (domain.special is not None and element == float(domain.special)):
        return element
    if one.dtype not in DTYPES:
        low, high = whole_range(domain, sizes)
        return low if element - low > high - element else high
    moved = element + math.copysign(4 * domain.spread, domain.mean - element)
    return min(max(moved, _or(domain.low, moved)), _or(domain.high, math.inf))


def _special_places(values: Values, domain: Domain, shape: tuple[int, ...]) -> Array:
    chance = values.integers(shape, 0, _FINEST_SHARE - 1, "int32")
    places = chance < domain.special_share * _FINEST_SHARE
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    # An input's only row stays mixed, or it would mask all that the distribution is there to try.
    if domain.whole_rows and values.distribution in _WHOLE_ROWS and len(axes) > 1:
        for axis in axes:
            places[(*[slice(None)] * axis, 0, ...)] = _WHOLE_ROWS[values.distribution]
    return places


def _floats(values: Values, one: Input, count: int) -> Array:
    """In float32, and in place, since an input may be many gigabytes."""
    domain, xp = one.domain, values.xp
    # Scaled up in every layer, a module's weights would only overflow.
    scaled = one.attribute is None and values.distribution in ("large", "small", "negative")
    small = domain.small if scaled else 1
    drawn = values.array((count,), large=domain.large, small=small, dtype="float32")
    if scaled and domain.spread:
        drawn *= math.hypot(domain.mean, domain.spread)
    else:
        drawn *= domain.spread
        drawn += domain.mean
    if domain.low is not None and domain.low >= 0:
        drawn = xp.abs(drawn)
    elif domain.high is not None and domain.high <= 0:
        drawn = -xp.abs(drawn)
    largest = DTYPES[str(one.dtype)].largest
    low, high = _or(domain.low, -largest), _or(domain.high, largest)
    if low > 0:  # Small values would otherwise all be the same.
        drawn[drawn < low] += low
    drawn[drawn < low] = low
    drawn[drawn > high] = high
    return drawn


def _integers(values: Values, domain: Domain, count: int, sizes: Sizes) -> Array:
    low, high = whole_range(domain, sizes)
    if domain.order == "permutation":
        return low + values.xp.argsort(values.integers((count,), 0, 1 << 30))
    # Timed values stay as the example's, lest shorter lengths, say, leave work to skip.
    if values.distribution != NORMAL and domain.order == "any":
        low = min(low, 1)
    drawn = values.integers((count,), low, high)
    if domain.order == "ascending":  # Offsets begin and end where the example's do.
        drawn[0], drawn[-1] = low, high
    return drawn


def _or(bound: float | None, otherwise: float) -> float:
    return otherwise if bound is None else bound
