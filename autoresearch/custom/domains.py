"""The values of each input: read from its example, then widened while results are numbers."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from autoresearch.custom.definition import Domain, Input
from autoresearch.dtypes import DTYPES
from autoresearch.task import Array, Sizes, evaluate_axis

_FEWEST_FOR_A_PATTERN = 8
_LEAST_NON_FINITE = 0.02
_MASKED = -1e4
"""At or under this, a repeated value stands for minus infinity."""


def choices_for_scalar(value: float) -> list[Domain]:
    """The widest first, as in all of these."""
    size = abs(value)
    ranges = [(size / 2, size * 2), (size / 2, size), (size, size)]
    return [Domain(value, low=low, high=high) for low, high in ranges]


def choices_for_array(sample: Array, dtype: str) -> list[Domain]:
    choices = _choices_of_values(sample, dtype)
    masks = [each for each in choices if each.special is not None and np.ndim(sample) > 1]
    return [*(replace(each, whole_rows=True) for each in masks), *choices]


def _choices_of_values(sample: Array, dtype: str) -> list[Domain]:
    flat = np.ravel(sample).astype(np.float64)
    if dtype == "bool":
        share = min(max(float(flat.mean()), 0.0), 1.0)
        varied = 0.5 if share in (0, 1) and flat.size < _FEWEST_FOR_A_PATTERN else share
        return [Domain(low=0, high=0, special="1", special_share=min(max(varied, 0.05), 0.95))]
    usual, rest = _without_special(flat, dtype)
    low, high = float(rest.min()), float(rest.max())
    if np.ndim(sample) == 1 and usual.special is None:
        usual = _with_order(usual, rest, dtype)
    if dtype not in DTYPES:
        return [replace(usual, low=low, high=high)]
    mean, spread = float(rest.mean()), float(rest.std())
    # A norm's weights begin as ones and its biases as zeros, which a kernel could leave out.
    if usual.special is None and (low == high or rest.size < _FEWEST_FOR_A_PATTERN):
        spread = max(spread, abs(mean) / 4) or 0.5
    usual = replace(usual, mean=mean, spread=spread)
    signed = [replace(usual, low=low / 4)] if low >= 0 else []
    signed += [replace(usual, high=high / 4)] if high <= 0 and low < 0 else []
    near = [replace(usual, low=low, high=high)]
    if low == high:
        near.insert(0, replace(usual, low=low - abs(low) / 2, high=high))
    choices = [usual, *signed, *near]
    return [*_with_non_finite(choices, flat), *choices]


def with_caps(one: Input, inputs: Sequence[Input], sizes: Sizes) -> Input:
    """Integers may be indices or lengths: so whatever bounded the example bounds them still."""
    if one.axes is None or one.dtype in DTYPES or one.dtype == "bool":
        return one
    assert one.domain.high is not None
    lengths = {
        length: evaluate_axis(length, sizes)
        for other in inputs
        if other.axes
        for length in (*other.axes, " * ".join(other.axes))
        if any(name in length for name in sizes)
    }
    caps = [
        length if extent == one.domain.high else f"{length} - 1"
        for length, extent in sorted(lengths.items(), key=lambda item: item[1])
        if extent >= one.domain.high
    ]
    return replace(one, domain=replace(one.domain, caps=tuple(caps)))


def widest(
    choices: Mapping[str, list[Domain]], works: Callable[[dict[str, Domain]], bool]
) -> dict[str, Domain]:
    """For each input, the first choice with which the operation still `works`."""
    chosen = {name: each[0] for name, each in choices.items()}
    if works(chosen):
        return chosen
    chosen = {name: each[-1] for name, each in choices.items()}
    for name, each in choices.items():
        trials: Iterator[dict[str, Domain]] = (chosen | {name: wider} for wider in each[:-1])
        chosen = next(filter(works, trials), chosen)
    return chosen


def _without_special(flat: Array, dtype: str) -> tuple[Domain, Array]:
    """Masks have two values, and labels may have one that means none."""
    if not np.any(numbers := ~np.isnan(flat)):
        return Domain(), np.zeros(1)
    flat = flat[numbers]
    special = float(flat.min())
    rest = flat[(flat != special) & np.isfinite(flat)]
    if not rest.size:
        return Domain(), flat if math.isfinite(special) else np.zeros(1)
    share = float(np.mean(flat == special))
    two_valued = flat.size >= _FEWEST_FOR_A_PATTERN and rest.min() == rest.max()
    if dtype in DTYPES:
        repeated = share * flat.size > 1.5 and special <= _MASKED and rest.min() > special / 2
        apart = repeated or special == -math.inf
    else:
        apart = special < -1 and rest.min() >= 0
    if two_valued or apart:
        return Domain(special=repr(special), special_share=share), rest
    return Domain(), flat[np.isfinite(flat)]


def _with_non_finite(choices: list[Domain], flat: Array) -> list[Domain]:
    """An operation may be there to deal with the example's NaN or infinity."""
    for special, found in (("nan", np.isnan(flat)), ("inf", flat == math.inf)):
        if np.any(found) and choices[0].special is None:
            share = min(max(float(found.mean()), _LEAST_NON_FINITE), 0.5)
            return [replace(each, special=special, special_share=share) for each in choices]
    return []


def _with_order(domain: Domain, values: Array, dtype: str) -> Domain:
    offsets = dtype not in DTYPES and values[0] == 0
    if values.size < (3 if offsets else _FEWEST_FOR_A_PATTERN):
        return domain
    if dtype not in DTYPES and np.array_equal(np.sort(values), np.arange(values.size)):
        return replace(domain, order="permutation")
    steps = np.diff(values)
    return replace(domain, order="ascending") if steps.min() >= 0 < steps.max() else domain
