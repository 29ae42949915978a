"""Stands between some code and MLX, which has no hook of its own for that."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import mlx.core as mx

from .fused import IN_STEPS

Handler: TypeAlias = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Gets the name, the function and the arguments of each call, and gives its result."""

DTYPE = "dtype"
"""Reading an array's dtype counts as a call, since code may branch on it."""

# These take functions or streams, or make no array.
_LEFT_ALONE = frozenset(
    """async_eval checkpoint compile disable_compile enable_compile eval export_function grad jvp
    load stream value_and_grad vjp vmap __init__ __iter__ __len__ __array__ __dlpack__ __repr__
    __getstate__ __setstate__ item tolist""".split()
)
_handlers: list[Handler | None] = [None]


@contextlib.contextmanager
def intercepted(handler: Handler | None) -> Iterator[None]:
    """What is imported from MLX meanwhile goes to the handler of any later time, too."""
    _handlers.append(handler)
    for owner, name, _, stand_in in _stand_ins():
        setattr(owner, name, stand_in)
    try:
        yield
    finally:
        for owner, name, real, _ in _stand_ins():
            setattr(owner, name, real)
        _handlers.pop()


@functools.cache
def _stand_ins() -> list[tuple[object, str, object, object]]:
    dtype, at = vars(mx.array)[DTYPE], vars(mx.array)["at"]
    return [
        (mx.array, DTYPE, dtype, property(_passing(DTYPE, dtype.fget))),
        (mx.array, "at", at, property(functools.partial(_At, at.fget))),
        *(
            (owner, name, real, _passing(name, real))
            for owner in (mx, mx.fast, mx.fft, mx.linalg, mx.array)
            for name, real in vars(owner).items()
            if type(real).__name__ in ("nb_func", "nb_method") and name not in _LEFT_ALONE
        ),
    ]


@dataclass(frozen=True)
class _At:
    """Makes `array.at[index].add(values)` one call, which shows all three."""

    real: Callable[[mx.array], Any]
    array: mx.array
    index: object = None

    def __getitem__(self, index: object) -> "_At":
        return _At(self.real, self.array, index)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def update(array: mx.array, index: object, values: object) -> Any:
            return getattr(self.real(array)[index], name)(values)

        return functools.partial(_passing(f"at.{name}", update), self.array, self.index)


def _passing(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **keywords: Any) -> Any:
        if (handler := _handlers[-1]) is None:
            return real(*args, **keywords)
        if name in IN_STEPS:
            return IN_STEPS[name](*args, **keywords)
        _handlers.append(None)  # The handler's own calls are not the code's.
        try:
            return handler(name, real, args, keywords)
        finally:
            _handlers.pop()

    return call
