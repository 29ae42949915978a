"""Verifies without a card, in Triton's interpreter, mended where it differs from one."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import ml_dtypes
import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.language.extra import cuda, libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter

from autoresearch.backend import Arrays, Batch, Inputs, Ledger, Run
from autoresearch.errors import Rejection
from autoresearch.trial import Status

from . import extensions, helper, watch
from .arrays import TorchArrays
from .failures import classify
from .standin import StandIn

_TF32_BITS = np.uint32(0xFFFFE000)
_FLOAT8 = {
    tl.float8e4nv: ml_dtypes.float8_e4m3fn,
    tl.float8e5: ml_dtypes.float8_e5m2,
    tl.float8e4b8: ml_dtypes.float8_e4m3fnuz,
    tl.float8e5b16: ml_dtypes.float8_e5m2fnuz,
}
_AS_IN_NUMPY = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh exp exp2 expm1 floor fmod hypot "
    "isinf isnan log log10 log1p log2 nextafter pow signbit sin sinh sqrt tan tanh trunc"
)
_AS_IN_TORCH = {"erf": "erf", "erfc": "erfc", "erfinv": "erfinv", "lgamma": "gammaln"}
_LIBDEVICE: dict[str, Any] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{
        name: lambda x, same=same: getattr(torch.special, same)(torch.from_numpy(x.copy())).numpy()
        for name, same in _AS_IN_TORCH.items()
    },
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "nearbyint": np.rint,
    "fast_expf": np.exp,
    "fast_logf": np.log,
}


class InterpreterRuntime:
    classify = staticmethod(classify)

    def __init__(self, traits: dict[str, int], gfx: str | None) -> None:
        self.arrays: Arrays = TorchArrays("cpu")
        self.imports: Mapping[str, object] = extensions.imports(nvidia=not gfx)
        self._launches = 0
        # Two processors, so that a persistent kernel loops at small sizes.
        StandIn().imitate(traits | {"processors": 2}, gfx)
        _excuse_other_languages()
        np.seterr(all="ignore")
        _mend_narrow_floats()
        _mend_loop_bounds()
        _mend_scalar_masks()
        _imitate_tf32()
        _imitate_libdevice()
        _ignore_overlap()
        _patch_once_a_launch()
        _combine_whole_slices()
        launch = interpreter.GridExecutor.__call__

        def counted(*args: Any, **keywords: Any) -> None:
            self._launches += 1
            with _disable_current_modes():  # The interpreter's own copies are not the kernel's.
                launch(*args, **keywords)

        interpreter.GridExecutor.__call__ = counted
        own = [watch, watch.Operations, TorchArrays, InterpreterRuntime]
        self.protected: Sequence[object] = [torch, torch.cuda, torch.Tensor, torch.cuda.Event, *own]

    def verify(self, run: Run, inputs: Inputs, ledger: Ledger | None) -> object:
        if ledger is None:
            return run(*inputs)
        self._launches = 0
        with watch.watching(ledger, "cpu"):
            result = run(*inputs)
        ledger.launches = self._launches
        return result

    def time(self, run: Run, slots: Sequence[Inputs], ledgers: Sequence[Ledger | None]) -> Batch:
        raise RuntimeError("an interpreter's time is never a kernel's speed")


def _excuse_other_languages() -> None:
    def excuse(*_: object, **__: object) -> NoReturn:
        raise Rejection(Status.NOT_RUN, "only a card can run CUDA C++ or Gluon")

    triton.JITFunction.run = excuse  # Of its kinds, only Gluon's is not interpreted.
    for owner, name in ((helper._CudaFunction, "__init__"), (helper, "cuda_call")):
        setattr(owner, name, excuse)
    extensions.skip_launches(excuse)


def _mend_narrow_floats() -> None:
    """The interpreter computes on bfloat16's raw bits, and rounds wrongly to it and to float8."""
    numpy_type, convert = interpreter._get_np_dtype, interpreter._convert_float

    def mended_type(kind: Any) -> Any:
        return np.dtype(ml_dtypes.bfloat16) if kind.scalar == tl.bfloat16 else numpy_type(kind)

    def mended_convert(data: Any, source: Any, target: Any, rounding: Any) -> Any:
        if not {source, target} & {tl.bfloat16, *_FLOAT8} or tl.float8e4b15 in (source, target):
            return convert(data, source, target, rounding)
        exact = data.view(_FLOAT8.get(source, data.dtype)).astype(np.float64)
        if kind := _FLOAT8.get(target):  # A card saturates.
            most = float(ml_dtypes.finfo(kind).max)
            exact = np.asarray(exact.clip(-most, most))
        rounded = exact.astype(kind or mended_type(target))
        if rounding is not None and rounding.name == "RTZ":
            rounded.view(f"u{rounded.itemsize}")[abs(rounded.astype(np.float64)) > abs(exact)] -= 1
        return rounded

    memory = interpreter._interpreter

    def bits(data: Any) -> Any:  # The compiled loads and stores know only NumPy's own types.
        return data.view(np.uint16) if data.dtype == ml_dtypes.bfloat16 else data

    def load(pointers: Any, mask: Any, other: Any, kind: Any) -> Any:
        return memory.load(pointers, mask, bits(other), bits(np.empty(0, kind)).dtype).view(kind)

    def store(pointers: Any, values: Any, mask: Any) -> None:
        memory.store(pointers, bits(values), mask)

    interpreter._interpreter = SimpleNamespace(**vars(memory) | {"load": load, "store": store})
    interpreter._get_np_dtype, interpreter._convert_float = mended_type, mended_convert
    interpreter.InterpreterBuilder.get_bf16 = lambda _, value: interpreter.TensorHandle(
        np.array([value], ml_dtypes.bfloat16), tl.bfloat16
    )


