"""A contained worker's service: runs a kernel file against the stand-in, and records its calls."""

import builtins
import collections
import ctypes
import functools
import itertools
import re
import struct
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import triton

from autoresearch.backend import Device, Run
from autoresearch.errors import Rejection
from autoresearch.judge.guards import library_work
from autoresearch.judge.tamper import Seal
from autoresearch.kernel import Candidate
from autoresearch.loader import Loaded
from autoresearch.task import Task
from autoresearch.trial import Status

from . import extensions, helper, watch
from .compiler import CardCompiler
from .recording import (
    SCRATCH,
    Argument,
    Call,
    Fill,
    Integer,
    Launch,
    Module,
    Opaque,
    Pointer,
    Recording,
    TensorMap,
)

_MOST_MODULES = 16
"""A kernel that is compiled anew for each size is followed no further."""
_ALIGNMENT = 256
_NUMBERS = itertools.count()
_MAP_MARK = b"a recorded tensor map:"
_VARIABLE = re.compile(r"^(?:\.visible |\.weak )?\.global [^=\n]* ([\w$]+)[\[\d\]]*;", re.MULTILINE)


def _refuse(reason: str) -> NoReturn:
    raise Rejection(Status.NOT_RUN, reason)


def _has_state(ptx: str) -> bool:
    """A variable with a value is a table, and one that no code names is a constant of zero."""
    words = collections.Counter(re.findall(r"[\w$]+", ptx))
    return any(words[name] > 1 for name in _VARIABLE.findall(ptx))


class _Tape:
    """One call. It is also the call's `Ledger`."""

    def __init__(self) -> None:
        self.launches = 0
        self.permits_library = False
        self.number = next(_NUMBERS)
        self.allocations: list[torch.Tensor] = []
        self.steps: list[Callable[[], Launch | Fill]] = []
        """Made once the call has returned, since only then is it known which is the result."""
        self.maps: list[Callable[[], TensorMap]] = []
        self._places: list[tuple[torch.Tensor, Pointer]] = []

    def allocate(self, size: int) -> torch.Tensor:
        # With a gap, so that the end of one is not the start of the next.
        self.allocations.append(torch.empty(size + 1, dtype=torch.uint8)[:size])
        return self.allocations[-1]

    def vouch(self, size: int) -> None:
        _refuse("it takes memory that cannot be recorded")

    def rewind(self) -> None:
        _refuse("it was called again while being recorded")

    def refuse(self, operation: str) -> None:
        raise library_work(operation)

    delegate = refuse

    def find(self, address: int) -> Pointer | None:
        for tensor, place in self._places:
            if 0 <= (offset := address - tensor.data_ptr()) <= tensor.nbytes:
                return Pointer(place.buffer, place.offset + offset)
        return None

    def pointer(self, address: int) -> Pointer:
        return self.find(address) or _refuse("it keeps memory from one call to the next")

    def finish(self, inputs: dict[str, torch.Tensor], outputs: dict[str, torch.Tensor]) -> Call:
        others = {(each.data_ptr(), each.nbytes): each for each in self.allocations}
        for output in outputs.values():
            whole = others.pop((output.data_ptr(), output.nbytes), None) is not None
            if not (whole and output.is_contiguous()):
                _refuse("its result is not one whole, contiguous allocation")
        self._places = [(each, Pointer(name, 0)) for name, each in (inputs | outputs).items()]
        used = 0
        for each in others.values():
            self._places.append((each, Pointer(SCRATCH, used)))
            used += each.nbytes + -each.nbytes % _ALIGNMENT
        return Call(used, [step() for step in self.steps])


