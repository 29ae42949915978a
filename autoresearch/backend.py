"""The seam between the engine and a kind of device.

A `Backend` is a small picklable object that the parent holds, and it imports no framework. The
objects that it makes (`Arrays`, `Compiler`, `Runtime`) do, and live only in child processes.
"""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias, runtime_checkable

from autoresearch.errors import UsageError
from autoresearch.task import Array, Scalar, Task
from autoresearch.trial import Resources, Status

if TYPE_CHECKING:
    from autoresearch.exporting import Format
    from autoresearch.model.adapter import Models
    from autoresearch.operations import Operations

Run: TypeAlias = Callable[..., object]
"""A kernel's `run` with its parameters and options bound."""

Inputs: TypeAlias = Sequence[Array | float]


def blank_inputs(workload: Task, make: Callable[[tuple[int, ...], str], Array]) -> Inputs:
    """Inputs for a call that only compiles, with arrays from `make(shape, dtype)`."""
    arrays = (make(workload.shape(o), workload.dtype_of(o)) for o in workload.array_inputs)
    scalars = (each for each in workload.inputs if isinstance(each, Scalar))
    return workload.arguments(arrays, {each.name: each.stand_in for each in scalars})


@dataclass(frozen=True)
class Device:
    name: str
    """The model. A run resumes only on a device of the same name."""
    timed: bool
    """False where the hardware is absent, and kernels are only checked."""
    memory_bytes: int
    dtypes: list[str]
    traits: dict[str, int]
    """What a kernel's `supports` sees as `case.device`."""
    versions: dict[str, str]
    note: str = ""
    """What a reader must know to take the figures rightly."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Slot:
    """One of the machine's devices, which one command at a time may have."""

    name: str
    """Fit for a file's name, and the same for every user and process of the machine."""
    model: str = ""
    """As `Device.name` will have it. It matters only where there are several."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables that give a child process this one alone."""


@dataclass(frozen=True)
class Ceilings:
    """Measured on the device, at one dtype."""

    bytes_per_s: float
    flops_per_s: float

    def floor_seconds(self, workload: Task) -> float:
        return max(workload.bytes / self.bytes_per_s, workload.flops / self.flops_per_s)

    def headroom(self, workload: Task) -> float:
        """How many times faster than that floor the arithmetic that the task admits could be."""
        rate = self.flops_per_s * (workload.tolerance.headroom if workload.tolerance else 1)
        flops, moved = workload.unavoidable
        return self.floor_seconds(workload) / max(moved / self.bytes_per_s, flops / rate)


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    dtype: str
    address: int


@dataclass(frozen=True)
class Call:
    """An unwatched call on fixed inputs, to be made any number of times."""

    launch: Callable[[], object]
    """Does Python's share of the work."""
    result: Callable[[], object]
    """Makes the whole call, and returns the engine's arrays."""


class Arrays(Protocol):
    """The little that the engine needs from a framework beyond the Array API."""

    @property
    def xp(self) -> Any: ...

    def raw(self, size: int) -> Array:
        """Uninitialised bytes on the device, aligned as the framework's own arrays are."""

    def typed(self, raw: Array, shape: tuple[int, ...], dtype: str) -> Array:
        """A contiguous array over those bytes."""

    def host(self, memory: memoryview) -> Array:
        """Bytes over host memory, assignable to and from the device's. Replaces the last such."""

    def normal(self, count: int, seed: int) -> Array:
        """Standard normal float32 values."""

    def layout(self, value: object) -> Layout | None:
        """None unless `value` is a plain array on the device."""

    def wait(self) -> None:
        """Return once the device has finished all that it was given."""


