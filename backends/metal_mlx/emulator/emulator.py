"""A stand-in for `mx.fast.metal_kernel` that replaces only the launch."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from . import arrays, errors, launch, program, toolchain
from .counts import Counts
from .program import Program
from .source import KernelText

# Taken now, because whoever uses the emulator replaces it.
_mlx_metal_kernel: Callable[..., Any] = mx.fast.metal_kernel

Kernel = Callable[..., list[mx.array]]


@dataclass(frozen=True)
class _Call:
    """A call that MLX has accepted."""

    text: KernelText
    outputs: list[tuple[tuple[int, ...], mx.Dtype]]
    grid: tuple[int, ...]
    threadgroup: tuple[int, ...]


class _Definition:
    """MLX's own kernel object, which checks each call and writes its source."""

    def __init__(
        self,
        name: str,
        input_names: Sequence[str],
        output_names: Sequence[str],
        source: str,
        header: str,
        ensure_row_contiguous: bool,
        atomic_outputs: bool,
        compile_options: object,
    ) -> None:
        self._kernel = _mlx_metal_kernel(
            name,
            input_names,
            output_names,
            source,
            header,
            ensure_row_contiguous,
            atomic_outputs,
            compile_options,
        )
        self._header, self._source = header, source
        self._fast_math = compile_options == {"math_mode": "fast"}
        self._calls: dict[str, _Call] = {}
        self.input_names, self.output_names = list(input_names), list(output_names)
        self.row_contiguous = ensure_row_contiguous

    def check(self, inputs: list[Any], options: dict[str, Any]) -> _Call:
        kinds = [(x.shape, x.dtype) if hasattr(x, "shape") else x for x in inputs]
        key = repr((kinds, options))
        if key not in self._calls:
            self._calls[key] = self._trace(inputs, options)
        return self._calls[key]

    def _trace(self, inputs: list[Any], options: dict[str, Any]) -> _Call:
        # Without Metal, MLX accepts the call only while it exports a function. Only the shapes and
        # types of an exported function's arguments are looked at.
        given = [x for x in inputs if isinstance(x, mx.array)]

        def call(*tracers: mx.array) -> Any:
            each = iter(tracers)
            traced = [next(each) if isinstance(x, mx.array) else x for x in inputs]
            return self._kernel(inputs=traced, **options)

        records: list[dict[str, Any]] = []
        stand_ins = [mx.broadcast_to(mx.array(0).astype(x.dtype), x.shape) for x in given]
        mx.export_function(records.append, call, *stand_ins, mx.array(0))
        record = next(record for record in records if record.get("name") == "CustomKernel")
        name, generated = record["arguments"][:2]
        return _Call(
            KernelText.split(name, generated, self._header, self._source, self._fast_math),
            [(tuple(shape), dtype) for _, shape, dtype in record["outputs"]],
            tuple(map(int, options["grid"])),
            tuple(map(int, options["threadgroup"])),
        )


class Emulator:
    """`cache` is a folder for what is compiled. Processes may share it."""

    def __init__(self, cache: Path) -> None:
        self.counts = Counts()
        self._toolchain = toolchain.Toolchain(cache)
        self._programs: dict[KernelText, Program] = {}

    @staticmethod
    def versions() -> dict[str, str]:
        return toolchain.versions()

    def reset(self) -> None:
        """Starts the counts afresh. A `Counts` taken earlier keeps its values."""
        self.counts = Counts()

    def metal_kernel(
        self,
        name: str,
        input_names: Sequence[str],
        output_names: Sequence[str],
        source: str,
        header: str = "",
        ensure_row_contiguous: bool = True,
        atomic_outputs: bool = False,
        compile_options: object = None,
    ) -> Kernel:
        """As `mx.fast.metal_kernel`, but its kernel runs, and raises, when it is called."""
        options = header, ensure_row_contiguous, atomic_outputs, compile_options
        definition = _Definition(name, input_names, output_names, source, *options)
        return functools.partial(self._launch, definition)

    def build_only(
        self,
        name: str,
        input_names: Sequence[str],
        output_names: Sequence[str],
        source: str,
        header: str = "",
        ensure_row_contiguous: bool = True,
        atomic_outputs: bool = False,
        compile_options: object = None,
    ) -> Kernel:
        """As `metal_kernel`, but its kernel only compiles. It evaluates nothing."""
        options = header, ensure_row_contiguous, atomic_outputs, compile_options
        definition = _Definition(name, input_names, output_names, source, *options)
        return functools.partial(self._build, definition)

    def _program(self, call: _Call) -> Program:
        if call.text not in self._programs:
            self._programs[call.text] = program.load(self._toolchain, call.text)
        loaded = self._programs[call.text]
        shared = sum(size for _, size in loaded.threadgroup_variables)
        self.counts.threadgroup_bytes = max(self.counts.threadgroup_bytes, shared)
        if shared > errors.MOST_THREADGROUP_BYTES:
            raise errors.too_much_threadgroup_memory(call.text.name, shared)
        if (threads := math.prod(call.threadgroup)) > errors.MOST_THREADS:
            raise errors.too_many_threads(threads)
        if min(call.grid) < 0 or (min(call.threadgroup) < 1 and min(call.grid) > 0):
            raise errors.KernelFault(
                f"a grid of {call.grid} cannot be run in threadgroups of {call.threadgroup}"
            )
        return loaded

    def _build(
        self, definition: _Definition, *, inputs: Sequence[Any], **options: Any
    ) -> list[mx.array]:
        call = definition.check(list(inputs), options)
        self._program(call)
        return [mx.zeros(shape, dtype) for shape, dtype in call.outputs]

    def _launch(
        self, definition: _Definition, *, inputs: Sequence[Any], **options: Any
    ) -> list[mx.array]:
        call = definition.check(list(inputs), options)
        loaded = self._program(call)
        given = dict(zip(definition.input_names, inputs, strict=True))
        wanted = dict(zip(definition.output_names, call.outputs, strict=True))
        memories = arrays.memories(
            given, wanted, definition.row_contiguous, options.get("init_value")
        )
        group = tuple(max(1, min(pair)) for pair in zip(call.threadgroup, call.grid, strict=True))
        arguments = [memories[parameter.name] for parameter in call.text.buffers]
        launch.run(loaded, arguments, call.grid, group, self.counts)
        return [arrays.to_mlx(memories[name], dtype) for name, (_, dtype) in wanted.items()]
