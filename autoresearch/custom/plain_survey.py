"""From a function and its example inputs to a task: its sizes, its domains, and its flaws."""

import ast
import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from autoresearch.backend import Arrays, Backend, Run
from autoresearch.custom import domains, user_file
from autoresearch.custom.definition import Definition, Domain, Flaw, Input, Plain
from autoresearch.custom.drawing import bounds, whole_range
from autoresearch.custom.flaws import Trial, ignoring
from autoresearch.custom.scales import with_scales
from autoresearch.custom.sizes import Prober, Shapes
from autoresearch.custom.source import module_name
from autoresearch.custom.tasks import PlainTask, eager_run, example
from autoresearch.dtypes import BYTES, DTYPES
from autoresearch.errors import UsageError
from autoresearch.judge.values import DISTRIBUTIONS
from autoresearch.operations import Blank, Example, Operation, Operations, Trace, UserFile

# In elements and FLOPs: where flaws are sought, and the most that the host is asked to compute.
_TRIAL, _MOST = (1 << 18, 1 << 26), (1 << 25, 1 << 33)
_UNPACKED = {"none": "{}", "sequence": "tuple({})", "dict": "tuple({}.values())"}


class PlainSurvey:
    def __init__(
        self,
        backend: Backend,
        arrays: Arrays,
        operations: Operations,
        bare: Definition,
        file: UserFile,
        dtype: str | None,
    ) -> None:
        self._backend, self._arrays, self._operations = backend, arrays, operations
        self._file, self._reading = file, operations.read(file)
        given, self._values = zip(*self._reading.inputs or [("", None)], strict=True)
        self._names = user_file.argument_names(given, [file.operation, *self._reading.names])
        self._forms, dtype = _forms(self._names, self._values, dtype)
        self._bare = replace(bare, dtype=dtype)
        self._warnings = list(self._reading.warnings)

    def run(self) -> Definition:
        whole = self._in_users_module("{}")
        trace = self._operations.load(lambda: whole).trace(self._forms)
        self._check_outputs(trace)
        # A second call shows a cache. It needs a new load, since each remembers its traces.
        self._operations.load(lambda: whole).trace(self._forms)
        tail = self._tail(_UNPACKED[trace.container])
        baselines = user_file.baselines(self._bare.source, tail, self._backend)
        self._bare = replace(self._bare, baselines=baselines)
        if self._reading.rehearse:
            self._warnings += self._reading.rehearse(baselines[0], self._forms)
        operation = self._operations.load(lambda: eager_run(baselines[0]))
        prober = Prober(operation.trace, self._names, self._forms)
        # A trace takes sizes that real arrays do not, as in `x[torch.arange(len(y)), y]`.
        together = functools.partial(prober.varied, together=True)
        for shapes in (prober.varied, together, prober.fixed):
            plain = self._planned(shapes(), operation, trace)
            if not self._is_small(plain):
                return self._untried(plain)
            plain = self._with_domains(plain)
            if all(self._runs(case) for case in self._cases(plain)):
                break
        plain = self._loosened(with_scales(plain, self._trial))
        plain = replace(plain, separable=self._is_separable(plain))
        flaws = self._flaws(plain, self._in_users_module(_UNPACKED[trace.container]))
        return replace(self._bare, plain=plain, flaws=tuple(flaws), warnings=tuple(self._warnings))

    def _tail(self, unpacked: str) -> str:
        call = unpacked.format(self._reading.call(self._names))
        return user_file.wrapper(self._reading.prelude, self._names, call)

    def _in_users_module(self, unpacked: str) -> Run:
        """The operation with all of its file around it, and with the user's line numbers."""
        namespace = dict(self._file.namespace)
        exec(compile(self._tail(unpacked), module_name(""), "exec"), namespace)
        run: Run = namespace["_run"]
        return run

    def _check_outputs(self, trace: Trace) -> None:
        for blank in trace.outputs:
            if blank.dtype not in BYTES or not all(blank.shape):
                kind = f"{blank.dtype}{list(blank.shape)}"
                raise UsageError(f"it returns {kind}: give elements, in {', '.join(BYTES)}")
        if not trace.outputs:
            raise UsageError("it returns no array: return its results, in a tuple if several")

    def _planned(self, shapes: Shapes, operation: Operation, trace: Trace) -> Plain:
        inputs = []
        for at, (name, value) in enumerate(zip(self._names, self._values, strict=True)):
            if isinstance(form := self._forms[at], Blank):
                domain = self._choices[name][0]
                inputs.append(Input(name, shapes.axes[at], form.dtype, domain, value.attribute))
            elif name in self._choices and self._keeps_shapes(at, operation, trace):
                inputs.append(Input(name, domain=self._choices[name][0]))
            else:
                inputs.append(Input(name, literal=_literal(name, value)))
        sizes = {size.name: size.example for size in shapes.sizes}
        capped = tuple(domains.with_caps(one, inputs, sizes) for one in inputs)
        return Plain(capped, shapes.outputs, shapes.sizes, shapes.terms, trace.tf32, trace.chooses)

    @functools.cached_property
    def _choices(self) -> dict[str, list[Domain]]:
        choices = {}
        for name, value, form in zip(self._names, self._values, self._forms, strict=True):
            if isinstance(form, Blank):
                choices[name] = domains.choices_for_array(value.sample, form.dtype)
            elif type(value) is float and value and math.isfinite(value):
                choices[name] = domains.choices_for_scalar(value)
        return choices

    def _keeps_shapes(self, at: int, operation: Operation, trace: Trace) -> bool:
        try:
            other = operation.trace(
                [*self._forms[:at], self._values[at] / 2, *self._forms[at + 1 :]]
            )
        except Exception:
            return False
        return other.outputs == trace.outputs

    def _task(self, plain: Plain) -> PlainTask:
        workload = example(replace(self._bare, plain=plain), self._backend)
        assert isinstance(workload, PlainTask)
        return workload

    def _trial(self, plain: Plain) -> Trial:
        return Trial(self._task(plain).miniature(), self._arrays)

    def _is_small(self, plain: Plain) -> bool:
        smallest = self._task(plain).miniature()
        return smallest.largest <= _MOST[0] and smallest.flops <= _MOST[1]

    def _untried(self, plain: Plain) -> Definition:
        """With nothing known of the domain, the values stay within the examples'."""
        plain = self._using(plain, {name: each[-1] for name, each in self._choices.items()})
        warning = (
            "its sizes cannot be cut to what the host computes, so it was not tried for flaws, "
            "and its inputs stay within the examples' range"
        )
        return replace(self._bare, plain=plain, warnings=(*self._warnings, warning))

    def _using(self, plain: Plain, chosen: dict[str, Domain]) -> Plain:
        inputs = (_within(one, chosen.get(one.name)) for one in plain.inputs)
        return replace(plain, inputs=tuple(inputs))

    def _with_domains(self, plain: Plain) -> Plain:
        def works(chosen: dict[str, Domain]) -> bool:
            trial = self._trial(self._using(plain, chosen))
            return all(self._gives_numbers(trial, each) for each in DISTRIBUTIONS)

        return self._using(plain, domains.widest(self._choices, works))

    def _gives_numbers(self, trial: Trial, distribution: str) -> bool:
        workload, xp = trial.workload, self._arrays.xp
        assert isinstance(workload, PlainTask)
        inputs = trial.draw(distribution)
        for at, one in enumerate(workload.plain.inputs):
            if one.axes is None and one.literal is None:
                # Both ends may be whole numbers, as a negative base needs of its exponent.
                low, high = bounds(one.domain)
                tried = (low, high, low + (high - low) / math.pi)
                inputs[at] = tried[DISTRIBUTIONS.index(distribution) % len(tried)]
        try:
            outputs = workload.evaluate(inputs)
        except Exception:
            return False
        return not any(xp.any(xp.isnan(output)) for output in outputs)

    def _cases(self, plain: Plain) -> Iterator[PlainTask]:
        workload = self._task(plain)
        for sizes in workload.awkward_sizes()[:3] if plain.sizes else ():
            yield workload.resized(sizes)
        smallest = workload.miniature()
        for name in smallest.size_names:
            yield smallest.resized(smallest.valid(smallest.sizes | {name: 2}))

    def _runs(self, case: PlainTask) -> bool:
        """With its integers at their highest: on a card, one out of range would end the judge."""
        if case.largest > _MOST[0] or case.flops > _MOST[1]:
            return True
        inputs = Trial(case, self._arrays).draw()
        for one, value in zip(case.plain.inputs, inputs, strict=True):
            if one.axes and one.dtype not in DTYPES and one.domain.order == "any":
                value[value == value.max()] = whole_range(one.domain, case.sizes)[1] or value.max()
        try:
            shapes = [tuple(output.shape) for output in case.evaluate(inputs)]
        except Exception:
            return False
        return shapes == [case.shape(output) for output in case.outputs]

    def _loosened(self, plain: Plain) -> Plain:
        """Without the caps that bound no index, which would leave few values at small sizes."""
        for at, one in enumerate(plain.inputs):
            for cap in one.domain.caps[1:]:
                domain = plain.inputs[at].domain
                fewer = replace(domain, caps=tuple(each for each in domain.caps if each != cap))
                inputs = (*plain.inputs[:at], replace(one, domain=fewer), *plain.inputs[at + 1 :])
                if all(map(self._runs, self._cases(looser := replace(plain, inputs=inputs)))):
                    plain = looser
        return plain

    def _is_separable(self, plain: Plain) -> bool:
        workload, xp = self._task(replace(plain, separable=True)).miniature(), self._arrays.xp
        first = {output.axes[:1] for output in workload.outputs}
        rows = next((size for size in plain.sizes if first == {(size.name,)}), None)
        if rows is None or rows.least > 1:
            return False
        workload = workload.resized({rows.name: 5})
        inputs, divided = Trial(workload, self._arrays).draw(), workload.chunked
        try:
            whole = workload.evaluate(inputs)
            for part in (slice(0, 1), slice(1, 5)):
                pairs = zip(workload.inputs, inputs, strict=True)
                some = workload.evaluate([x[part] if o in divided else x for o, x in pairs])
                for a, b in zip(some, (each[part] for each in whole), strict=True):
                    a, b = xp.astype(a, xp.float64), xp.astype(b, xp.float64)
                    near = xp.abs(a - b) <= 1e-10 * (xp.abs(b) + xp.mean(xp.abs(xp.atan(b))))
                    if a.shape != b.shape or not xp.all(near | (a == b)):
                        return False
        except Exception:
            return False
        return True

    def _flaws(self, plain: Plain, whole: Run) -> list[Flaw]:
        trial = Trial(self._task(plain).shrunk(*_TRIAL), self._arrays)
        if flaws := list(trial.flaws()):
            return flaws
        inputs = trial.draw()
        kept = trial.call(eager_run(self._bare.baselines[0]), inputs)
        if not trial.same(kept, trial.call(whole, inputs)):
            raise UsageError(
                f"{self._bare.title} depends on a top-level statement that names nothing that it "
                "uses, such as a setting or a seed: move that into it, or make its values inputs"
            )
        state = {one.name for one in plain.inputs if one.attribute}
        arrays = trial.workload.array_inputs
        # Such as a bias before a norm. Any value of it is then right, so no wrong kernel passes.
        small = self._trial(plain)
        idle = [o.name for o in arrays if o.name in state and small.ignored([o])]
        if idle:
            self._warnings.append(f"the result does not depend on {', '.join(idle)}")
        suspects = [o for o in arrays if o.name not in state and small.ignored([o])]
        return trial.ignored(suspects) + list(self._ignored_scalars(plain, small))

    def _ignored_scalars(self, plain: Plain, trial: Trial) -> Iterator[Flaw]:
        """Only those that change no bit in float64: the judge may rightly not see a small `eps`."""
        workload = trial.workload
        assert isinstance(workload, PlainTask)

        def matters(at: int, distribution: str) -> bool:
            inputs, ends = trial.draw(distribution), bounds(plain.inputs[at].domain)
            calls = ([*inputs[:at], end, *inputs[at + 1 :]] for end in ends)
            return not trial.same(*map(workload.evaluate, calls))

        for at, one in enumerate(plain.inputs):
            varies = one.axes is None and one.domain.low != one.domain.high
            if varies and not any(matters(at, each) for each in DISTRIBUTIONS):
                yield ignoring(one.name)


