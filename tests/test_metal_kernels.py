"""The shipped Metal kernels in the emulator: that they are right, and built to be fast."""

import itertools
import random
import re
from dataclasses import dataclass

import numpy as np
import pytest

from autoresearch import catalogue
from autoresearch.backend import Device
from autoresearch.backends.metal_mlx import emulator
from autoresearch.backends.metal_mlx.backend import MetalMlx
from autoresearch.dtypes import DTYPES
from autoresearch.judge.comparator import Errors, Target
from autoresearch.judge.loader import Loaded
from autoresearch.judge.screen import screen
from autoresearch.judge.values import DISTRIBUTIONS, NORMAL, SecretValues
from autoresearch.kernel import Candidate, Kernel
from autoresearch.numpy_arrays import NumpyArrays
from autoresearch.search.tuner import configurations
from autoresearch.task import Task
from autoresearch.tasks.gemm import Gemm
from autoresearch.tasks.rmsnorm import RmsNorm
from autoresearch.tasks.softmax import Softmax

if reason := emulator.missing():
    pytest.skip(reason, allow_module_level=True)

import mlx.core as mx

TASKS = {task.name: task for task in (Gemm, Softmax, RmsNorm)}
KERNELS = {
    f"{task}/{kernel.name.removesuffix('.py')}": kernel
    for task in TASKS
    for kernel in catalogue.shipped_kernels(MetalMlx(), task)
}
ROW_KERNELS = [name for name in KERNELS if not name.startswith("gemm")]
DEVICE = Device("emulator", False, 0, list(DTYPES), {}, {})

# Each configuration gets the first sizes of a list. The others take configurations in turn.
FEW_ROWS = [(3, 261, 523), (1, 1, 1), (1, 5, 1), (2, 2, 3), (1, 4, 4), (8, 135, 67), (5, 256, 512)]
ROW_SIZES = [(5, 781), (1, 1), (1, 7), (3, 2), (70, 7), (37, 24), (9, 130), (2, 4096), (3, 4099)]
SIZES = {
    "gemm/tiled": [(131, 139, 45), (1, 1, 1), (2, 2, 3), (7, 33, 1), (128, 128, 64), (530, 9, 20)],
    "gemm/few_rows": FEW_ROWS,
    "gemm/few_rows_linear": FEW_ROWS,
    "softmax/resident": [*ROW_SIZES, (3, 16384)],
    "rmsnorm/resident": [*ROW_SIZES, (3, 16384)],
    "softmax/streaming": [(3, 20011), *ROW_SIZES],
    "rmsnorm/streaming": [(3, 20011), *ROW_SIZES],
}


class SeededArrays(NumpyArrays):
    def __init__(self):
        self._generator = np.random.default_rng(0)

    def normal(self, count, seed):
        return self._generator.standard_normal(count, np.float32)


@dataclass(frozen=True)
class Case:
    kernel: str
    workload: Task
    params: dict

    @property
    def label(self):
        values = ",".join(map(str, self.params.values()))
        return f"{self.kernel} {self.workload.label.partition(' ')[2]} {values}"


def workload_of(kernel, sizes, dtype="float16", **options):
    task = TASKS[kernel.partition("/")[0]]
    return task(dtype=dtype, **dict(zip(task.size_names, sizes, strict=True)), **options)


def at_defaults(kernel, sizes, dtype="float16", **options):
    return Case(kernel, workload_of(kernel, sizes, dtype, **options), KERNELS[kernel].defaults)


def covering(configs):
    """A few of `configs`, the first among them, that have every value which any of them has."""
    chosen = [configs[0]]
    unseen = {item for params in configs for item in params.items()} - set(configs[0].items())
    while unseen:
        chosen.append(max(configs, key=lambda params: len(unseen & set(params.items()))))
        unseen -= set(chosen[-1].items())
    return chosen


def cases_of(name, dtype):
    kernel, loaded = KERNELS[name], Loaded(KERNELS[name], {})
    first, *others = SIZES[name]
    variants = [{}]
    if name.startswith("gemm"):
        variants = [{"layout": "standard"}, {"layout": "linear"}]
    for options in variants:
        workload = workload_of(name, first, dtype, **options)
        served = [p for p in configurations(kernel, 0) if loaded.supports(workload, p, DEVICE)]
        if not served:
            continue
        chosen = covering(served)
        pairs = [*((first, p) for p in chosen), *zip(others, itertools.cycle(chosen))]
        for turn, (sizes, params) in enumerate(pairs):
            bias = {"bias": (turn + list(DTYPES).index(dtype)) % 2 == 1} if options else {}
            workload = workload_of(name, sizes, dtype, **options, **bias)
            fits = loaded.supports(workload, params, DEVICE)
            yield Case(name, workload, params if fits else kernel.defaults)


