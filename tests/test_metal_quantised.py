"""The quantised Metal kernels: right in every format, and built to be fast by the counts."""

import itertools

import numpy as np
import pytest

from autoresearch import catalogue
from autoresearch.backends.metal_mlx.backend import MetalMlx
from autoresearch.dtypes import DTYPES
from autoresearch.judge.values import DISTRIBUTIONS, NORMAL
from autoresearch.kernel import Candidate, Kernel
from autoresearch.loader import Loaded
from autoresearch.numpy_arrays import NumpyArrays
from autoresearch.search.tuner import configurations
from autoresearch.tasks.quant_formats import AFFINE, GGUF

from .metal_rig import (
    DEVICE,
    KERNELS,
    QUANTISED,
    Case,
    assert_right,
    at_defaults,
    covering,
    draws,
    mx,
    workload_of,
)

FORMATS = [*GGUF, *AFFINE]
# m, n, and k in blocks. The first sizes meet every value of every parameter.
SIZES = {
    "few_rows": [(3, 67, 19), (1, 1, 1), (8, 37, 3), (5, 3, 70)],
    "skinny": [(7, 67, 19), (1, 1, 1), (32, 37, 3), (17, 3, 70)],
    "tiled": [(131, 139, 3), (1, 1, 1), (7, 33, 9), (64, 64, 1)],
}
# Scales, and in Q5_K and Q6_K the top bits, are loaded by each of the lanes that they serve.
PIECE_BYTES = {"q4_k": 32, "q5_k": 48, "q6_k": 36, "affine4": 16, "affine8": 32}


def everything(workload):
    return DISTRIBUTIONS + workload.own_distributions


def cases_of(name, dtype):
    kernel, loaded = KERNELS[name], Loaded(KERNELS[name], {})
    format = kernel.built_in["format"]
    group_sizes = itertools.cycle([32, 64, 128] if format in AFFINE else [64])

    def sized(m, n, blocks):
        group_size = next(group_sizes)
        k = blocks * (group_size if format in AFFINE else GGUF[format].weights)
        return workload_of(name, (m, n, k), dtype, strict=True, group_size=group_size)

    first, *others = SIZES[name.partition("/")[2].removesuffix(f"_{format}")]
    probe = sized(*first)
    chosen = covering([p for p in configurations(kernel, 0) if loaded.supports(probe, p, DEVICE)])
    for sizes, params in [*((first, p) for p in chosen), *zip(others, itertools.cycle(chosen))]:
        workload = sized(*sizes)
        fits = loaded.supports(workload, params, DEVICE)
        yield Case(name, workload, params if fits else kernel.defaults)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", QUANTISED)
def test_is_strictly_right_at_each_value_of_each_parameter(metal_rig, name, dtype):
    unseen = {(key, value) for key, values in KERNELS[name].space.items() for value in values}
    for case in cases_of(name, dtype):
        counts = metal_rig.check(case, everything(case.workload))
        assert counts.bytes_stored.total() == case.workload.bytes_of(case.workload.outputs[0])
        unseen -= set(case.params.items())
    assert unseen <= (set() if dtype == "float16" else {("half_operands", True)})


@pytest.mark.parametrize("family", [pytest.param("few_rows", marks=pytest.mark.slow), "skinny"])
def test_affine_arrays_of_under_eight_elements(metal_rig, family):
    metal_rig.check(at_defaults(f"quant_matmul/{family}_affine4", (1, 1, 32), group_size=32))


@pytest.mark.slow
@pytest.mark.parametrize("family", SIZES)
def test_a_whole_vocabulary(metal_rig, family):
    metal_rig.check(at_defaults(f"quant_matmul/{family}_q4_0", (1, 151936, 32)))


def assert_reads_weights(counts, workload, times):
    piece_bytes = PIECE_BYTES.get(workload.format) or GGUF[workload.format].bytes
    assert counts.bytes_loaded["w"] == times * workload.n * workload.k // 32 * piece_bytes
    assert counts.loads["w"] <= times * workload.n * workload.k // 32 * 5


@pytest.mark.parametrize("format", FORMATS)
def test_few_rows_read_the_weights_once_without_threadgroup_memory(metal_rig, format):
    dtype = ("float16", "float32")[FORMATS.index(format) % 2]
    case = at_defaults(f"quant_matmul/few_rows_{format}", (8, 8, 768), dtype, strict=True)
    counts = metal_rig.check(case, everything(case.workload))
    assert_reads_weights(counts, case.workload, 1)
    assert counts.loads["x"] == 8 * 8 * 768 // 4 // case.params["columns"]
    assert (counts.launches, counts.threadgroup_bytes, counts.barriers) == (1, 0, 0)


def test_skinny_products_decode_the_weights_once_into_matrices(metal_rig):
    m, n, k = 16, 32, 1024
    case = at_defaults("quant_matmul/skinny_q4_k", (m, n, k), strict=True)
    counts, groups = metal_rig.check(case, everything(case.workload)), n // case.params["columns"]
    assert_reads_weights(counts, case.workload, 1)
    assert counts.matrix_multiplies == m * n * k // 8**3
    assert counts.bytes_loaded["x"] == 2 * m * k * groups
    assert (counts.launches, counts.barriers) == (1, groups)


def test_prefill_uses_simdgroup_matrices_and_decodes_a_weight_once_a_tile(metal_rig):
    m, n, k = 128, 64, 256
    case = at_defaults("quant_matmul/tiled_q6_k", (m, n, k), strict=True)
    counts = metal_rig.check(case, everything(case.workload))
    assert_reads_weights(counts, case.workload, m // case.params["block_m"])
    assert counts.matrix_multiplies == m * n * k // 8**3
    assert counts.bytes_loaded["x"] == 32 * counts.loads["x"] == 2 * m * k


@pytest.mark.parametrize("format", FORMATS)
def test_the_fallback_is_strictly_right(format):
    for dtype in DTYPES:
        workload = workload_of("quant_matmul", (3, 19, 768), dtype, format=format, strict=True)
        framework = catalogue.baselines(MetalMlx(), workload)[0]
        run = Loaded(framework, {}).bind(Candidate(framework, {}), workload)
        for drawn in draws(workload, everything(workload)):
            assert_right(run, workload, *drawn)


def test_the_fallback_dequantises_a_large_matrix_in_slabs():
    workload = workload_of("quant_matmul", (2, 19, 256), format="q4_k")
    framework = catalogue.baselines(MetalMlx(), workload)[0]
    assert "2**24" in framework.source
    small = Kernel.parse("framework.py", framework.source.replace("2**24", "2**11"))
    run = Loaded(small, {}).bind(Candidate(small, {}), workload)
    assert_right(run, workload, *next(draws(workload, [NORMAL])))


@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("format", AFFINE)
def test_the_affine_reference_is_what_mlx_dequantises(format, group_size):
    layout = {"group_size": group_size, "bits": AFFINE[format]}
    stored = mx.quantize(mx.random.normal((5, 256), key=mx.random.key(0)), **layout)
    workload = workload_of("quant_matmul", (256, 5, 256), format=format, group_size=group_size)
    w, scales, biases = map(np.array, stored)
    assert (w.shape, scales.shape) == tuple(map(workload.shape, workload.inputs[1:3]))
    wide = (scales.astype(np.float64), biases.astype(np.float64))
    (expected,) = workload.reference(NumpyArrays().xp, np.eye(256), w, *wide)
    np.testing.assert_allclose(expected.value.T, mx.dequantize(*stored, **layout), atol=1e-6)