class Ledger(Protocol):
    """The engine's record of one call, which a `Runtime` fills in."""

    launches: int
    permits_library: bool

    def allocate(self, size: int) -> Array:
        """Bytes between guard bands, for an allocation that the kernel makes."""

    def vouch(self, size: int) -> None:
        """The framework allocates `size` bytes itself, where `allocate` cannot stand in.

        The runtime then answers for their bounds, and for the outputs being new.
        """

    def rewind(self) -> None:
        """The call is about to be made again, and may have the same memory again."""

    def refuse(self, operation: str) -> None:
        """The kernel asked its framework for what this task does not allow. Raises."""

    def delegate(self, operation: str) -> None:
        """The kernel asked its framework to compute. Raises, unless the task permits that."""


class Batch(Protocol):
    """One call on each of several input sets, ready to be timed as a whole."""

    outputs: Sequence[object]

    def run(self, repeats: int) -> float:
        """Empty the cache, make the calls, and return the device's seconds for them."""


@runtime_checkable
class LazyBatch(Batch, Protocol):
    """A batch that a run uses up, as the graphs of a lazy framework are."""

    def stage(self, repeats: int) -> None:
        """Before each `run`, off the clock: build that many repeats, which share no memory."""


class Compiler(Protocol):
    """Builds kernels into the shared cache without using the device."""

    imports: Mapping[str, object]
    """Modules that a kernel gets in place of the real ones."""

    def aim(self, device: Device) -> None:
        """Name the device to build for. Called before each kernel file is run."""

    def compile(self, run: Run, workload: Task) -> Resources:
        """Build all that a call would launch. Raises `Rejection` if it cannot fit or compile."""

    def classify(self, error: BaseException) -> Status: ...


class Runtime(Protocol):
    """Runs kernels. With a ledger of None the caller is a baseline, and is not watched."""

    arrays: Arrays
    imports: Mapping[str, object]
    protected: Sequence[object]
    """Modules and classes whose functions a kernel must not replace."""

    def verify(self, run: Run, inputs: Inputs, ledger: Ledger | None) -> object:
        """Make one call, entering its allocations, launches and library work in `ledger`."""

    def time(self, run: Run, slots: Sequence[Inputs], ledgers: Sequence[Ledger | None]) -> Batch:
        """Prepare a call on each of `slots`, each entered in its own ledger."""

    def classify(self, error: BaseException) -> Status: ...


@runtime_checkable
class MixedRuntime(Runtime, Protocol):
    """A timing runtime whose backend `mixes_library`."""

    def own_shares(self, run: Run, inputs: Inputs, ledger: Ledger) -> tuple[object, list[float]]:
        """A call's result, and samples of the share of its time that is not the library's."""


class Starter(Protocol):
    """Takes kernels from the framework's own compiler, without using the device."""

    def first_kernel(self, run: Run, workload: Task) -> str:
        """A kernel file that does what the baseline `run` does. Raises `Rejection` if it cannot."""


class Profiler(Protocol):
    """A program that reads the device's hardware counters."""

    def command(self, log: Path) -> list[str]:
        """What goes before the command line of the program to profile."""

    def recording(self) -> AbstractContextManager[None]:
        """Entered in that program, around the call that counts."""

    def read(self, log: str) -> list[str]:
        """A line of plain words for each launch. Raises `Rejection` if it did not work."""


