"""What only a Mac runs, with MLX's own lazy operations for a launch and a made-up clock."""

import dataclasses
import math
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

from autoresearch.backends.metal_mlx.backend import MetalMlx
from autoresearch.backends.metal_mlx.emulator import CannotEmulate, KernelFault
from autoresearch.backends.metal_mlx.failures import classify
from autoresearch.backends.metal_mlx.gpu import Gpu
from autoresearch.cli import config
from autoresearch.errors import Rejection, UsageError
from autoresearch.judge.guards import POISON, CallLedger, Guarded
from autoresearch.judge.referee import memory_needed
from autoresearch.kernel import Candidate, Kernel
from autoresearch.loader import Loaded
from autoresearch.tasks.softmax import Softmax
from autoresearch.trial import Status

from .simulated_mac import EVAL_S, M1, Clock
from .support import environment

mx = pytest.importorskip("mlx.core")

from autoresearch.backends.metal_mlx import arrays, device  # noqa: E402
from autoresearch.backends.metal_mlx.runtime import MetalCompiler, MetalRuntime  # noqa: E402

CALL_S = 1e-3
WORKLOAD = Softmax(rows=3, cols=5, dtype="float32")
PREAMBLE = """
import mlx.core as mx

def double(x, count=None, grid=(1, 1, 1), contiguous=True, **more):
    kernel = mx.fast.metal_kernel("k", ["x"], ["y"], "", ensure_row_contiguous=contiguous)
    return kernel(
        inputs=[x], output_shapes=[x.shape], output_dtypes=[x.dtype], grid=grid,
        threadgroup=(1, 1, 1), template=[("COUNT", count or x.size)], **more,
    )[0]
"""


class Doubler:
    """A `metal_kernel` that stores twice its input in COUNT elements, if the output has them."""

    def __init__(self):
        self.launches = []

    def __call__(self, **_):
        return self._launch

    def _launch(self, *, inputs, output_shapes, output_dtypes, template, init_value=None, **_):
        self.launches.append((tuple(output_shapes[0]), init_value))
        dtype, size, count = output_dtypes[0], math.prod(output_shapes[0]), template[0][1]
        beyond = mx.full((count,), math.nan, dtype)
        stored = mx.concatenate([2 * inputs[0].reshape(-1), beyond])[:count]
        fresh = mx.full((size,), 0 if init_value is None else init_value, dtype)
        return [mx.contiguous(mx.concatenate([stored, fresh])[:size]).reshape(output_shapes[0])]


@pytest.fixture
def gpu(monkeypatch):
    clock = Clock(mx.eval, CALL_S)
    monkeypatch.setattr(mx, "eval", clock.evaluate)
    return Gpu(Doubler(), 1 << 24, clock=clock)


@pytest.fixture
def runtime(gpu):
    return MetalRuntime(gpu)


def bound(runner, text):
    kernel = Kernel.parse("k.py", PREAMBLE + (text if "def run" in text else f"def run(x): {text}"))
    return Loaded(kernel, runner.imports).bind(Candidate(kernel, {}), WORKLOAD)


def slot(runtime, dtype="float32", first=0):
    buffer = Guarded(runtime.arrays, 15 * (4 if dtype == "float32" else 2), POISON)
    x = runtime.arrays.typed(buffer.payload, (3, 5), dtype)
    x[...] = first + np.arange(15).reshape(3, 5)
    return x


def ledger(runtime):
    return CallLedger(runtime.arrays, poison_at_once=True)


def verified(runtime, text, dtype="float32"):
    return runtime.verify(bound(runtime, text), [slot(runtime, dtype)], ledger(runtime))[0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_new_values_reach_mlx_with_no_copy_and_no_operation_overwrites_them(runtime, dtype):
    x = slot(runtime, dtype)
    (view,) = arrays.to_mlx([x])
    x[1, 2] = 100
    assert (view.dtype, view[1, 2].item()) == (getattr(mx, dtype), 100)
    assert arrays.to_numpy(view).ctypes.data == x.ctypes.data
    negated = -view
    del view  # MLX writes a result over an input that nothing else holds.
    assert (arrays.to_numpy(negated)[1, 2], x[1, 2]) == (-100, 100)
    assert arrays.to_numpy(arrays.to_mlx([x.copy()])[0].T).tolist() == x.T.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "return double(x)",
        "return double(x.T).T",
        "return double(mx.contiguous(x).reshape(-1)[None][0]).reshape(x.shape).astype(x.dtype)",
        "return double(x, init_value=0, stream=mx.gpu)",
        "assert isinstance(x, mx.array) and x.nbytes == 60; mx.zeros_like(x); return double(x)",
        "from mlx.core import fast; from mlx import core; import mlx.core.fast; return double(x)",
    ],
)
def test_views_and_fills_are_allowed(runtime, text):
    np.testing.assert_array_equal(verified(runtime, text), 2 * slot(runtime))