def _mend_loop_bounds() -> None:
    """Triton 3.6 calls `int` on an array of one element, which NumPy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def mended(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


def _mend_scalar_masks() -> None:
    """A comparison of scalars, once broadcast, takes its operands' type. Triton 3.9 refuses it."""
    splat = interpreter.InterpreterBuilder.create_splat

    def mended(builder: Any, kind: Any, scalar: Any) -> Any:
        if scalar.data.dtype == np.bool_:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(builder, kind, scalar)

    interpreter.InterpreterBuilder.create_splat = mended


def _patch_once_a_launch() -> None:
    """The interpreter patches the language anew at each inner call, which is most of its time."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes: dict[int, Any] = {}

    def once(function: Any) -> Any:
        if (module := id(function.__globals__)) not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    def afresh(*args: Any, **keywords: Any) -> None:
        scopes.clear()
        launch(*args, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = once, afresh


class _Branches(Exception):
    """A combining function asked whether a whole slice is true."""


def _combine_whole_slices() -> None:
    """The interpreter calls a reduction's or scan's own function once an element, for minutes."""

    def strict(tensor: Any) -> bool:
        if tensor.handle.data.size > 1:
            raise _Branches
        return bool(tensor.handle.data)

    def combined(job: Any, tensors: Any, *sides: list[Any]) -> list[Any]:
        kinds = [tensor.dtype for tensor in tensors]
        with mock.patch.object(tl.tensor, "__bool__", strict):
            result = job.combine_fn.fn(*(x for s in sides for x in map(job.to_tensor, s, kinds)))
        return [each.handle.data for each in (result if isinstance(result, tuple) else [result])]

    def reduce(job: Any, tensors: Any) -> list[Any]:
        rows = [np.moveaxis(tensor.handle.data, job.axis, 0) for tensor in tensors]
        while len(rows[0]) > 1:
            rows = combined(job, tensors, [x[::2] for x in rows], [x[1::2] for x in rows])
        results = (np.moveaxis(x, 0, job.axis) if job.keep_dims else x[0] for x in rows)
        return [job.to_tensor(x, each.dtype) for x, each in zip(results, tensors, strict=True)]

    def scan(job: Any, tensors: Any) -> list[Any]:
        rows = [np.moveaxis(tensor.handle.data, job.axis, 0) for tensor in tensors]
        for step in (1 << bits for bits in range(len(rows[0]).bit_length() - 1)):
            later = combined(job, tensors, [np.roll(x, step, 0) for x in rows], rows)
            rows = [np.concatenate([x[:step], y[step:]]) for x, y in zip(rows, later, strict=True)]
        results = (np.ascontiguousarray(np.moveaxis(x, 0, job.axis)) for x in rows)
        return [job.to_tensor(x, each.dtype) for x, each in zip(results, tensors, strict=True)]

    def first(quick: Any, slow: Any) -> Any:
        def method(job: Any, tensors: Any) -> Any:
            if job.axis is not None:
                with contextlib.suppress(_Branches):
                    return quick(job, tensors)
            return slow(job, tensors)

        return method

    interpreter.ReduceOps.generic_reduce = first(reduce, interpreter.ReduceOps.generic_reduce)
    interpreter.ScanOps.generic_scan = first(scan, interpreter.ScanOps.generic_scan)


def _imitate_tf32() -> None:
    """A float32 `tl.dot` drops 13 bits of its operands on a card, unless it is told not to."""
    dot = interpreter.InterpreterBuilder.create_dot

    def imitated(builder: Any, a: Any, b: Any, sum_: Any, precision: Any, *rest: Any) -> Any:
        if a.data.dtype == np.float32 and precision.name == "TF32":
            a, b = (
                interpreter.TensorHandle((x.data.view(np.uint32) & _TF32_BITS).view("f4"), x.dtype)
                for x in (a, b)
            )
        return dot(builder, a, b, sum_, precision, *rest)

    interpreter.InterpreterBuilder.create_dot = imitated


def _ignore_overlap() -> None:
    """Launches never overlap here, so there is nothing for a dependent one to wait for."""
    for module in (cuda, sys.modules[cuda.__name__]):  # Triton loads it twice.
        vars(module).update(gdc_wait=lambda: None, gdc_launch_dependents=lambda: None)


def _imitate_libdevice() -> None:
    """The interpreter has none of it. The common functions get NumPy's; the rest say so."""

    def imitation(name: str) -> Any:
        def call(*operands: Any) -> Any:
            if name not in _LIBDEVICE:
                raise NotImplementedError(f"the interpreter has no libdevice.{name}")
            first, *rest = map(interpreter.interpreter_semantic.to_tensor, operands)
            for other in rest:
                first = tl.broadcast(first, other)[0]
            with torch._C.DisableTorchFunction():  # The watch is for the kernel's own calls.
                values = _LIBDEVICE[name](*(each.handle.data for each in (first, *rest)))
            kind = tl.int1 if values.dtype == np.bool_ else first.dtype
            handle = interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(kind)), kind)
            return tl.tensor(handle, tl.block_type(kind, first.shape) if first.shape else kind)

        return call

    for module in (libdevice, cuda_libdevice):
        for name, value in list(vars(module).items()):
            if callable(value) and not name.startswith("_"):
                setattr(module, name, imitation(name))
