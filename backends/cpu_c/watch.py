"""The NumPy that a candidate sees: it allocates, fills and takes views, and refuses to compute."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from autoresearch.backend import Ledger
from autoresearch.judge.guards import library_work

_VIEWS = {"ravel", "reshape", "squeeze", "swapaxes", "transpose", "view"}
_FACTS = {"T", "mT", "dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides"}
_CASTS = {"float32", "float64", "int8", "int32", "int64", "uint8", "uint32", "dtype", "finfo"}


class Watch:
    """Stands in for the module `numpy`."""

    ledger: Ledger | None = None
    """None outside a watched call, when allocations are plain ones."""

    def __getattr__(self, name: str) -> Any:
        real = getattr(np, name)
        if name in _CASTS or isinstance(real, float | str | None):
            return real
        if name == "ndarray":
            return _AnyArray
        if name in _VIEWS - {"ravel"} or name in ("asarray", "ascontiguousarray"):
            return lambda array, *args, **keywords: _view(name, array, *args, **keywords)
        return _Refusing(f"numpy.{name}", real)

    def empty(self, shape: Any, dtype: Any = float, order: str = "C") -> Any:
        if Watch.ledger is None:
            return np.empty(shape, dtype, order)  # type: ignore[call-overload]
        count = math.prod(shape) if isinstance(shape, tuple | list) else shape
        raw = Watch.ledger.allocate(count * np.dtype(dtype).itemsize)
        return raw.view(dtype).reshape(shape, order=order).view(Sealed)

    def full(self, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
        array = self.empty(shape, dtype or type(fill_value))
        array.fill(fill_value)
        return array

    def zeros(self, shape: Any, dtype: Any = float) -> Any:
        return self.full(shape, 0, dtype)

    def ones(self, shape: Any, dtype: Any = float) -> Any:
        return self.full(shape, 1, dtype)

    def empty_like(self, array: Any, dtype: Any = None) -> Any:
        return self.empty(array.shape, dtype or array.dtype)

    def full_like(self, array: Any, fill_value: Any, dtype: Any = None) -> Any:
        return self.full(array.shape, fill_value, dtype or array.dtype)

    def zeros_like(self, array: Any, dtype: Any = None) -> Any:
        return self.full_like(array, 0, dtype)

    def ones_like(self, array: Any, dtype: Any = None) -> Any:
        return self.full_like(array, 1, dtype)


def _refuse(operation: str) -> NoReturn:
    if Watch.ledger:
        Watch.ledger.refuse(operation)
    raise library_work(operation)


class _Refusing:
    """A function or submodule of NumPy, which may be named but not called."""

    def __init__(self, name: str, real: object) -> None:
        self._name = name
        if isinstance(real, type) and issubclass(real, np.generic):
            self.dtype = np.dtype(real)

    def __getattr__(self, name: str) -> "_Refusing":
        return _Refusing(f"{self._name}.{name}", None)

    def __call__(self, *args: object, **keywords: object) -> NoReturn:
        _refuse(self._name)


class _IsArray(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, np.ndarray)


class _AnyArray(metaclass=_IsArray):
    """`numpy.ndarray` for `isinstance` and annotations, without its unbound methods."""


class Sealed(np.ndarray):
    """An array whose values only C code can reach."""

    def __array_ufunc__(self, ufunc: Any, *args: Any, **keywords: Any) -> NoReturn:
        _refuse(f"numpy.{ufunc.__name__}")

    def __array_function__(self, func: Any, *args: Any, **keywords: Any) -> NoReturn:
        _refuse(f"numpy.{func.__name__}")

    def __getitem__(self, index: Any) -> Any:
        return _shared(self, plain(self)[index], "indexing that reads values")

    def __setitem__(self, index: Any, value: Any) -> None:
        if not isinstance(value, int | float | np.generic):
            _refuse("copying an array")
        plain(self)[index] = value

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"array of {self.dtype}{list(self.shape)}"

    __str__ = __repr__


def plain(value: Any) -> Any:
    return np.ndarray.view(value, np.ndarray) if type(value) is Sealed else value


def _shared(source: Any, result: Any, operation: str) -> Any:
    """`result`, sealed, provided that it is a view of `source`."""
    if not isinstance(result, np.ndarray):
        _refuse(operation)
    if result.size and not np.may_share_memory(plain(source), result):
        _refuse(f"{operation}, which copied")
    return result.view(Sealed)


def _view(name: str, array: Any, *args: Any, **keywords: Any) -> Any:
    result = getattr(np, name)(plain(array), *args, **keywords)
    return _shared(array, result, f"numpy.{name}") if type(array) is Sealed else result


def _view_method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **keywords: _shared(
        self, getattr(plain(self), name)(*args, **keywords), f"ndarray.{name}"
    )


def _refused_attribute(name: str) -> property:
    return property(lambda _: _refuse(f"ndarray.{name}"))


for _name in dir(np.ndarray):
    if _name in _VIEWS:
        setattr(Sealed, _name, _view_method(_name))
    elif not _name.startswith("_") and _name not in _FACTS | {"fill"}:
        setattr(Sealed, _name, _refused_attribute(_name))