@pytest.mark.parametrize(
    "text",
    [
        "mx.zeros((2, 3))",
        "mx.ones(4, dtype=None)",
        "mx.full(shape=[2], vals=3)",
        "mx.full_like(x, 2.5)",
        "mx.ones_like(x.view(mx.uint8))",
        "mx.array([[1, 2]], mx.uint16)",
        "mx.broadcast_to(mx.array(0.5), (2, 2))",
        "mx.expand_dims(x, 0).swapaxes(0, 2).flatten(1)[::-2, 1:]",
        "list(x.mT)[3]",
    ],
)
def test_what_is_recorded_is_what_mlx_itself_gives(runtime, text):
    real = eval(text, {"mx": mx, "x": mx.array(slot(runtime))})
    y = verified(runtime, f"return double({text})")
    assert (y.dtype, y.tolist()) == (np.array(real).dtype, (2 * real).tolist())


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("return double(x + 0)", Status.REFUSED, "library (array.__add__)"),
        ("return double(mx.softmax(x))", Status.REFUSED, "library (mx.softmax)"),
        ("return mx.fast.rms_norm(x, None, 1)", Status.REFUSED, "(mx.fast.rms_norm)"),
        ("return double(x.astype(mx.float16))", Status.REFUSED, "(astype)"),
        ("return double(x[mx.array([0, 1, 2])])", Status.REFUSED, "gathers"),
        ("return double(mx.full(x.shape, x))", Status.REFUSED, "mx.full of an array"),
        ("y = double(x); mx.eval(y); return y", Status.REFUSED, "(mx.eval)"),
        ("return double(mx.array(x.tolist()))", Status.REFUSED, "(array.tolist)"),
        ("return double(x) if x[0, 0] else x", Status.REFUSED, "(array.__bool__)"),
        ("import numpy; return numpy.array(x)", Status.REFUSED, "library"),
        ("return double(x, stream=mx.cpu)", Status.REFUSED, "the CPU"),
        ("return double(x, stream=mx.new_stream(mx.gpu))", Status.REFUSED, "(mx.new_stream)"),
        ("double(x); return mx.zeros_like(x)", Status.REFUSED, "launched no kernel"),
        ("return double(x, contiguous=False)", Status.REFUSED, "misread a strided input"),
        ("return double(x), x.T", Status.WRONG, "returned an input"),
        ("return [double(x)]", Status.WRONG, "returned a list"),
        ("return double(x, grid=(0, 1, 1))", Status.WRONG, "never launched"),
        ("return double(x, count=17)", Status.WRONG, "8 bytes past the end of its output"),
        ("return double(x, count=16, init_value=0)", Status.WRONG, "4 bytes past the end"),
        ("return double(double(x, count=16))", Status.WRONG, "4 bytes past the end"),
        ("return double(mx.zeros((1 << 20, 1 << 10)))", Status.OUT_OF_MEMORY, "allocates 8.59 GB"),
    ],
)
def test_what_is_rejected(runtime, text, status, words):
    with pytest.raises(Rejection) as caught:
        verified(runtime, text)
    assert (caught.value.status, words in caught.value.message) == (status, True), caught.value


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_what_a_launch_does_not_write_is_nan(runtime, dtype):
    y = verified(runtime, "return double(x, count=12)", dtype)
    assert np.isnan(y.astype(float)).reshape(-1).tolist() == [False] * 12 + [True] * 3


def test_a_remembered_result_is_wrong_even_for_the_same_values(runtime):
    run = bound(runtime, "def run(x, kept=[]):\n kept.append(double(x))\n return double(kept[0])")
    x = slot(runtime)
    runtime.verify(run, [x], ledger(runtime))
    with pytest.raises(Rejection, match="remembered"):
        runtime.verify(run, [x], ledger(runtime))


def test_without_a_compiler_of_its_own_a_build_launches_nothing_and_still_refuses(gpu):
    compiler = MetalCompiler(gpu)
    compiler.compile(bound(compiler, "return double(x)"), WORKLOAD)
    assert gpu.metal_kernel.launches == []
    with pytest.raises(Rejection, match="library"):
        compiler.compile(bound(compiler, "return x @ x.T"), WORKLOAD)