class _Operations(watch.Operations):
    def __init__(self, tape: _Tape) -> None:
        super().__init__(tape, "cpu")
        self._tape = tape

    def _counted(self, filled: torch.Tensor) -> torch.Tensor:
        if not (size := filled.nbytes):
            return filled
        start, tape = filled.data_ptr(), self._tape
        element = ctypes.string_at(start, filled.element_size())
        periods = [n for n in (1, 2, 4) if element[:n] * (len(element) // n) == element]
        if not (periods and filled.is_contiguous()):
            _refuse("it makes a fill that is strided, or whose value has over 32 bits")
        tape.steps.append(lambda: Fill(tape.pointer(start), size, element[: periods[0]]))
        return filled


class Recorder:
    def __init__(self) -> None:
        self._compiler = CardCompiler()
        self._tape = _Tape()
        self._built: dict[bytes, Module] = {}
        self._used: dict[bytes, int] = {}
        self._arguments: tuple[object, ...] = ()
        self._intercept()
        self.seal = Seal([builtins, Recorder, _Tape])
        self.classify = self._compiler.classify

    def record(self, candidate: Candidate, workloads: list[Task], device: Device) -> Recording:
        """The first workload is the verified one. The rest count if they run no other code."""
        self._compiler.aim(device)
        self._used = {}
        loaded, calls = Loaded(candidate.kernel, self._compiler.imports), {}
        run = loaded.bind(candidate, workloads[0])
        self._call(run, workloads[0])  # So that whatever it keeps between calls shows in the next.
        calls[0] = self._call(run, workloads[0])
        verified = list(self._used)
        for place, workload in enumerate(workloads[1:], start=1):
            if len(self._used) >= _MOST_MODULES:
                break
            if loaded.supports(workload, candidate.params, device):
                try:
                    call = self._call(run, workload)
                except Exception:
                    break
                if all(s.module < len(verified) for s in call.steps if isinstance(s, Launch)):
                    calls[place] = call
        return Recording([self._built[cubin] for cubin in verified], calls)

    def _call(self, run: Run, workload: Task) -> Call:
        tape = self._tape = _Tape()
        helper._cuda_tensor_map.cache_clear()
        calls = []

        def watched(*inputs: Any) -> None:
            with _Operations(tape):
                result: Any = run(*inputs)
            given = zip(workload.inputs, inputs, strict=True)
            made = zip(workload.outputs, result if type(result) is tuple else [result], strict=True)
            arrays = {o.name: each for o, each in given if isinstance(each, torch.Tensor)}
            calls.append(tape.finish(arrays, {o.name: each for o, each in made}))

        self._compiler.compile(watched, workload)
        return calls[0]

    def _intercept(self) -> None:
        build = helper.compile_cuda
        pack, check = helper._CudaFunction.pack, helper._CudaFunction.launch

        def noting(source: str, macros: dict[str, object], capability: int) -> helper.CudaBinary:
            binary = build(source, macros, capability)
            if _has_state(binary.ptx):
                _refuse("it keeps a variable on the card, which concurrent calls would share")
            literals = {name: helper._cuda_literal(value) for name, value in macros.items()}
            self._built[binary.cubin] = Module(source, literals, binary.cubin)
            return binary

        def packing(function: helper._CudaFunction, arguments: tuple[object, ...]) -> None:
            pack(function, arguments)
            self._arguments = arguments

        def launching(function: helper._CudaFunction, *settings: Any) -> None:
            check(function, *settings)
            self._launch(function, *settings)

        triton.JITFunction.run = lambda *_, **__: _refuse("it launches Triton, not only CUDA C++")
        extensions.skip_launches(lambda: _refuse("it launches from load_inline, not cuda_kernel"))
        helper.compile_cuda = noting
        setattr(helper._CudaFunction, "pack", packing)  # noqa: B010 - mypy refuses `=`
        setattr(helper._CudaFunction, "launch", launching)  # noqa: B010
        setattr(helper, "cuda_call", self._driver_call)  # noqa: B010

    def _driver_call(self, function: str, *arguments: Any) -> None:
        """A tensor map holds an address, so a mark stands for it until the launch."""
        if function != "cuTensorMapEncodeTiled":
            return
        room, element, _, address, *rest = arguments
        shape, strides, box, steps = map(list, rest[:4])
        tape, modes = self._tape, tuple(rest[4:])
        mark = _MAP_MARK + struct.pack("Qq", tape.number, len(tape.maps))
        ctypes.memmove(room, mark, len(mark))
        tape.maps.append(
            lambda: TensorMap(
                element, tape.pointer(address.value), shape, strides[:-1], box, steps, modes
            )
        )

    def _launch(self, function: helper._CudaFunction, *settings: Any) -> None:
        module = self._used.setdefault(function.binary.cubin, len(self._used))
        values = function.layout.unpack(function.values.raw)
        given = zip(function.codes, values, self._arguments, strict=True)
        later = [
            functools.partial(_argument, self._tape, code, value, isinstance(each, torch.Tensor))
            for code, value, each in given
        ]
        grid, block, shared, cluster, overlap = settings
        head = module, function.name, grid, block, shared, cluster, overlap
        self._tape.steps.append(lambda: Launch(*head, [argument() for argument in later]))


def _argument(tape: _Tape, code: str, value: Any, is_tensor: bool) -> Argument:
    if isinstance(value, int):
        if is_tensor and value:
            return tape.pointer(value)
        return tape.find(value) or Integer(8 * struct.calcsize(code), value)
    content = struct.pack(code, value)
    if content.startswith(_MAP_MARK):
        owner, place = struct.unpack_from("Qq", content, len(_MAP_MARK))
        if owner != tape.number:
            _refuse("it keeps a tensor map from one call to the next")
        return tape.maps[int(place)]()
    words = struct.unpack_from(f"{len(content) // 8}q", content)
    if any(map(tape.find, words)):
        _refuse("it passes an address inside a structure")
    return Opaque(content)
