"""Every backend's own kernels, through the same judge as anyone's."""

import functools
import itertools
import random

import pytest

from autoresearch import catalogue
from autoresearch.cli import config
from autoresearch.dtypes import DTYPES
from autoresearch.errors import Rejection
from autoresearch.judge.contender import Contender
from autoresearch.judge.referee import memory_needed
from autoresearch.judge.screen import screen
from autoresearch.kernel import Candidate
from autoresearch.search.tuner import configurations
from autoresearch.tasks.quant_formats import AFFINE, GGUF
from autoresearch.trial import Status

from .support import NEEDS

BACKENDS = config.backends()
EXAMINERS = {
    "cpu_c": "cpu_examiner",
    "cuda_triton": "triton_examiner",
    "metal_mlx": "metal_examiner",
}
ROWS = {"rows": 70, "cols": 1000}
LONG_ROWS = {"rows": 3, "cols": 20011}
CASES = {
    "add_rmsnorm": [ROWS],
    "attention": [
        {"batch": 1, "heads": 4, "kv_heads": 2, "seq": 200, "head_dim": 64},
        {"batch": 2, "heads": 1, "kv_heads": 1, "seq": 136, "head_dim": 80, "causal": False},
    ],
    "attention_step": [
        {"batch": 1, "heads": 4, "kv_heads": 1, "seq": 300, "head_dim": 64},
        {"batch": 3, "heads": 2, "kv_heads": 2, "seq": 70, "head_dim": 80}
        | {"rope": "interleaved", "norm": "rms_offset"},
        {"batch": 2, "heads": 3, "kv_heads": 1, "seq": 40, "head_dim": 32}
        | {"rope": "none", "norm": "rms"},
    ],
    "cross_entropy": [ROWS, LONG_ROWS],
    "decode_attention": [
        {"batch": 1, "heads": 4, "kv_heads": 1, "seq": 1000, "head_dim": 128},
        {"batch": 3, "heads": 2, "kv_heads": 2, "seq": 150, "head_dim": 80},
    ],
    "fused_linear": [
        {"m": m, "n": 38, "k": 264, **options}
        for m in (1, 5)
        for options in (
            {"norm": "rms", "gate": True, "activation": "silu"},
            {"norm": "rms_offset", "gate": True, "bias": True, "activation": "gelu"},
            {"norm": "layer", "bias": True, "activation": "gelu_tanh", "layout": "plain"},
            {"residual": True, "activation": "relu"},
        )
    ],
    "fused_qkv": [
        {"m": m, "n_q": 38, "n_kv": 9, "k": 264, **options}
        for m in (1, 5)
        for options in ({"norm": "rms"}, {"norm": "layer", "bias": True})
    ],
    "fused_quant_linear": [
        {"m": m, "n": 38, "k": 384, "format": format, **options}
        for m, format in ((1, "affine4"), (5, "affine8"))
        for options in (
            {"norm": "rms", "gate": True, "activation": "silu"},
            {"norm": "layer", "bias": True, "activation": "gelu", "group_size": 128},
            {"norm": "rms_offset", "residual": True, "activation": "gelu_tanh", "group_size": 32},
        )
    ],
    "gemm": [
        {"m": 200, "n": 264, "k": 136},
        {"m": 72, "n": 128, "k": 512, "layout": "linear", "bias": True},
        {"m": 8, "n": 70, "k": 513, "bias": True},
        {"m": 3, "n": 264, "k": 136, "layout": "linear"},
    ],
    "layernorm": [ROWS],
    "quant_matmul": [
        *({"m": m, "n": 70, "k": 768, "format": f} for f in [*GGUF, *AFFINE] for m in (1, 5, 40)),
        *({"m": m, "n": 35, "k": 576, "format": "q5_0", "strict": True} for m in (1, 40)),
        {"m": 2, "n": 35, "k": 384, "format": "affine4", "group_size": 128},
        {"m": 1, "n": 72, "k": 768, "format": "q6_k"},  # Its bytes end on a multiple of 16.
    ],
    "reduce": [ROWS, ROWS | {"op": "max"}, LONG_ROWS, LONG_ROWS | {"op": "max"}],
    "rmsnorm": [ROWS],
    "rope": [
        {"batch": 2, "heads": 3, "seq": 37, "head_dim": 128},
        {"batch": 1, "heads": 5, "seq": 40, "head_dim": 80, "interleaved": True},
    ],
    "softmax": [ROWS, LONG_ROWS],
    "swiglu": [ROWS],
    "swiglu_mlp": [{"m": m, "dim": 136, "hidden": 200} for m in (72, 3, 1)],
}
# How many kernels go through both tiers by default. The rest are slow.
SAMPLED = {"cpu_c": 3, "cuda_triton": 1, "metal_mlx": 1}


