"""Finds which axes of an operation's inputs may change, by tracing it at other sizes.

What cannot be explained stays as in the example. That narrows what is checked, and equally what
`best.py` hands to the kernel.
"""

import collections
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from autoresearch.custom.definition import Output, Size, Term
from autoresearch.operations import Blank, Trace
from autoresearch.task import Sizes, evaluate_axis

_Place = tuple[int, int]
"""An input's position, and one of its axes."""
_Sample = tuple[Sizes, Trace]

_SMALLEST_VARIED = 8
"""Past an input's first axis, a shorter one is a window or a colour, which kernels build in."""
_MOST_SUBSETS, _MOST_STEPS, _JOINT_PROBES = 80, 16, 5
_FAR = 5040 * 16
_LONGEST_STRIDE = 64


@dataclass(frozen=True)
class _Variable:
    size: Size
    places: dict[_Place, int]
    """Each axis that follows it, with how many times as long that is."""


@dataclass(frozen=True)
class Shapes:
    sizes: tuple[Size, ...]
    axes: dict[int, tuple[str, ...]]
    """Of each array, by its position among the inputs."""
    outputs: tuple[Output, ...]
    terms: tuple[Term, ...]


class Prober:
    def __init__(
        self, trace: Callable[[Sequence[object]], Trace], names: list[str], forms: list[object]
    ) -> None:
        self._trace, self._names, self._forms = trace, names, forms
        self._blanks = {at: form for at, form in enumerate(forms) if isinstance(form, Blank)}
        self._own = trace(forms)
        self._traced = functools.cache(self._try)

    def fixed(self) -> Shapes:
        return self._shapes([])

    def varied(self, *, together: bool = False) -> Shapes:
        """If `together`, equally long axes never change apart."""
        groups = collections.defaultdict(list)
        for at, blank in self._blanks.items():
            for axis, extent in enumerate(blank.shape):
                if extent >= (_SMALLEST_VARIED if axis else 2):
                    groups[extent].append((at, axis))
        chosen: list[_Variable] = []
        left: dict[int, list[_Place]] = {}
        for extent, places in groups.items():
            parts = [tuple(places)] if together else self._parts(extent, places)
            found = self._added(chosen, [dict.fromkeys(part, 1) for part in parts])
            if len(found) < len(parts):  # They may be tied by more than equality, as by a slice.
                found = self._added(chosen, [dict.fromkeys(sum(parts, ()), 1)]) or found
            chosen += found
            taken = {place for each in found for place in each.places}
            left[extent] = [place for place in places if place not in taken]
        for short, long in itertools.combinations(sorted(left), 2):
            if left[short] and left[long] and long % short == 0:
                tied = dict.fromkeys(left[short], 1) | dict.fromkeys(left[long], long // short)
                if found := self._added(chosen, [tied]):
                    chosen, left[short], left[long] = chosen + found, [], []
        return self._shapes(sorted(chosen, key=lambda each: min(each.places)))

    def _parts(self, extent: int, places: list[_Place]) -> list[tuple[_Place, ...]]:
        """The smallest sets of these equally long axes that can change by themselves."""

        def moves(part: Sequence[_Place]) -> bool:
            trace = self._doubled(dict.fromkeys(part, 1), extent)
            if trace is None:
                return False
            if trace.outputs != self._own.outputs and len(part) == len(places):
                return True
            # One that can only grow is just left over past the end of a loop, a slice or an index.
            shorter = (frozenset((at, extent - n) for at in part) for n in _steps(extent))
            return any(map(self._traced, shorter))

        parts: list[tuple[_Place, ...]] = []
        counts = range(1, len(places))
        subsets = (part for count in counts for part in itertools.combinations(places, count))
        taken, tried = set[_Place](), 0
        for part in itertools.islice(subsets, 100 * _MOST_SUBSETS):
            if taken.isdisjoint(part) and (tried := tried + 1) <= _MOST_SUBSETS and moves(part):
                parts.append(part)
                taken.update(part)
        # Among many square inputs there are too many subsets, but broadcasting suggests these.
        aligned = collections.defaultdict[int, tuple[_Place, ...]](tuple)
        for at, axis in (place for place in places if place not in taken):
            aligned[axis - len(self._blanks[at].shape)] += ((at, axis),)
        parts += filter(moves, aligned.values())
        rest = tuple(place for place in places if not any(place in part for part in parts))
        return sorted([*parts, rest] if rest and moves(rest) else parts)

    def _added(self, chosen: list[_Variable], wishes: list[dict[_Place, int]]) -> list[_Variable]:
        """Those of the wishes that can vary beside what does already."""
        found: list[_Variable] = []
        for places in wishes:
            variable = self._measured(places)
            if variable and self._outputs([*chosen, *found, variable]):
                found.append(variable)
        return found

    def _measured(self, places: dict[_Place, int]) -> _Variable | None:
        at, axis = min(place for place, factor in places.items() if factor == 1)
        own = self._blanks[at].shape[axis]
        if self._doubled(places, own) is None:
            return None
        variable = _Variable(Size(f"{self._names[at]}_{axis}", own), places)

        def runs(value: int) -> bool:
            return self._at([variable], {variable.size.name: value}) is not None

        step = next((s for s in _steps(own) if all(runs(own + n * s) for n in (1, 2, 3))), own)
        failing, least = 0, own // step
        while least - failing > 1:  # Most run at once at the very least.
            middle = (failing + least) // 2 if failing else 1
            # A length of 1 may run only since it broadcasts.
            works = runs(middle * step) and runs(max(middle * step, 2))
            failing, least = (failing, middle) if works else (middle, least)
        most = None if runs(own + _FAR * step) else 2 * own
        size = replace(variable.size, step=step, least=least * step, most=most)
        return replace(variable, size=size)

    def _doubled(self, places: dict[_Place, int], extent: int) -> Trace | None:
        """None also if it then takes more steps, as a Python loop over that axis would."""
        trace = self._traced(frozenset((at, 2 * extent * n) for at, n in places.items()))
        return trace if trace and len(trace.flops) == len(self._own.flops) else None

    def _at(self, variables: list[_Variable], sizes: Sizes) -> Trace | None:
        return self._traced(
            frozenset(
                (place, sizes[each.size.name] * factor)
                for each in variables
                if sizes[each.size.name] != each.size.example
                for place, factor in each.places.items()
            )
        )

    def _try(self, changes: frozenset[tuple[_Place, int]]) -> Trace | None:
        forms, extents = list(self._forms), dict(changes)
        for at, blank in self._blanks.items():
            shape = tuple(extents.get((at, axis), own) for axis, own in enumerate(blank.shape))
            forms[at] = replace(blank, shape=shape)
        try:
            trace = self._trace(forms)
        except Exception:
            return None
        kinds = ([(len(o.shape), o.dtype) for o in each.outputs] for each in (trace, self._own))
        alike = next(kinds) == next(kinds) and all(all(o.shape) for o in trace.outputs)
        return trace if alike else None

    def _outputs(self, variables: list[_Variable]) -> tuple[Output, ...] | None:
        """None unless all probes run, and arithmetic on the sizes gives each output's axes."""
        own = {each.size.name: each.size.example for each in variables}
        samples: list[_Sample] = [(own, self._own)]
        for sizes in self._probes(variables, own):
            if (trace := self._at(variables, sizes)) is None:
                return None
            samples.append((sizes, trace))
        outputs = []
        for number, blank in enumerate(self._own.outputs):
            axes = []
            for axis in range(len(blank.shape)):
                seen = [(sizes, trace.outputs[number].shape[axis]) for sizes, trace in samples]
                if (formula := _formula(seen)) is None:
                    return None
                axes.append(formula)
            outputs.append(Output(tuple(axes), blank.dtype))
        return tuple(outputs)

    def _probes(self, variables: list[_Variable], own: Sizes) -> Iterator[Sizes]:
        for size in (each.size for each in variables):
            far = own | {size.name: size.most or size.example + _FAR * size.step}
            yield from (far, own | {size.name: size.least})
            # A strided output grows in jumps, and only a whole period shows where they are.
            period = max(slope.denominator for slope in self._slopes(variables, far, size))
            for count in range(1, max(period, 3) + 1):
                value = size.example + count * size.step
                yield own | {size.name: min(value, size.most or value)}
        if len(variables) > 1:
            sizes, chance = [each.size for each in variables], random.Random(0)
            yield {size.name: size.least for size in sizes}
            yield {s.name: s.least if s is sizes[-1] else 2 * s.example for s in sizes}
            yield {s.name: 2 * s.example if s is sizes[-1] else s.least for s in sizes}
            for _ in range(_JOINT_PROBES):
                yield {s.name: chance.randrange(s.least, 2 * s.example + 1, s.step) for s in sizes}

    def _slopes(self, variables: list[_Variable], far: Sizes, size: Size) -> Iterator[Fraction]:
        yield Fraction(0)
        if trace := self._at(variables, far):
            for here, there in zip(self._own.outputs, trace.outputs, strict=True):
                for near, distant in zip(here.shape, there.shape, strict=True):
                    yield _slope(distant - near, far[size.name] - size.example)

    def _shapes(self, variables: list[_Variable]) -> Shapes:
        named = {
            place: each.size.name if factor == 1 else f"{factor} * {each.size.name}"
            for each in variables
            for place, factor in each.places.items()
        }
        axes = {
            at: tuple(named.get((at, axis), str(own)) for axis, own in enumerate(blank.shape))
            for at, blank in self._blanks.items()
        }
        if (outputs := self._outputs(variables)) is None:  # In their new order, the probes differ.
            return self._shapes(variables[:-1])
        doubled = [self._doubled(each.places, each.size.example) for each in variables]
        terms = collections.Counter[tuple[int, ...]]()
        for step, flops in enumerate(self._own.flops):
            powers = (round(math.log2(trace.flops[step] / flops)) for trace in doubled if trace)
            terms[tuple(powers)] += flops
        sizes = tuple(each.size for each in variables)
        return Shapes(sizes, axes, outputs, tuple(map(Term, terms.values(), terms)))


def _slope(rise: int, run: int) -> Fraction:
    return Fraction(rise, run).limit_denominator(_LONGEST_STRIDE)


def _formula(seen: list[tuple[Sizes, int]]) -> str | None:
    """Arithmetic that gives each extent. The first is at the example's sizes."""
    own, extent = seen[0]
    slopes = {}
    for name in own:
        alone = [(sizes[name], got) for sizes, got in seen if sizes == own | {name: sizes[name]}]
        if any(got != extent for _, got in alone):
            far, got = max(alone)
            slopes[name] = _slope(got - extent, far - own[name]) if far > own[name] else Fraction(0)
    for formula in _guesses(own, extent, slopes):
        if all(evaluate_axis(formula, sizes) == got for sizes, got in seen):
            return formula
    return None


def _guesses(own: Sizes, extent: int, slopes: dict[str, Fraction]) -> Iterator[str]:
    if not slopes:
        yield str(extent)
        return
    share = Fraction(extent, math.prod(own[name] for name in slopes))
    yield _times(share.numerator, " * ".join(slopes)) + _over(share.denominator)
    stride = math.lcm(*(slope.denominator for slope in slopes.values()))
    factors = {name: int(slope * stride) for name, slope in slopes.items()}
    total = " + ".join(_times(factor, name) for name, factor in factors.items())
    least = extent * stride - sum(factor * own[name] for name, factor in factors.items())
    for offset in range(least, least + stride):
        inside = f"{total} {'-' if offset < 0 else '+'} {abs(offset)}" if offset else total
        yield f"({inside}){_over(stride)}" if stride > 1 else inside


def _times(factor: int, text: str) -> str:
    return text if factor == 1 else f"{factor} * {text}"


def _over(divisor: int) -> str:
    return "" if divisor == 1 else f" // {divisor}"


def _steps(extent: int) -> Iterator[int]:
    """By which an axis of this length might change."""
    divisors = (step for step in range(1, min(extent, 1 << 16)) if extent % step == 0)
    return itertools.islice(divisors, _MOST_STEPS)
