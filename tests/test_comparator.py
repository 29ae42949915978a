import math

import array_api_compat.numpy as xp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autoresearch.judge.comparator import Errors, Target
from autoresearch.task import Expected
from autoresearch.tasks.gemm import Gemm
from autoresearch.tasks.softmax import Softmax

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32}
dtypes = st.sampled_from(list(TYPES))
seeds = st.integers(0, 2**32)


def errors(got, expected, dtype):
    account = Errors()
    account.add(xp, got, Target.of(xp, expected, dtype))
    return account


def exact(seed, count, exponent=0):
    value = np.random.default_rng(seed).uniform(1, 2, (count, 1)) * 2.0**exponent
    return Expected(value, np.abs(value), 2)


@given(dtypes, seeds, st.integers(1, 500), st.integers(-40, 20))
def test_correct_rounding_passes_at_any_scale(dtype, seed, count, exponent):
    expected = exact(seed, count, exponent)
    with np.errstate(over="ignore"):
        assert errors(expected.value.astype(TYPES[dtype]), expected, dtype).within()


@given(dtypes, seeds, st.sampled_from([0, -1, 1.1, math.nan, math.inf]), st.data())
def test_one_bad_element_fails_and_is_named(dtype, seed, factor, data):
    expected = exact(seed, 5000)
    row = data.draw(st.integers(0, 4999))
    got = expected.value.copy()
    got[row] *= factor
    account = errors(got.astype(TYPES[dtype]), expected, dtype)
    assert not account.within()
    assert "1 of 5000 elements" in account.complaint((5000, 1), None)
    assert f"[{row}, 0] is" in account.complaint((5000, 1), None)


@given(dtypes, seeds, st.integers(-12, 12))
def test_two_percent_throughout_fails(dtype, seed, exponent):
    expected = exact(seed, 1000, exponent)
    assert not errors((1.02 * expected.value).astype(TYPES[dtype]), expected, dtype).within()


@given(seeds, st.integers(1, 99))
def test_chunks_add_up_to_the_whole(seed, split):
    expected = exact(seed, 100)
    got = expected.value * np.random.default_rng(seed).uniform(0.99, 1.01, (100, 1))
    parts = Errors()
    for rows in (slice(split), slice(split, None)):
        part = Expected(expected.value[rows], expected.scale[rows], 2)
        parts.add(xp, got[rows], Target.of(xp, part, "float16"))
    assert vars(parts) == pytest.approx(vars(errors(got, expected, "float16")))


def test_the_library_widens_the_limits_unless_it_is_itself_broken():
    expected = exact(0, 1000)
    kernel, sloppy, broken = (
        errors(expected.value * factor, expected, "float16") for factor in (1.003, 1.002, 2)
    )
    assert not kernel.within()
    assert kernel.within(sloppy)
    assert not kernel.within(broken)


def test_zeros_fail_where_the_outputs_are_tiny():
    task = Softmax(rows=4, cols=393216, dtype="float16")
    (expected,) = task.reference(xp, np.random.default_rng(0).standard_normal((4, 393216)))
    assert errors(expected.value.astype(np.float16), expected, "float16").within()
    assert not errors(np.zeros((4, 393216), np.float16), expected, "float16").within()


@pytest.mark.parametrize(
    ("dtype", "accumulator", "passes"),
    [
        ("float32", np.float32, True),
        ("float16", np.float32, True),
        ("float16", np.float16, False),
        ("bfloat16", ml_dtypes.bfloat16, False),
    ],
)
def test_a_long_sum_needs_float32_but_no_particular_order(dtype, accumulator, passes):
    generator = np.random.default_rng(0)
    a, b = (generator.standard_normal(s).astype(TYPES[dtype]) for s in ((16, 8192), (8192, 16)))
    total = np.zeros((16, 16), accumulator)
    step = 1 if passes else 32
    for k in range(0, 8192, step):
        part = a[:, k : k + step].astype(np.float32) @ b[k : k + step].astype(np.float32)
        total = (total + part).astype(accumulator)
    task = Gemm(m=16, n=16, k=8192, dtype=dtype)
    (expected,) = task.reference(xp, a.astype(float), b.astype(float))
    assert errors(total.astype(TYPES[dtype]), expected, dtype).within() is passes
