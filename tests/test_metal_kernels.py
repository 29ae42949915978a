"""The shipped Metal kernels are right in the emulator, at each value of each parameter."""

import itertools
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from autoresearch import catalogue
from autoresearch.backends.metal_mlx import emulator
from autoresearch.backends.metal_mlx.backend import MetalMlx
from autoresearch.dtypes import DTYPES
from autoresearch.judge.screen import screen
from autoresearch.judge.values import DISTRIBUTIONS, NORMAL
from autoresearch.kernel import Candidate, Kernel
from autoresearch.loader import Loaded
from autoresearch.search.tuner import configurations

from .metal_rig import (
    DEVICE,
    KERNELS,
    QUANTISED,
    TASKS,
    Case,
    assert_right,
    at_defaults,
    covering,
    draws,
    mx,
    workload_of,
)

# Each configuration gets the first sizes of a list. The others take configurations in turn.
FEW_ROWS = [(3, 261, 523), (1, 1, 1), (1, 5, 1), (2, 2, 3), (1, 4, 4), (8, 135, 67), (5, 256, 512)]
ROW_SIZES = [(5, 781), (1, 1), (1, 7), (3, 2), (70, 7), (37, 24), (9, 130), (2, 4096), (3, 4099)]
SIZES = {
    "gemm/tiled": [(131, 139, 45), (1, 1, 1), (2, 2, 3), (7, 33, 1), (128, 128, 64), (530, 9, 20)],
    "gemm/few_rows": FEW_ROWS,
    "gemm/few_rows_linear": FEW_ROWS,
    **{name: [*ROW_SIZES, (3, 16384)] for name in KERNELS if name.endswith("resident")},
    **{name: [(3, 20011), *ROW_SIZES] for name in KERNELS if name.endswith("streaming")},
    "reduce/streaming": [(2, 140003), *ROW_SIZES],
    "cross_entropy/streaming": [(4, 70001), *ROW_SIZES, (1100, 9)],
    "swiglu/flat": [(5, 4099), (1, 1), (1, 7), (3, 2), (2, 4096)],
    "rope/shared_angles": [
        (3, 3, 37, 22), (1, 1, 1, 2), (1, 3, 1, 6), (3, 5, 1, 128), (2, 1, 3, 4110), (1, 2, 70, 12),
    ],
    "attention/flash": [
        (2, 4, 2, 141, 40), (1, 1, 1, 1, 1), (1, 2, 1, 2, 3), (1, 3, 1, 128, 64), (1, 1, 1, 37, 72),
        (1, 2, 2, 70, 128), (1, 1, 1, 35, 256), (1, 1, 1, 20, 237),
    ],
    "decode_attention/split": [
        (2, 6, 2, 530, 40), (1, 1, 1, 1, 1), (1, 2, 1, 2, 3), (2, 71, 1, 300, 64),
        (3, 16, 1, 70, 128), (1, 18, 2, 290, 256), (9, 2, 2, 9, 237), (1, 2, 1, 9000, 8),
    ],
    "swiglu_mlp/tiled": [
        (131, 139, 77), (1, 1, 1), (2, 2, 3), (7, 33, 1), (64, 64, 128), (530, 9, 20),
    ],
    "swiglu_mlp/few_rows": FEW_ROWS,
    "fused_linear/few_rows": FEW_ROWS,
    "fused_qkv/few_rows": [(m, n, 1 + n // 3, k) for m, n, k in FEW_ROWS],
    **{
        f"fused_quant_linear/few_rows_{format}": [(3, 67, 608), (1, 1, 32), (8, 37, 96)]
        for format in ("affine4", "affine8")
    },
}  # fmt: skip
LAYERS = [
    {"norm": "rms", "activation": "silu", "gate": True},
    {"residual": True},
    {"norm": "layer", "bias": True, "activation": "gelu"},
    {"norm": "rms_offset", "bias": True, "activation": "gelu_tanh", "gate": True, "residual": True},
    {"activation": "relu", "bias": True},
]
OPTIONS = {
    "fused_linear": LAYERS,
    "fused_qkv": [{"norm": "rms"}, {"norm": "layer", "bias": True}, {"norm": "rms_offset"}, {}],
    "fused_quant_linear": [layer | {"group_size": 32} for layer in LAYERS],
    "gemm": [{"layout": "standard"}, {"layout": "linear"}],
    "reduce": [{"op": "sum"}, {"op": "max"}],
    "rope": [{"interleaved": False}, {"interleaved": True}],
    "attention": [{"causal": True}, {"causal": False}],
}


def cases_of(name, dtype):
    kernel, loaded = KERNELS[name], Loaded(KERNELS[name], {})
    first, *others = SIZES[name]
    for options in OPTIONS.get(name.partition("/")[0], [{}]):
        workload = workload_of(name, first, dtype, **options)
        served = [p for p in configurations(kernel, 0) if loaded.supports(workload, p, DEVICE)]
        if not served:
            continue
        chosen = covering(served)
        pairs = [*((first, p) for p in chosen), *zip(others, itertools.cycle(chosen))]
        for turn, (sizes, params) in enumerate(pairs):
            bias = (
                {"bias": (turn + list(DTYPES).index(dtype)) % 2 == 1} if "layout" in options else {}
            )
            workload = workload_of(name, sizes, dtype, **options, **bias)
            fits = loaded.supports(workload, params, DEVICE)
            yield Case(name, workload, params if fits else kernel.defaults)


PLAIN = [name for name in KERNELS if name not in QUANTISED]
MATRIX = {(name, dtype): list(cases_of(name, dtype)) for name in PLAIN for dtype in DTYPES}


def is_tiny(case):
    floats = (operand for operand in case.workload.array_inputs if operand.dtype is None)
    return any(case.workload.elements(operand) < 8 for operand in floats)


def matrix():
    """By default, two seeded cases of each kernel: one under 8 elements, one of another dtype."""
    for name in PLAIN:
        chooser = random.Random(name)
        sampled = [
            chooser.choice([case for case in MATRIX[name, dtype] if is_tiny(case) == tiny])
            for dtype, tiny in zip(chooser.sample(list(DTYPES), 2), (True, False), strict=True)
        ]
        for dtype in DTYPES:
            for case in MATRIX[name, dtype]:
                marks = [] if case in sampled else [pytest.mark.slow]
                yield pytest.param(case, marks=marks, id=case.label)


@pytest.mark.parametrize("case", list(matrix()))
def test_matches_the_reference(metal_rig, case):
    workload = case.workload
    counts = metal_rig.check(case, DISTRIBUTIONS + workload.own_distributions)
    if counts.launches == 1:
        assert counts.bytes_stored.total() == sum(map(workload.bytes_of, workload.outputs))


@pytest.mark.parametrize("name", PLAIN)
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


@pytest.mark.parametrize("label", [-1, 9, 2**32])
def test_a_label_that_is_no_class_gives_nan_and_reads_nothing(metal_rig, label):
    run = metal_rig.bind(at_defaults("cross_entropy/streaming", (8, 9)))
    targets = mx.array([0] * 7 + [label], mx.int64)
    assert np.isnan(run(mx.zeros((8, 9), mx.float16), targets).item())


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("task", [task for task in TASKS if task != "quant_matmul"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_fallback_is_right_on_all_inputs_and_other_baselines_on_timed_ones(task, dtype):
    usual = workload_of(task, [64] * len(TASKS[task].size_names), dtype)
    usual = usual.resized(usual.awkward_sizes()[0])
    chosen = [replace(usual, **options) for options in OPTIONS.get(task, [])]
    for workload in dict.fromkeys([usual, *usual.variants(), *chosen]):
        framework, *others = catalogue.baselines(MetalMlx(), workload)
        everything = DISTRIBUTIONS + workload.own_distributions
        for baseline in (framework, *others):
            run = Loaded(baseline, {}).bind(Candidate(baseline, {}), workload)
            for drawn in draws(workload, everything if baseline is framework else [NORMAL]):
                assert_right(run, workload, *drawn)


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