def shipped(backend):
    return [
        (task, kernel)
        for task in catalogue.tasks(BACKENDS[backend])
        for kernel in catalogue.shipped_kernels(BACKENDS[backend], task)
    ]


@functools.cache
def workloads(backend, task):
    dtypes = ["float32"] if backend == "cpu_c" else DTYPES
    return [
        config.default_task(task, backend, dtype=dtype, **case)
        for case, dtype in itertools.product(CASES[task], dtypes)
    ]


def candidates(lab, kernel, workload):
    """The first two that serve `workload`: the defaults, if they do, and others at random."""
    supported = lab.supported(kernel, workload, configurations(kernel, seed=1)[:300])
    return [Candidate(kernel, params) for params in supported[:2]]


def some_case(lab, task, kernel):
    """A seeded choice among the workloads that `kernel` serves, with its candidates."""
    choices = list(workloads(lab.backend.name, task))
    random.Random(f"{task} {kernel.name}").shuffle(choices)
    for workload in choices:
        if found := candidates(lab, kernel, workload):
            return workload, found
    if lab.device.traits.get("capability", 90) != 90:
        pytest.skip("it is for another card")
    raise AssertionError(f"no case of {task} meets {kernel.name}")


def only_compiles(lab, kernel):
    return lab.backend.needs_device(kernel.source) and not lab.device.timed


def check_both_tiers(examiner, workload, found):
    lab, first, other = examiner.lab, found[0], found[-1]
    passed = Status.NOT_RUN if only_compiles(lab, first.kernel) else Status.OK
    if passed is Status.NOT_RUN:
        with pytest.raises(Rejection, match="compiled, but only a card can run"):
            lab.build(first, workload).result()
    else:
        with examiner.full(first, workload) as examination:
            assert len(examination.findings.cases) >= 6
            assert examination.findings.bit_identical is (True if lab.device.timed else None)
    outcome = examiner.quick(other, workload, lab.build(other, workload))
    assert outcome.status in (passed, Status.UNFIT), outcome.message
    assert (outcome.time_us is not None) == (lab.device.timed and outcome.status is Status.OK)


def by_default(kernel):
    """Of a family, a seeded sample of its formats."""
    format = kernel.built_in.get("format")
    family = kernel.name.removesuffix(f"{format}.py")
    return format is None or format in random.Random(family).sample([*GGUF], 2)


def each(backends, choose):
    def marks(name, kernel):
        return NEEDS[name] + ([] if by_default(kernel) else [pytest.mark.slow])

    return [
        pytest.param(
            name, task, kernel, marks=marks(name, kernel), id=f"{name} {task} {kernel.name}"
        )
        for name in backends
        for task, kernel in choose(name)
    ]


def sample(backend):
    needs_device = BACKENDS[backend].needs_device
    runnable = [entry for entry in shipped(backend) if not needs_device(entry[1].source)]
    runnable = [entry for entry in runnable if by_default(entry[1])]
    return random.Random(backend).sample(runnable, SAMPLED[backend])


@pytest.mark.parametrize("task", config.choices("task"))
def test_the_cases_cover_every_option(task):
    cases = workloads("cpu_c", task)
    for name in cases[0].options:
        assert len({case.options[name] for case in cases}) > 1, name


@pytest.mark.parametrize(("backend", "task", "kernel"), each(BACKENDS, shipped))
def test_passes_the_screen_and_is_met_by_a_case(request, backend, task, kernel):
    lab = request.getfixturevalue(EXAMINERS[backend]).lab
    screen(kernel, lab.backend)
    some_case(lab, task, kernel)


@pytest.fixture(scope="module")
def triton_worker(triton_examiner):
    worker = triton_examiner.lab.crew.fresh_worker()
    yield worker
    triton_examiner.lab.discard(worker)