def batch_of(runtime, slots, *, library):
    run = (lambda x: 2 * x) if library else bound(runtime, "return double(x)")
    ledgers = [None if library else ledger(runtime) for _ in slots]
    return runtime.time(run, [[x] for x in slots], ledgers)


@pytest.mark.parametrize("library", [False, True])
def test_a_sample_is_one_evaluation_of_every_call_on_the_newest_values(runtime, library):
    slots = [slot(runtime, first=first) for first in (0, 100, 200)]
    batch = batch_of(runtime, slots, library=library)
    for _ in range(2):
        for x in slots:
            x += 1
        batch.stage(4)
        assert batch.run(4) == pytest.approx(EVAL_S + 12 * CALL_S)
        wanted = [2 * x for x in slots]
        for x in slots:  # Had anything been left lazy, it would now see these.
            x += 1000
        np.testing.assert_array_equal([y for (y,) in batch.outputs], wanted)


def test_timed_launches_are_as_written_and_are_built_off_the_clock(gpu, runtime):
    batch = batch_of(runtime, [slot(runtime)], library=False)
    batch.stage(3)
    assert gpu.metal_kernel.launches == [((3, 5), None)] * 3
    batch.run(3)
    assert len(gpu.metal_kernel.launches) == 3


def test_sustained_load_evaluates_every_repeat(runtime):
    batch = batch_of(runtime, [slot(runtime), slot(runtime)], library=False)
    batch.stage(1)
    assert batch.run(10) == pytest.approx(10 * (EVAL_S + 2 * CALL_S))


@pytest.mark.parametrize("library", [False, True])
def test_no_call_can_inherit_an_answer(runtime, library):
    batch = batch_of(runtime, [slot(runtime)], library=library)
    batch.stage(2)
    batch.run(2)
    outputs = {y.ctypes.data: y for (y,) in (batch.outputs[0] for _ in range(50))}
    assert len(outputs) == 2
    assert not np.isnan(list(outputs.values())).any()
    batch.stage(2)
    assert np.isnan(list(outputs.values())).all()


def test_an_emulators_time_is_never_taken(gpu):
    with pytest.raises(RuntimeError, match="never a kernel's speed"):
        batch_of(MetalRuntime(dataclasses.replace(gpu, clock=None)), [], library=True)


def test_ceilings_count_what_was_timed(gpu):
    ceilings = device.measure_ceilings(gpu, "bfloat16")
    copied, side = gpu.memory_bytes / 64, 128
    assert ceilings.bytes_per_s == pytest.approx(4 * 2 * copied / (EVAL_S + 4 * CALL_S))
    assert ceilings.flops_per_s == pytest.approx(2 * 2 * side**3 / (EVAL_S + 2 * CALL_S))


BUILD = "[metal::Device] Unable to build metal library from source\n"
LOAD = "[metal::Device] Unable to load kernel custom_kernel_k\n"
FAILED = "[METAL] Command buffer execution failed: {} (0000000{}:kIOGPUCommandBufferCallback{})."


@pytest.mark.parametrize(
    ("status", "message"),
    [
        ("compile_error", BUILD + "program_source:9:3: error: undeclared identifier 'ErrorHang'"),
        ("compile_error", LOAD + "Compiler encountered an internal error"),
        ("unfit", LOAD + "Compute function exceeds available stack space"),
        (
            "unfit",
            LOAD + "Threadgroup memory size (40960) exceeds the maximum threadgroup memory "
            "allowed (32768)",
        ),
        (
            "unfit",
            "Thread group size (1024) is greater than  the maximum allowed threads per "
            "threadgroup (832).",
        ),
        ("out_of_memory", "[metal::malloc] Resource limit (499000) exceeded."),
        ("out_of_memory", "[malloc] Unable to allocate 8589934592 bytes."),
        ("out_of_memory", FAILED.format("Insufficient Memory", 8, "ErrorOutOfMemory")),
        ("timeout", FAILED.format("Caused GPU Timeout Error", 2, "ErrorTimeout")),
        ("timeout", FAILED.format("Caused GPU Hang Error", 3, "ErrorHang")),
        ("timeout", FAILED.format("Impacting Interactivity", "e", "ErrorImpactingInteractivity")),
        ("wrong", FAILED.format("Caused GPU Address Fault Error", "b", "ErrorPageFault")),
        ("runtime_error", FAILED.format("Discarded (victim of GPU", 5, "ErrorInnocentVictim")),
        ("runtime_error", "[metal_kernel] Expected `inputs` to have size 2 but got size 1."),
    ],
)
def test_each_of_metals_errors_has_its_status(gpu, status, message):
    assert classify(gpu, RuntimeError(message)) == status