def _within(one: Input, domain: Domain | None) -> Input:
    """A float that cannot vary is a literal, since a kernel that builds it in would pass."""
    if domain is None or one.literal is not None:
        return one
    if one.axes is None and domain.low == domain.high:
        return Input(one.name, literal=repr(domain.mean))
    return replace(one, domain=replace(domain, caps=one.domain.caps))


def _forms(
    names: list[str], values: tuple[Any, ...], dtype: str | None
) -> tuple[list[object], str]:
    """`dtype` takes the place of the one that most of the examples' elements have."""
    blanks = {n: v.blank for n, v in zip(names, values, strict=True) if isinstance(v, Example)}
    for name, value in zip(names, values, strict=True):
        if name not in blanks:
            _literal(name, value)
    if not blanks:
        raise UsageError("its example inputs hold no array")
    elements = Counter[str]()
    for blank in blanks.values():
        elements[blank.dtype] += math.prod(blank.shape) * ("float" in blank.dtype)
    usual = next(iter((+elements).most_common(1)), ("float32", 0))[0]
    forms = list(values)
    for name, blank in blanks.items():
        own = dtype if dtype and blank.dtype == usual else blank.dtype
        if own not in BYTES:
            mend = "add task.dtype=float32" if own == usual else f"use {', '.join(BYTES)}"
            raise UsageError(f"`{name}` is {own}, which no kernel here takes: {mend}")
        if not all(blank.shape):
            raise UsageError(f"`{name}` is empty: give it elements")
        forms[names.index(name)] = replace(blank, dtype=own)
    return forms, dtype or usual


def _literal(name: str, value: object) -> str:
    try:
        if ast.literal_eval(repr(value)) == value:
            return repr(value)
    except (ValueError, SyntaxError, RuntimeError):
        pass
    raise UsageError(
        f"`{name}` is a {type(value).__name__}: give the framework's own arrays, finite numbers, "
        "strings or None, each as an argument of its own, and build anything else into the "
        "operation"
    )
