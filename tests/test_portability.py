"""Every task has a kernel for cards other than Hopper. They are compiled here, and not run."""

import dataclasses
import random

import pytest

from autoresearch import catalogue
from autoresearch.backends.cuda_triton.backend import ARCHITECTURES, CudaTriton
from autoresearch.cli import config
from autoresearch.errors import Rejection
from autoresearch.export import best
from autoresearch.judge.examiner import Examiner
from autoresearch.judge.lab import Lab
from autoresearch.kernel import Candidate
from autoresearch.search.tuner import configurations
from autoresearch.tasks.quant_formats import GGUF
from autoresearch.trial import Status

from .support import JUDGE

pytestmark = pytest.mark.no_gpu

AMD = "gfx942"
CARDS = ["sm80", "sm86", "sm89", "sm120", AMD]
TASKS = catalogue.tasks(CudaTriton())
# `supports` only estimates shared memory, so a search may meet a few that do not fit.
PROBES = 4
SAMPLED = {(random.Random(card).choice(TASKS), card) for card in ("sm86", AMD)}


@pytest.fixture(scope="module")
def amd_lab():
    with Lab(CudaTriton(AMD), JUDGE, compilers=1) as lab:
        yield lab


@pytest.fixture
def lab(amd_lab, card, monkeypatch):
    """Compile workers are told the device with each request, so one pool serves every card."""
    if card != AMD:
        device = dataclasses.replace(amd_lab.device, traits=ARCHITECTURES[card], versions={})
        monkeypatch.setattr(amd_lab, "device", device)
    return amd_lab


def fits(lab, kernel, params, workload):
    try:
        resources = lab.build(Candidate(kernel, params), workload).result()
    except Rejection as failure:
        compiled = failure.status is Status.NOT_RUN and failure.message.startswith("compiled")
        if not compiled and failure.status is not Status.UNFIT:
            pytest.fail(f"{kernel.name} {params}: {failure}")
        return compiled
    assert resources.registers
    assert resources.shared_bytes <= lab.device.traits["shared_memory"]
    return True


@pytest.mark.parametrize(
    ("task", "card"),
    [
        pytest.param(task, card, marks=[] if (task, card) in SAMPLED else [pytest.mark.slow])
        for task in TASKS
        for card in CARDS
    ],
)
def test_every_kernel_that_serves_a_card_compiles_for_it(lab, task, card):
    workload, served = config.default_task(task, lab.backend.name), []
    for kernel in catalogue.shipped_kernels(lab.backend, task):
        if card == AMD and lab.backend.needs_device(kernel.source):
            continue
        if choices := lab.supported(kernel, workload, configurations(kernel, seed=0))[:PROBES]:
            assert any(fits(lab, kernel, params, workload) for params in choices), kernel.name
            served.append(kernel.name)
    assert served


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("format", GGUF)
def test_tritons_quantised_kernels_compile_at_their_defaults(lab, format, card):
    compiled = set()
    for m, dtype, strict in ((1, "float32", False), (8, "float32", True), (512, "float16", False)):
        settings = {"m": m, "dtype": dtype, "strict": strict, "format": format}
        workload = config.default_task("quant_matmul", lab.backend.name, **settings)
        for kernel in catalogue.shipped_kernels(lab.backend, workload.name, workload):
            portable = not lab.backend.needs_device(kernel.source)
            if portable and lab.supported(kernel, workload, [kernel.defaults]):
                assert fits(lab, kernel, kernel.defaults, workload), kernel.name
                compiled.add(m)
    assert compiled == {1, 8, 512}


@pytest.mark.parametrize("card", ["sm90"])
@pytest.mark.parametrize(
    ("task", "kernel"),
    [
        pytest.param(task, kernel, marks=pytest.mark.slow, id=f"{task}/{kernel.name}")
        for task in TASKS
        for kernel in catalogue.shipped_kernels(CudaTriton(), task)
        if CudaTriton().needs_device(kernel.source)
    ],
)
def test_kernels_that_only_a_card_can_run_compile_for_hopper(lab, task, kernel):
    usual = config.default_task(task, lab.backend.name, dtype="bfloat16", **kernel.built_in)
    aligned = [{k: n + -n % 8 for k, n in sizes.items()} for sizes in usual.awkward_sizes()]
    for workload in (usual, *(usual.resized(sizes) for sizes in aligned if usual.valid(sizes))):
        if choices := lab.supported(kernel, workload, configurations(kernel, seed=0)):
            assert fits(lab, kernel, choices[0], workload)
            return
    pytest.fail("it serves none of the task's sizes")


def test_an_amd_card_gets_no_kernel_for_hopper_and_an_export_of_its_own(amd_lab):
    backend = amd_lab.backend
    kernels = {kernel.name: kernel for kernel in catalogue.shipped_kernels(backend, "gemm")}
    workload = config.default_task("gemm", backend.name, m=64, n=64, k=64)
    hopper, portable = kernels["persistent_tma.py"], kernels["tiled.py"]
    assert not amd_lab.supported(hopper, workload, configurations(hopper, seed=0))

    exported = best.standalone(
        Candidate(portable, portable.defaults), workload, backend, amd_lab.device
    )
    # Its fallback is library work, so this passes only if the guard knows the card.
    outcome = Examiner(amd_lab).quick(exported, workload, amd_lab.build(exported, workload))
    assert outcome.status is Status.OK, outcome.message
    assert outcome.resources.matrix_instructions == "v_mfma"


GEFORCE = [(format, card) for format in GGUF for card in ("sm86", "sm89", "sm120")]


@pytest.mark.parametrize(
    ("format", "card"),
    [
        pytest.param(
            *pair, marks=[] if pair == random.Random(0).choice(GEFORCE) else [pytest.mark.slow]
        )
        for pair in GEFORCE
    ],
)
def test_every_format_has_cuda_cpp_kernels_for_geforce_cards(lab, format, card):
    for m in (1, 8, 512):
        settings = {"m": m, "dtype": "float32", "format": format}
        workload = config.default_task("quant_matmul", lab.backend.name, **settings)
        family = "cuda_stream" if m <= 8 else "cuda_mma"
        kernels = catalogue.shipped_kernels(lab.backend, workload.name, workload)
        (kernel,) = (each for each in kernels if each.name == f"{family}_{format}.py")
        assert lab.supported(kernel, workload, [kernel.defaults])
        assert fits(lab, kernel, kernel.defaults, workload)
