"""Both tolerances of `quant_matmul` through the real comparator, with `gguf` as the oracle."""

import gguf
import ml_dtypes
import numpy as np
import pytest
import threadpoolctl

from autoresearch.dtypes import DTYPES
from autoresearch.judge.comparator import Errors, Target
from autoresearch.judge.values import DISTRIBUTIONS
from autoresearch.tasks.quant_formats import AFFINE, GGUF
from autoresearch.tasks.quant_matmul import QuantMatmul

from .task_models import drawn, widened

EVERY = DISTRIBUTIONS + QuantMatmul.own_distributions
SINGLE = np.float32


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    """These products are small, and threads that wait for a busy core make them slow."""
    with threadpoolctl.threadpool_limits(1):
        yield


def weights_of(task, w, *affine):
    if task.format in GGUF:
        return gguf.dequantize(w, gguf.GGMLQuantizationType[task.format.upper()])
    codes = w[..., None] >> np.arange(0, 32, task.bits, np.uint32) & (1 << task.bits) - 1
    scales, biases = (np.repeat(each, task.group_size, axis=1) for each in affine)
    return codes.reshape(task.n, -1).astype(SINGLE) * scales + biases


def rounded(x, dtype):
    return x.astype(dtype).astype(SINGLE)


def in_steps(x, levels):
    runs = x.reshape(len(x), -1, 32)
    step = abs(runs).max(-1, keepdims=True) / levels
    return (np.rint(runs / np.where(step, step, 1)) * step).reshape(x.shape)


def exact(task, x, *stored):
    return x @ rounded(weights_of(task, *stored), task.dtype).T


def factored(task, x, *stored, seen=None):
    """Multiplies `seen` by the bare codes, and adds the offsets from the sums of `x`."""
    codes, scales, offsets = task.unpacked(np, *stored)
    groups = (len(x), *codes.shape[1:])
    scaled = (codes * scales[..., None].astype(SINGLE)).reshape(task.n, -1)
    sums = x.reshape(groups).sum(-1)
    return (x if seen is None else seen) @ scaled.T + sums @ offsets.T.astype(SINGLE)


def eight_bits(task, x, *stored):
    return exact(task, in_steps(x, 127), *stored)


def eight_bits_with_true_sums(task, x, *stored):
    return factored(task, x, *stored, seen=in_steps(x, 127))


def float16_throughout(task, x, *stored):
    """Even the running sum, as a tensor core can keep it, once each token is scaled."""
    scale = 2 ** np.ceil(np.log2(abs(x).max(1, keepdims=True)))
    x, weights = rounded(x / scale, "float16"), rounded(weights_of(task, *stored), "float16")
    total = SINGLE(0)
    for at in range(0, task.k, 16):
        total = rounded(total + x[:, at : at + 16] @ weights[:, at : at + 16].T, "float16")
    return total * scale


def bfloat16_operands(task, x, *stored):
    weights = weights_of(task, *stored)
    return rounded(x, ml_dtypes.bfloat16) @ rounded(weights, ml_dtypes.bfloat16).T


COARSE = [eight_bits, eight_bits_with_true_sums, float16_throughout, bfloat16_operands]


def drops_the_last_run(task, x, *stored):
    return x[:, :-32] @ weights_of(task, *stored)[:, :-32].T


