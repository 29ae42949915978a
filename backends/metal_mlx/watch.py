"""The `mlx.core` that a candidate sees. It records launches, fills and views, and refuses the rest.

Its arrays have no values. So `run` cannot compute, evaluate early or keep an answer, and the only
work that reaches the GPU is what the judge builds from the record.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import mlx.core as mx

from autoresearch.backend import Run
from autoresearch.errors import Rejection
from autoresearch.judge.guards import library_work
from autoresearch.trial import Status

from .recipe import Input, Launch, Plain, Recipe, Step, Value

_VIEW_METHODS = "flatten moveaxis reshape squeeze swapaxes transpose view".split()
_VIEWS = (*_VIEW_METHODS, "broadcast_to", "expand_dims", "unflatten")
_FILLS = [name + like for name in ("empty", "full", "ones", "zeros") for like in ("", "_like")]
_HARMLESS = ("Dtype", "cpu", "finfo", "gpu", "iinfo", "issubdtype")
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_ON_VALUES = "abs neg invert eq ne lt le gt ge bool int float index array dlpack setitem".split()


class Sealed:
    """Stands in for `mx.array`."""

    __slots__ = ("_value",)
    _value: Value

    def __init__(self, val: Any, dtype: mx.Dtype | None = None) -> None:
        if isinstance(val, Sealed):
            self._value = val.astype(dtype or val.dtype)._value
        else:
            constant = mx.array(_plain(val, "mx.array"), dtype)
            self._value = Value(Plain(make=lambda: constant), constant.shape, constant.dtype)

    shape = property(lambda self: self._value.shape)
    dtype = property(lambda self: self._value.dtype)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: functools.reduce(operator.mul, self.shape, 1))
    itemsize = property(lambda self: self.dtype.size)
    nbytes = property(lambda self: self.size * self.itemsize)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    def astype(self, dtype: mx.Dtype) -> "Sealed":
        return self if dtype == self.dtype else _refuse("astype")

    def __getitem__(self, index: Any) -> "Sealed":
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
            _refuse("indexing that gathers values")
        return _view(operator.getitem, self, index)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator["Sealed"]:
        return map(self.__getitem__, range(len(self)))

    def __hash__(self) -> int:
        return id(self)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(mx.array, name):
            _refuse(f"array.{name}")
        raise AttributeError(f"an array has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"array of {self.dtype}{list(self.shape)}"


class _Refusing:
    """A function or submodule of MLX, which may be named but not called."""

    def __init__(self, name: str, real: object, **allowed: object) -> None:
        self._name, self._names = name, dir(real)
        self._inner = lambda inner: _Refusing(f"{name}.{inner}", getattr(real, inner))
        vars(self).update(allowed)

    def __getattr__(self, name: str) -> Any:
        if name not in self._names or name.startswith("_"):
            raise AttributeError(f"{self._name} has no attribute {name!r}")
        return self._inner(name)

    def __call__(self, *args: object, **keywords: object) -> NoReturn:
        _refuse(self._name)


def imports(metal_kernel: Callable[..., Any]) -> Mapping[str, object]:
    """The modules for a candidate whose launches go to `metal_kernel`."""
    fast = _Refusing("mx.fast", mx.fast, metal_kernel=functools.partial(_Kernel, metal_kernel))
    facts = {
        name: value
        for name, value in vars(mx).items()
        if name in (*_HARMLESS, "newaxis", "__version__")
        or isinstance(value, mx.Dtype | mx.DtypeCategory | float)
    }
    views = {name: functools.partial(_view, getattr(mx, name)) for name in _VIEWS}
    fills = {name: functools.partial(_fill, name) for name in _FILLS if hasattr(mx, name)}
    core = _Refusing(
        "mx",
        mx,
        array=Sealed,
        astype=Sealed.astype,
        contiguous=_contiguous,
        fast=fast,
        metal=_Refusing("mx.metal", mx.metal, is_available=lambda: True),
        **(facts | views | fills),
    )
    return {"mlx": SimpleNamespace(core=core), "mlx.core": core, "mlx.core.fast": fast}


def record(run: Run, inputs: Sequence[Any]) -> Recipe:
    """Call `run` with stand-ins for the arrays among `inputs`."""
    given: dict[Step, mx.array] = {}
    arguments = list(inputs)
    for place, value in enumerate(inputs):
        if isinstance(value, mx.array):
            given[step := Input()] = value
            arguments[place] = _sealed(Value(step, value.shape, value.dtype))
    result = run(*arguments)
    results = result if type(result) is tuple else (result,)
    for item in results:
        if type(item) is not Sealed:
            hint = ": take the outputs out of a launch's list" if type(item) is list else ""
            message = f"it returned a {type(item).__name__}, not a plain array on the device{hint}"
            raise Rejection(Status.WRONG, message)
    return Recipe(given, [item._value for item in results])


class _Kernel:
    def __init__(
        self,
        metal_kernel: Callable[..., Any],
        name: str,
        input_names: Sequence[str],
        output_names: Sequence[str],
        source: str,
        header: str = "",
        ensure_row_contiguous: bool = True,
        atomic_outputs: bool = False,
        **options: object,
    ) -> None:
        self._kernel = metal_kernel(
            name=name,
            input_names=input_names,
            output_names=output_names,
            source=source,
            header=header,
            ensure_row_contiguous=ensure_row_contiguous,
            atomic_outputs=atomic_outputs,
            **options,
        )
        self._multiplies_matrices = "simdgroup_multiply" in header + source
        self._assumes_contiguous = [
            not ensure_row_contiguous and f"{name}_strides" not in source for name in input_names
        ]

    def __call__(
        self,
        *,
        inputs: Sequence[Any],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[mx.Dtype],
        grid: Sequence[int],
        threadgroup: Sequence[int],
        template: Sequence[tuple[str, object]] | None = None,
        init_value: float | None = None,
        verbose: bool = False,
        stream: object = None,
    ) -> list[Sealed]:
        _require_default(stream)
        grid, threadgroup = _whole(grid), _whole(threadgroup)
        if min(*grid, *threadgroup) < 1:  # MLX would hand this to the driver unchecked.
            message = f"it is never launched: its grid is {grid}, in groups of {threadgroup}"
            raise Rejection(Status.WRONG, message)
        if len(output_shapes) != len(output_dtypes):
            raise ValueError("output_shapes and output_dtypes must be of one length")
        if not all(isinstance(x, Sealed | int | float) for x in inputs):
            raise TypeError("each of a launch's inputs must be an array or a number")
        sources = tuple((x if type(x) is Sealed else Sealed(x))._value for x in inputs)
        flagged = zip(sources, self._assumes_contiguous, strict=False)
        step = Launch(
            sources=sources,
            kernel=self._kernel,
            shapes=tuple(map(_whole, output_shapes)),
            dtypes=tuple(output_dtypes),
            init_value=init_value,
            keywords={"grid": grid, "threadgroup": threadgroup, "template": list(template or ())},
            multiplies_matrices=self._multiplies_matrices,
            assumes_contiguous=tuple(source for source, flag in flagged if flag),
        )
        outputs = enumerate(zip(step.shapes, step.dtypes, strict=True))
        return [_sealed(Value(step, shape, dtype, place)) for place, (shape, dtype) in outputs]


def _refuse(operation: str) -> NoReturn:
    raise library_work(operation)


def _require_default(stream: object) -> None:
    if stream is not None and stream is not mx.gpu:
        _refuse("a stream of its own, or the CPU")


def _sealed(value: Value) -> Sealed:
    array = object.__new__(Sealed)
    array._value = value
    return array


def _whole(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, sizes))


def _plain(value: Any, operation: str) -> Any:
    """A copy of an argument that must hold no array."""
    if isinstance(value, list | tuple):
        return [_plain(item, operation) for item in value]
    is_plain = isinstance(value, int | float | mx.Dtype | None)
    return value if is_plain else _refuse(f"{operation} of an array")


def _twin(array: Sealed) -> mx.array:
    """Never evaluated. From it MLX works out a shape, and raises what it would for a user."""
    return mx.zeros(array.shape, array.dtype)


def _fill(name: str, *args: Any, **keywords: Any) -> Sealed:
    _require_default(keywords.pop("stream", None))
    model = [_twin(args[0])] if name.endswith("_like") else []
    others = _plain(args[len(model) :], f"mx.{name}")
    named = {key: _plain(value, f"mx.{name}") for key, value in keywords.items()}
    make = functools.partial(getattr(mx, name), *model, *others, **named)
    twin = make()
    return _sealed(Value(Plain(make=make, filled_bytes=twin.nbytes), twin.shape, twin.dtype))


def _view(function: Callable[..., mx.array], array: Sealed, *args: Any, **keywords: Any) -> Sealed:
    _require_default(keywords.pop("stream", None))

    def make(source: mx.array) -> mx.array:
        return function(source, *args, **keywords)

    twin = make(_twin(array))
    return _sealed(Value(Plain(sources=(array._value,), make=make), twin.shape, twin.dtype))


def _contiguous(array: Sealed) -> Sealed:
    # MLX would copy an input, but only because the judge's lie inside larger buffers.
    return _view(mx.contiguous, array) if isinstance(array._value.step, Plain) else array


def _view_method(name: str) -> Callable[..., Sealed]:
    return lambda *args, **keywords: _view(getattr(mx.array, name), *args, **keywords)


def _refused_method(name: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: _refuse(f"array.__{name}__")


for _name in _VIEW_METHODS:
    setattr(Sealed, _name, _view_method(_name))
for _name in (*_ON_VALUES, *_OPERATORS, *(f"r{name}" for name in _OPERATORS)):
    setattr(Sealed, f"__{_name}__", _refused_method(_name))
