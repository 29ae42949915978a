"""Every backend's own kernels, through the same judge as anyone's."""

import random

import pytest

from autoresearch import catalogue
from autoresearch.cli import config
from autoresearch.dtypes import DTYPES
from autoresearch.judge.contender import Contender
from autoresearch.judge.screen import screen
from autoresearch.kernel import Candidate
from autoresearch.search.tuner import configurations
from autoresearch.trial import Status

EXAMINERS = {
    "cpu_c": "cpu_examiner",
    "cuda_triton": "triton_examiner",
    "metal_mlx": "metal_examiner",
}
NEEDS = {"cpu_c": [], "cuda_triton": [pytest.mark.triton], "metal_mlx": [pytest.mark.metal]}
VARIANTS = {
    "gemm": [
        {"m": 200, "n": 264, "k": 136},
        {"m": 72, "n": 128, "k": 512, "layout": "linear", "bias": True},
    ],
    "softmax": [{"rows": 70, "cols": 1000}],
    "rmsnorm": [{"rows": 70, "cols": 1000}],
}
SPECIALISED = {
    "few_rows.py": [{"m": 3, "n": 264, "k": 136}, {"m": 8, "n": 70, "k": 513, "bias": True}],
    "few_rows_linear.py": [
        {"m": 3, "n": 264, "k": 136, "layout": "linear"},
        {"m": 8, "n": 70, "k": 513, "layout": "linear", "bias": True},
    ],
}
# How many cases run by default, each of a different task. The rest are slow.
SAMPLED = {"cpu_c": 3, "cuda_triton": 2, "metal_mlx": 1}


def matrix():
    for name, backend in config.backends().items():
        dtypes = ["float32"] if name == "cpu_c" else DTYPES
        shuffler = random.Random(name)
        sampled_tasks = shuffler.sample(list(VARIANTS), SAMPLED[name])
        for task, variants in VARIANTS.items():
            cases = [
                (kernel, config.default_task(task, name, dtype=dtype, **variant))
                for kernel in catalogue.shipped_kernels(backend, task)
                for dtype in dtypes
                for variant in SPECIALISED.get(kernel.name, variants)
                if (kernel.name, dtype) != ("persistent_tma.py", "float32")
            ]
            sampled = shuffler.choice(cases) if task in sampled_tasks else None
            for case in cases:
                marks = NEEDS[name] + ([] if case is sampled else [pytest.mark.slow])
                label = f"{name} {case[0].name} {case[1].label}"
                yield pytest.param(name, *case, marks=marks, id=label)


@pytest.mark.parametrize(("backend", "kernel", "workload"), list(matrix()))
def test_passes_both_tiers(request, backend, kernel, workload):
    examiner = request.getfixturevalue(EXAMINERS[backend])
    lab = examiner.lab
    screen(kernel, lab.backend)
    first, *others = lab.supported(kernel, workload, configurations(kernel, seed=1))
    with examiner.full(Candidate(kernel, first), workload) as examination:
        assert len(examination.findings.cases) >= 6
        assert examination.findings.bit_identical is (True if lab.device.timed else None)
    other = Candidate(kernel, others[0])
    outcome = examiner.quick(other, workload, lab.build(other, workload))
    assert outcome.status in (Status.OK, Status.UNFIT), outcome.message
    assert (outcome.time_us is not None) == (lab.device.timed and outcome.status is Status.OK)


def huge():
    backend = config.backends()["cuda_triton"]
    sizes = {
        "gemm": {"m": 524289, "n": 8, "k": 4096},
        "softmax": {"rows": 524289, "cols": 4096},
        "rmsnorm": {"rows": 524289, "cols": 4096},
    }
    for task, size in sizes.items():
        kernels = catalogue.shipped_kernels(backend, task)
        yield pytest.param(kernels, config.default_task(task, backend.name, **size), id=task)
    wide = config.default_task("gemm", backend.name, m=524289, n=4096, k=8)
    yield pytest.param(catalogue.shipped_kernels(backend, "gemm")[::2], wide, id="gemm output")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("kernels", "workload"), list(huge()))
def test_offsets_past_32_bits(triton_examiner, kernels, workload):
    lab = triton_examiner.lab
    if lab.device.memory_bytes < 6 * workload.bytes:
        pytest.skip("the card is too small")
    deal, worker = lab.deal(workload), lab.crew.fresh_worker()
    for kernel in kernels:
        contender = Contender(lab, worker, Candidate(kernel, kernel.defaults))
        contender.check_call(deal)
        assert contender.peak_bytes >= workload.bytes_of(workload.outputs[0])
    lab.discard(worker)
