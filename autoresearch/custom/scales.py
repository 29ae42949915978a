"""How large and how small each input may be made, while the outputs still show what is wrong."""

import math
from collections.abc import Callable
from dataclasses import replace

from autoresearch.custom.definition import Plain
from autoresearch.custom.flaws import Trial
from autoresearch.dtypes import DTYPES

_LARGE, _SMALL = (1000.0, 64.0, 16.0, 4.0), (1e-3, 1 / 32)
_ROOM = 4
"""For the longer sums of the real sizes."""
_MOST_UNDEFINED, _MOST_TIED, _MOST_SUBNORMAL = 0.01, 0.1, 0.25

_Factors = dict[str, float]


def with_scales(plain: Plain, trial_of: Callable[[Plain], Trial]) -> Plain:
    def undefined(factors: _Factors) -> float:
        trial = trial_of(_scaled(plain, "large", {n: _ROOM * f for n, f in factors.items()}))
        return trial.undefined_share(trial.targets(trial.draw("large")))

    def subnormal(factors: _Factors) -> float:
        trial = trial_of(_scaled(plain, "small", factors))
        return trial.subnormal_share(trial.targets(trial.draw("small")))

    names = [one.name for one in plain.inputs if one.dtype in DTYPES and not one.attribute]
    large = _furthest(
        names, _LARGE, undefined, min(_share(undefined, {}), _MOST_TIED) + _MOST_UNDEFINED
    )
    small = _furthest(names, _SMALL, subnormal, _share(subnormal, {}) + _MOST_SUBNORMAL)
    return _scaled(_scaled(plain, "large", large), "small", small)


def _furthest(
    names: list[str], choices: tuple[float, ...], lost: Callable[[_Factors], float], most: float
) -> _Factors:
    """For all inputs together, and then further for each. `choices` begin with the furthest."""
    factors: _Factors = {}
    for group in (names, *([name] for name in names if names[1:])) if names else ():
        further = choices[: choices.index(factors[group[0]])] if group[0] in factors else choices
        wishes = (factors | dict.fromkeys(group, each) for each in further)
        factors = next((each for each in wishes if _share(lost, each) <= most), factors)
    return factors


def _share(lost: Callable[[_Factors], float], factors: _Factors) -> float:
    try:
        return lost(factors)
    except Exception:  # The operation may refuse such values.
        return math.nan


def _scaled(plain: Plain, field: str, factors: _Factors) -> Plain:
    inputs = (
        replace(one, domain=replace(one.domain, **{field: factors.get(one.name, 1.0)}))  # type: ignore[arg-type]
        for one in plain.inputs
    )
    return replace(plain, inputs=tuple(inputs))
