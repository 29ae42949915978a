"""The functions under MLX's transformations."""

from typing import Any

import mlx.core as mx
import numpy as np
import pytest

from autoresearch.backend import Run
from autoresearch.packages.checks.subject import Subject


@pytest.fixture(autouse=True)
def _functional(subject: Subject) -> None:
    if any(operand.mutable for operand in subject.workload.array_inputs):
        pytest.skip("MLX's transformations are for functions that change no input")


def test_it_compiles(subject: Subject) -> None:
    if not subject.export.on_device:
        pytest.skip("needs an Apple GPU")
    assert not subject.complaint(mx.compile(subject.function), subject.deal(subject.workload))


def test_gradients_are_the_frameworks(subject: Subject) -> None:
    dealt = subject.deal(subject.small_case)

    def gradients(run: Run) -> Any:
        def of_first(first: mx.array, *rest: Any) -> mx.array:
            def weighted(x: mx.array) -> mx.array:
                result: Any = run(x, *rest)
                y: mx.array = result[0] if isinstance(result, tuple) else result
                return (y * mx.random.normal(y.shape, key=mx.random.key(0))).sum()

            if not mx.issubdtype(first.dtype, mx.floating):
                pytest.skip("its first input has no gradient")
            gradient: mx.array = mx.grad(weighted)(first)
            return gradient.astype(mx.float32)

        return subject.export.runtime.verify(of_first, dealt.inputs, None)

    ours, theirs = map(gradients, (subject.function, subject.framework(dealt.workload)))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.02 * np.nanmax(np.abs(theirs)))