@pytest.mark.emulator
def test_what_the_emulator_cannot_run_is_not_wrong():
    emulated = MetalMlx().emulated_gpu()
    assert classify(emulated, CannotEmulate("Unable to build metal library")) is Status.NOT_RUN
    assert classify(emulated, KernelFault("a race")) is Status.WRONG


def test_a_fault_reported_after_the_results_belongs_to_the_same_call(runtime, monkeypatch):
    def synchronize():
        raise RuntimeError(FAILED.format("Caused GPU Address Fault Error", "b", "ErrorPageFault"))

    batch = batch_of(runtime, [slot(runtime)], library=False)
    batch.stage(1)
    monkeypatch.setattr(mx, "synchronize", synchronize)
    for action in (lambda: verified(runtime, "return double(x)"), lambda: batch.run(1)):
        with pytest.raises(RuntimeError, match="Address Fault"):
            action()


@pytest.fixture
def mac(monkeypatch):
    """The real backend, told that it is on a Mac with the given `mx.device_info`."""
    monkeypatch.setattr(MetalMlx, "is_present", lambda _: True)
    monkeypatch.setattr(mx, "set_cache_limit", (limits := []).append)

    def backend(device_info):
        monkeypatch.setattr(mx, "device_info", device_info)
        return MetalMlx()

    backend.cache_limits = limits
    return backend


def test_an_8_gb_m1_is_described_and_its_memory_shared_out(mac):
    backend = mac(lambda _: M1)
    found = backend.describe()
    assert (found.name, found.timed, found.warnings) == ("Apple M1", True, [])
    assert (found.memory_bytes, found.traits["generation"]) == (4 << 30, 13)
    assert mac.cache_limits == []  # `apply` describes the device in the user's own process.
    assert backend.gpu().metal_kernel is mx.fast.metal_kernel
    assert mac.cache_limits == [512 << 20]


@pytest.mark.parametrize("task", config.choices("task"))
def test_the_default_sizes_leave_most_of_8_gb_free(mac, task):
    workload = config.default_task(task, "metal_mlx", dtype="float32")
    assert memory_needed(workload) < mac(lambda _: M1).describe().memory_bytes / 8


def test_a_virtual_gpu_gets_a_warning(mac):
    virtual = M1 | {"device_name": "Apple Paravirtual device", "architecture": "air64_v27"}
    found = mac(lambda _: virtual).describe()
    assert (found.traits["generation"], "virtual" in found.warnings[0]) == (0, True)


def test_a_mac_whose_gpu_cannot_be_opened_is_bad_set_up(mac):
    def headless(_):
        raise RuntimeError("[metal::load_device] No Metal device available.")

    with pytest.raises(UsageError, match=r"use backend=cpu_c: .*No Metal device"):
        mac(headless).describe()


def test_an_mlx_that_does_not_load_is_bad_set_up(mac, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx.core", None)
    with pytest.raises(UsageError, match="mlx does not load: reinstall it"):
        mac(lambda _: M1).describe()


def test_an_mlx_that_can_run_stale_code_is_refused(mac, monkeypatch):
    monkeypatch.setattr(device.importlib.metadata, "version", lambda _: "0.32.0")
    with pytest.raises(UsageError, match=r"mlx 0\.32\.0 is too old"):
        mac(lambda _: M1).describe()


def test_an_x86_python_on_a_mac_is_told_what_to_install(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    with pytest.raises(UsageError, match="built for x86_64: install an arm64 one"):
        MetalMlx().describe()


def test_the_self_test_notices_a_launch_that_does_nothing(gpu):
    silent = Mock(return_value=Mock(return_value=[mx.zeros((1,), mx.uint32)]))
    with pytest.raises(RuntimeError, match="did not run"):
        device.self_test(dataclasses.replace(gpu, metal_kernel=silent))


def test_a_users_own_process_keeps_numpys_warnings():
    """`load` and `apply` import these there."""
    script = (
        "import numpy as np; before = np.geterr(); "
        "from autoresearch.backends.metal_mlx import device; "
        "import autoresearch.backends.metal_mlx.model.models; "
        "assert np.geterr() == before"
    )
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)