MATRIX = {(name, dtype): list(cases_of(name, dtype)) for name in KERNELS for dtype in DTYPES}


def is_tiny(case):
    return any(0 < case.workload.elements(operand) < 8 for operand in case.workload.array_inputs)


def matrix():
    """By default, a seeded case of each kernel in each dtype, one of them under 8 elements."""
    for name in KERNELS:
        chooser = random.Random(name)
        tiny_dtype = chooser.choice(list(DTYPES))
        for dtype in DTYPES:
            cases = MATRIX[name, dtype]
            sampled = chooser.choice([c for c in cases if is_tiny(c) == (dtype == tiny_dtype)])
            for case in cases:
                marks = [] if case is sampled else [pytest.mark.slow]
                yield pytest.param(case, marks=marks, id=case.label)


class Rig:
    """Runs kernel files in this process, with the emulator in place of Metal."""

    def __init__(self, cache):
        self._emulator = emulator.Emulator(cache)

    def check(self, case, distributions=(NORMAL,), edit=lambda source: source):
        """Assert that the kernel is right, and return what its last call did."""
        workload, kernel = case.workload, KERNELS[case.kernel]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(mx.fast, "metal_kernel", self._emulator.metal_kernel)
            loaded = Loaded(Kernel.parse(kernel.name, edit(kernel.source)), {})
        assert loaded.supports(workload, case.params, DEVICE)
        run = loaded.bind(Candidate(kernel, case.params), workload)
        arrays = SeededArrays()
        for distribution in distributions:
            inputs = workload.generate(SecretValues(arrays, workload.dtype, distribution))
            exact = [x if isinstance(x, float) else x.astype(np.float64) for x in inputs]
            dtype = getattr(mx, workload.dtype)
            self._emulator.reset()
            output = run(*(x if isinstance(x, float) else mx.array(x, dtype) for x in exact))
            assert (output.shape, output.dtype) == (workload.shape(workload.outputs[0]), dtype)

            errors, got = Errors(), np.array(output.astype(mx.float32))
            with np.errstate(all="ignore"):
                (expected,) = workload.reference(arrays.xp, *exact)
                target = Target.of(arrays.xp, expected, workload.dtype)
                errors.add(arrays.xp, got, target, workload.dtype)
            assert errors.within(), f"{distribution}: {errors.complaint(output.shape, None)}"
        return self._emulator.counts


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("emulator"))


@pytest.mark.parametrize("case", list(matrix()))
def test_matches_the_reference(rig, case):
    counts = rig.check(case, DISTRIBUTIONS + case.workload.own_distributions)
    (output,) = case.workload.outputs
    assert counts.bytes_stored.total() == case.workload.bytes_of(output)


@pytest.mark.parametrize("name", KERNELS)
def test_the_matrix_has_every_value_of_every_parameter(name):
    wanted = {(key, value) for key, values in KERNELS[name].space.items() for value in values}
    for dtype in DTYPES:
        cases = MATRIX[name, dtype]
        absent = wanted - {item for case in cases for item in case.params.items()}
        only_float16 = wanted & {("half_operands", True)}
        assert absent == (set() if dtype == "float16" else only_float16)
        assert any(map(is_tiny, cases))
        if name.startswith("gemm"):
            assert {case.workload.bias for case in cases} == {False, True}


@pytest.mark.parametrize("layout", ["standard", "linear"])
def test_gemm_uses_simdgroup_matrices_and_reuses_its_tiles(rig, layout):
    m, n, k = 128, 192, 64
    case = at_defaults("gemm/tiled", (m, n, k), layout=layout)
    counts = rig.check(case)
    assert counts.matrix_multiplies == m * n * k // 8**3
    assert counts.bytes_loaded["a"] == 2 * m * n * k // case.params["block_n"]
    assert counts.bytes_loaded["b"] == 2 * m * n * k // case.params["block_m"]
    assert counts.bytes_loaded["a"] / counts.loads["a"] >= 16
    assert counts.bytes_loaded["b"] / counts.loads["b"] >= 16