class Backend(ABC):
    """Its folder holds `kernels/<task>/*.py`, `baselines/<task>/*.py` and `specimens/`."""

    name: ClassVar[str]
    priority: ClassVar[int]
    """Of the backends whose hardware is present, the highest is the default."""
    allowed_imports: ClassVar[tuple[str, ...]]
    """Modules that kernels may import, with their submodules."""
    framework_alias: ClassVar[str]
    """What the baselines call their framework's module, which names the dtypes."""
    framework_module: ClassVar[str]
    """Its real name. A custom task that imports it is for this backend."""
    compiled_baseline: ClassVar[tuple[str, str] | None] = None
    """For a custom task: the name of the framework's compiler, and its call on a function `{}`."""
    without_device: ClassVar[Mapping[str, str]] = {}
    """Variables that keep a process off the device."""
    refused_names: ClassVar[tuple[str, ...]] = ()
    """Dotted names inside those that kernels may not use."""
    asynchronous: ClassVar[bool] = True
    """Whether a call returns before its work ends, so that it has a launch cost of its own."""
    mixes_library: ClassVar[bool] = False
    """Whether it can judge a kernel that leaves part of its work to the framework."""
    generator: ClassVar[str] = ""
    """The name of the compiler behind `starter`, if it has one."""
    sample_seconds: ClassVar[float] = 0.0
    """Where starting the device has a cost, the length of sample that hides it."""
    copies: ClassVar[tuple[str, ...]] = ()
    """Expressions that read an array `x` and write one like it. The fastest times a copy."""

    @property
    def folder(self) -> Path:
        return Path(str(sys.modules[type(self).__module__].__file__)).parent

    @property
    def framework_import(self) -> str:
        module, alias = self.framework_module, self.framework_alias
        return f"import {module}" if module == alias else f"import {module} as {alias}"

    @property
    def runs_models(self) -> bool:
        return type(self).models is not Backend.models

    @property
    def helpers(self) -> Mapping[str, str]:
        """For each import line of a public helper, the source that `best.py` holds instead."""
        return {}

    @property
    def export_formats(self) -> Mapping[str, "Format"]:
        """What the export command can make of this backend's winners."""
        return {}

    def admit(self, workload: Task) -> None:  # noqa: B027 - most have no objection
        """Raise `UsageError` if the backend's own settings do not go with `workload`."""

    def needs_device(self, source: str) -> bool:
        """Whether, without the device, this kernel can be compiled but not checked."""
        return False

    def extra_compile_seconds(self, source: str) -> float:
        """What this kernel may take beyond `judge.compile_seconds`, if its compiler is slow."""
        return 0.0

    def environment(self, cache: Path | None) -> dict[str, str]:
        """Variables for child processes. Those that load candidates share the folder `cache`."""
        return {}

    def slots(self) -> list[Slot]:
        """The devices that this process may use, the best first."""
        return [Slot(self.name)] if self.is_present() else []

    def is_busy(self, slot: Slot) -> bool:
        """Whether another program is using it, so that an idle one is to be preferred."""
        return False

    def device_name(self, place: str) -> str | None:
        """`Device.name` for an array whose `device` prints as `place`. None if all are alike."""
        return None

    def rivals(self, own_processes: int) -> str | None:
        """A warning if something else is using the device. Called while we leave it idle."""
        return None

    def call(self, run: Run, inputs: Inputs, *, library: bool) -> Call:
        """For a framework whose arrays are not the engine's, this converts them."""
        bound = functools.partial(run, *inputs)
        return Call(bound, bound)

    def self_test(self) -> None:  # noqa: B027 - a backend need not have one
        """Build and run something, in a contained worker. If it raises, containment is eased."""

    @abstractmethod
    def is_present(self) -> bool: ...

    @abstractmethod
    def describe(self) -> Device:
        """Called in the judge. Raises `UsageError` if something must be installed."""

    @abstractmethod
    def measure_ceilings(self, dtype: str) -> Ceilings: ...

    @abstractmethod
    def arrays(self) -> Arrays: ...

    @abstractmethod
    def compiler(self) -> Compiler: ...

    @abstractmethod
    def runtime(self) -> Runtime: ...

    def models(self) -> "Models":
        """For whole models. Like `runtime`, it may import the framework."""
        raise UsageError(f"{self.name} cannot run whole models: give another backend=")

    def operations(self) -> "Operations | None":
        """For custom tasks in plain code, if it takes them. It may import the framework."""
        return None

    def starter(self, device: Device) -> Starter:
        """Called in a process that does nothing else, and only if there is a `generator`."""
        raise NotImplementedError

    def profiler(self) -> Profiler | None:
        return None

    @abstractmethod
    def export_guard(self, workload: Task, device: Device) -> str:
        """For `best.py`: the source of `_accepts(array, dtype)`, true if the kernel can take it.

        It may use `functools` and what the framework's baseline imports.
        """