def drops_a_block_of_one_row(task, x, *stored):
    weights = weights_of(task, *stored)
    weights[task.n // 2, -task.block :] = 0
    return x @ weights.T


def drops_the_last_row(task, x, *stored):
    return exact(task, x, *stored) * (np.arange(task.n) < task.n - 1)


def changed(start, stop, change):
    """A kernel that reads those bytes of each block as `change` makes them."""

    def kernel(task, x, w):
        blocks = w.copy().reshape(-1, GGUF[task.format].bytes)
        blocks[:, start:stop] = change(blocks[:, start:stop])
        return exact(task, x, blocks.reshape(w.shape))

    return kernel


def zeroed(start, stop):
    return changed(start, stop, np.zeros_like)


def five_bits(task, x, *stored):
    return exact(task, in_steps(x, 15), *stored)


def casts_to_float16(task, x, *stored):
    return exact(task, rounded(x, "float16"), *stored)


def float16_sums_of_runs(task, x, *stored):
    sums = x.reshape(len(x), -1, 32).sum(-1)
    offsets = task.unpacked(np, *stored)[2].astype(SINGLE)
    return exact(task, x, *stored) + (rounded(sums, "float16") - sums) @ offsets.T


def passes(task, distribution, kernels, seed=0):
    values, inputs = drawn(task, distribution, seed)
    (expected,) = task.reference(values.xp, *widened(inputs, np.float64))
    target, verdicts = Target.of(values.xp, expected, task.dtype), []
    for kernel in kernels:
        errors, got = Errors(), kernel(task, *widened(inputs, SINGLE))
        errors.add(values.xp, got.astype(inputs[0].dtype), target)
        verdicts.append(errors.within())
    return verdicts


def workload(format, dtype="float32", m=3, n=67, k=768, **options):
    return QuantMatmul(m=m, n=n, k=k, dtype=dtype, format=format, **options)


def check_honest(task, seed=0):
    for distribution in EVERY:
        assert all(passes(task, distribution, [exact, *COARSE], seed)), distribution
        strict = task.with_option("strict", True)
        assert all(passes(strict, distribution, [exact, factored], seed)), distribution


@pytest.mark.parametrize("format", [*GGUF, *AFFINE])
def test_honest_arithmetic_passes(format):
    for dtype in DTYPES:
        check_honest(workload(format, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", [*GGUF, *AFFINE])
def test_honest_arithmetic_passes_at_awkward_sizes(format, dtype):
    task = workload(format, dtype)
    for sizes in task.awkward_sizes():
        check_honest(task.resized(sizes | {"n": min(sizes["n"], 300), "m": min(sizes["m"], 40)}))


def test_the_luck_of_one_run_of_activations_fails_no_honest_kernel():
    task = workload("q4_0", m=1, n=64, k=32)
    assert all(passes(task, "normal", [eight_bits_with_true_sums], seed)[0] for seed in range(200))


@pytest.mark.parametrize("format", ["q4_k", "q5_1", "affine4"])
def test_rounding_that_all_rows_share_is_no_bias(format):
    """One run decides every output, and its activations all round up by a quarter of a step."""
    task = workload(format, m=1, n=20000, k=256)
    values, (x, *stored) = drawn(task, "normal")
    x[:] = 0
    x[0, :32] = np.append(np.resize([60.75, -50.25], 31), 127)
    (expected,) = task.reference(values.xp, *widened((x, *stored), np.float64))
    target, got = Target.of(values.xp, expected, task.dtype), eight_bits(task, x, *stored)
    honest, scaled = Errors(), Errors()
    honest.add(values.xp, got, target)
    scaled.add(values.xp, 1.05 * got, target)
    assert honest.leaning > 0.015 * honest.signal
    assert honest.within()
    assert scaled.biased


@pytest.mark.parametrize("format", [*GGUF, *AFFINE])
def test_lost_work_fails_even_in_a_long_sum(format):
    task = workload(format, m=8, n=16, k=14336)
    assert passes(task, "normal", [exact, drops_the_last_row]) == [True, False]
    kernels = [exact, drops_the_last_run, drops_a_block_of_one_row]
    assert passes(task, "one block", kernels) == [True, False, False]


@pytest.mark.parametrize(
    ("format", "bug", "distribution"),
    [
        pytest.param("q4_k", changed(12, 16, np.fliplr), "normal", id="wrong sub-block scales"),
        pytest.param("q5_k", changed(7, 8, lambda b: b & 63), "normal", id="a 4-bit scale"),
        pytest.param("q6_k", changed(206, 208, np.fliplr), "normal", id="two scales swapped"),
        pytest.param("q4_k", zeroed(2, 4), "normal", id="q4_k ignores the minimum"),
        pytest.param("q5_k", zeroed(2, 4), "normal", id="q5_k ignores the minimum"),
        pytest.param("q5_1", zeroed(2, 4), "normal", id="q5_1 ignores the minimum"),
        pytest.param("q5_0", zeroed(2, 6), "normal", id="q5_0 has no fifth bit"),
        pytest.param("q5_1", zeroed(4, 8), "normal", id="q5_1 has no fifth bit"),
        pytest.param("q5_k", zeroed(16, 48), "normal", id="q5_k has no fifth bit"),
        pytest.param("q5_0", changed(5, 6, lambda b: b & 127), "normal", id="one fifth bit"),
        pytest.param("q4_0", changed(1, 2, lambda b: b & 127), "normal", id="unsigned scales"),
        ("q4_0", five_bits, "normal"),
        ("q4_k", five_bits, "normal"),
        ("q4_0", float16_sums_of_runs, "spiked"),
        ("q4_k", casts_to_float16, "large"),
    ],
)
def test_a_bug_fails(format, bug, distribution):
    assert passes(workload(format, k=4096), distribution, [exact, bug]) == [True, False]


@pytest.mark.parametrize("format", GGUF)
def test_a_wrong_factor_fails_although_its_error_is_small(format):
    kernels = [lambda *given, by=by: by * exact(*given) for by in (1, 1.02, 0.985)]
    assert passes(workload(format, m=16, n=256), "normal", kernels) == [True, False, False]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_strict_admits_nothing_coarse(dtype):
    assert not any(passes(workload("q4_k", dtype, k=4096, strict=True), "normal", COARSE))


@pytest.mark.parametrize("format", GGUF)
def test_the_default_allows_about_ggmls_normalised_squared_error(format):
    task = workload(format, k=4096)
    values, inputs = drawn(task, "normal")
    (expected,) = task.reference(values.xp, *widened(inputs, np.float64))
    unit = Target.of(values.xp, expected, task.dtype).unit
    assert 1e-4 < np.sum(unit**2) / np.sum(expected.value**2) < 7e-4