@pytest.mark.parametrize(
    ("name", "layout"), [("gemm/few_rows", "standard"), ("gemm/few_rows_linear", "linear")]
)
def test_gemm_of_few_rows_reads_b_once_in_vectors(rig, name, layout):
    counts = rig.check(at_defaults(name, (3, 256, 512), layout=layout))
    assert counts.bytes_loaded["b"] == 2 * 256 * 512
    assert counts.loads["b"] == 256 * 512 // 4


@pytest.mark.parametrize("name", ROW_KERNELS)
@pytest.mark.parametrize("cols", [4096, 4093])
def test_rows_are_read_at_most_twice_in_vectors(rig, name, cols):
    rows, passes = 3, 1 if name.endswith("resident") else 2
    counts = rig.check(at_defaults(name, (rows, cols)))
    assert counts.bytes_loaded["x"] == passes * 2 * rows * cols
    assert counts.loads["x"] == passes * rows * (cols // 4 + cols % 4)
    assert counts.simd_collectives > 0
    assert (counts.launches, counts.barriers) == (1, rows)


@pytest.mark.parametrize("name", ["softmax/resident", "rmsnorm/resident"])
def test_short_rows_share_a_simdgroup(rig, name):
    rows = 70001
    counts = rig.check(at_defaults(name, (rows, 24)))
    assert counts.barriers == 0
    assert 0 < counts.simd_collectives < rows / 4


def as_the_end_of_huge_arrays(case, skipped, axis, per_group, moved, shaped):
    """An edit that puts `skipped` imaginary rows before the real ones, and skips their groups.

    `moved` gives the length of a row of each array that gets them.
    """
    assert skipped * min(length for length in moved.values() if length > 1) > 2**32
    rows, cols = case.workload.shape(next(o for o in case.workload.inputs if o.name == shaped))
    prelude = [f"{name} -= {skipped * length}L;" for name, length in moved.items()]
    prelude.append(f"threadgroup_position_in_grid.{axis} += {skipped // per_group};")
    prelude.append(f"const int huge[2] = {{{skipped + rows}, {cols}}};")
    opening = 'SOURCE = """\n'
    return lambda source: source.replace(f"{shaped}_shape", "huge").replace(
        opening, opening + "\n".join(prelude) + "\n"
    )


def huge_cases():
    skipped = 2**27
    for name in ROW_KERNELS:
        case = at_defaults(name, (3, 4093))
        edit = as_the_end_of_huge_arrays(case, skipped, "y", 1, {"x": 4093, "y": 4093}, "x")
        yield pytest.param(case, edit, id=name)
    case = at_defaults("gemm/tiled", (70, 67, 45))
    per_group = case.params["block_m"] * case.params["band"]
    edit = as_the_end_of_huge_arrays(case, skipped, "z", per_group, {"a": 45, "c": 67}, "a")
    yield pytest.param(case, edit, id="gemm/tiled")
    case = at_defaults("gemm/few_rows_linear", (1, 67, 45), layout="linear")
    per_group = case.params["columns"] * case.params["simdgroups"]
    edit = as_the_end_of_huge_arrays(case, skipped, "y", per_group, {"b": 45, "c": 1}, "b")
    yield pytest.param(case, edit, id="gemm/few_rows_linear")


@pytest.mark.slow
@pytest.mark.parametrize(("case", "edit"), list(huge_cases()))
def test_offsets_past_32_bits(rig, case, edit):
    rig.check(case, edit=edit)
    with pytest.raises(emulator.KernelFault, match="out-of-bounds"):
        rig.check(case, edit=lambda source: edit(source).replace("size_t", "uint"))


def test_the_guides_example_runs(tmp_path, monkeypatch):
    guide = (MetalMlx().folder / "guide.md").read_text(encoding="utf-8")
    (source,) = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    kernel = Kernel.parse("example.py", source)
    screen(kernel, MetalMlx())
    monkeypatch.setattr(mx.fast, "metal_kernel", emulator.Emulator(tmp_path).metal_kernel)
    example = {}
    exec(source, example)
    x = mx.arange(-500, 501).reshape(7, 143).astype(mx.bfloat16)
    assert mx.array_equal(example["run"](x, 0.25, **kernel.defaults), mx.where(x > 0, x, x / 4))