@pytest.mark.parametrize(("backend", "task", "kernel"), each(["cuda_triton"], shipped))
def test_one_call_is_right(triton_examiner, triton_worker, backend, task, kernel):
    """The interpreter needs no compiling, so every Triton kernel can be run by default."""
    lab = triton_examiner.lab
    if only_compiles(lab, kernel):
        pytest.skip("it runs only on a card")
    workload, found = some_case(lab, task, kernel)
    case = workload if lab.device.timed else workload.miniature()
    Contender(lab, triton_worker, found[0]).check_call(lab.deal(case))


@pytest.mark.parametrize(("backend", "task", "kernel"), each(BACKENDS, sample))
def test_a_sample_passes_both_tiers(request, backend, task, kernel):
    examiner = request.getfixturevalue(EXAMINERS[backend])
    check_both_tiers(examiner, *some_case(examiner.lab, task, kernel))


def matrix():
    for name in BACKENDS:
        for task, kernel in shipped(name):
            for workload in workloads(name, task):
                if not catalogue.in_format([kernel], workload):
                    continue
                label = f"{name} {kernel.name} {workload.label}"
                yield pytest.param(name, kernel, workload, marks=NEEDS[name], id=label)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "kernel", "workload"), list(matrix()))
def test_passes_both_tiers(request, backend, kernel, workload):
    examiner = request.getfixturevalue(EXAMINERS[backend])
    if not (found := candidates(examiner.lab, kernel, workload)):
        pytest.skip("its `supports` leaves this case out")
    check_both_tiers(examiner, workload, found)


# Each has an array of just over 2**31 elements, and as little other work as it can.
TALL = {"rows": 524289, "cols": 4096}
HUGE = [
    *((task, TALL) for task, cases in CASES.items() if ROWS in cases),
    ("gemm", {"m": 524289, "n": 8, "k": 4096}),
    ("gemm", {"m": 524289, "n": 4096, "k": 8}),
    ("quant_matmul", {"m": 524289, "n": 8, "k": 4096}),
    ("quant_matmul", {"m": 1, "n": 524289, "k": 4096, "format": "q8_0"}),
    ("swiglu_mlp", {"m": 524289, "dim": 4096, "hidden": 8}),
    ("swiglu_mlp", {"m": 524289, "dim": 8, "hidden": 4096}),
    ("fused_linear", {"m": 1, "n": 524289, "k": 4096}),
    ("fused_linear", {"m": 1, "n": 524289, "k": 4096, "layout": "plain"}),
    ("fused_qkv", {"m": 1, "n_q": 524289, "n_kv": 8, "k": 4096}),
    ("attention_step", {"batch": 2049, "heads": 8, "kv_heads": 8, "seq": 1024, "head_dim": 128}),
    ("rope", {"batch": 8193, "heads": 16, "seq": 128, "head_dim": 128}),
    ("attention", {"batch": 65537, "heads": 8, "kv_heads": 8, "seq": 32, "head_dim": 128}),
    ("decode_attention", {"batch": 2049, "heads": 8, "kv_heads": 8, "seq": 1024, "head_dim": 128}),
]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "workload",
    [config.default_task(task, "cuda_triton", **sizes) for task, sizes in HUGE],
    ids=lambda workload: workload.label,
)
def test_offsets_past_32_bits(triton_examiner, workload):
    lab = triton_examiner.lab
    # One checked call holds at least two copies fewer than a timing does.
    if lab.device.memory_bytes < memory_needed(workload) - 2 * workload.bytes:
        pytest.skip("the card is too small")
    kernels = catalogue.shipped_kernels(lab.backend, workload.name)
    served = [found[0] for kernel in kernels if (found := candidates(lab, kernel, workload))]
    assert served
    deal, worker = lab.deal(workload), lab.crew.fresh_worker()
    try:
        for candidate in served:
            print(candidate.kernel.name, candidate.params)  # A rejection does not name it.
            contender = Contender(lab, worker, candidate)
            contender.check_call(deal)
            assert contender.peak_bytes >= workload.bytes_of(workload.outputs[0])
    finally:
        lab.discard(worker)  # Its gigabytes would fail the cases after it.
