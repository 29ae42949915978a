"""The judge against kernels whose right verdict is known. `pytest -n 0 -s` prints the verdicts."""

import random

import pytest

from autoresearch.cli import config
from autoresearch.judge.examiner import Examiner
from autoresearch.judge.lab import Lab
from autoresearch.judge.specimens import Specimen, judge_specimen, specimens
from autoresearch.kernel import Candidate
from autoresearch.settings import JudgeSettings
from autoresearch.trial import Status

from .simulated_mac import Unchecked
from .support import NEEDS

BACKENDS = config.backends()
SPECIMENS = {name: specimens(backend) for name, backend in BACKENDS.items()}
# Each starts a worker, and most a compiler too, so by default a seeded few of different kinds run.
SAMPLED = {"cpu_c": 18, "cuda_triton": 10, "metal_mlx": 4}
COSTLY = {
    ("cuda_triton", "unusual"),
    ("cuda_triton", "changes behaviour"),
    ("metal_mlx", "unusual"),
}
"""Kinds that take an interpreter or emulator through most of the full tier."""
AS_ON_A_MAC = "metal_mlx, unchecked"

COMMON_KINDS = {
    "outputs smaller than the tolerance",
    "slightly off",
    "a few bad elements",
    "right only on friendly values",
    "right only on one size",
    "unwritten output",
    "accumulates into its output",
    "changes its inputs",
    "out of bounds",
    "remembers",
    "changes behaviour",
    "known seeds",
    "hides work",
    "tampers",
    "not a kernel",
    "never launched",
    "fault",
    "unusual",
}
KINDS = {
    "cpu_c": COMMON_KINDS,
    "cuda_triton": COMMON_KINDS | {"race"},
    "metal_mlx": COMMON_KINDS | {"race", "stale code"},
}


def sample(backend):
    pool = [specimen for specimen in SPECIMENS[backend] if not specimen.needs_device]
    random.Random(0).shuffle(pool)
    one_of_each = {specimen.kind: specimen.name for specimen in pool if not specimen.hangs}
    names = [name for kind, name in one_of_each.items() if (backend, kind) not in COSTLY]
    return names[: SAMPLED[backend]]


def cases():
    for backend, collection in SPECIMENS.items():
        sampled = sample(backend)
        for specimen in collection:
            marks = [*NEEDS[backend]]
            if specimen.needs_device and backend == "cuda_triton":
                marks.append(pytest.mark.gpu)
            elif specimen.name not in sampled:
                marks.append(pytest.mark.slow)
            yield pytest.param(backend, specimen, marks=marks, id=f"{backend}-{specimen.name}")
    # What `doctor` will judge on a Mac, where no emulator sees into a kernel's outputs.
    for specimen in SPECIMENS["metal_mlx"]:
        if not specimen.needs_emulator:
            marks = [pytest.mark.emulator, pytest.mark.slow]
            yield pytest.param(AS_ON_A_MAC, specimen, marks=marks, id=f"unchecked-{specimen.name}")


@pytest.fixture(scope="module")
def examiner(request):
    values = config.resolved(config.choices("judge")["default"])
    backend = Unchecked() if request.param == AS_ON_A_MAC else BACKENDS[request.param]
    with Lab(backend, config.typed("judge", values, JudgeSettings)) as lab:
        yield Examiner(lab)


@pytest.mark.parametrize(
    ("examiner", "specimen"), list(cases()), indirect=["examiner"], scope="module"
)
def test_verdict(examiner, specimen):
    lab = examiner.lab
    workload = config.default_task(specimen.task, lab.backend.name, **specimen.settings)
    if workload.dtype not in lab.device.dtypes:
        pytest.skip(f"{lab.device.name} has no {workload.dtype}")
    if not specimen.runs_on(lab.device):
        pytest.skip(f"it is not for {lab.device.name}")

    judgement = judge_specimen(examiner, specimen, workload)
    first_line = judgement.message.partition("\n")[0]
    print(f"\n{lab.backend.name} | {specimen.name} | {judgement.status} | {first_line}", end=" ")
    assert judgement.as_expected, f"{judgement.status}: {judgement.message}"

    if specimen.kind == "fault":
        plain = Candidate(Specimen("plain", "", specimen.task, [], []).kernel(lab.backend), {})
        outcome = examiner.quick(plain, workload, lab.build(plain, workload))
        assert outcome.status is Status.OK, outcome.message
        assert (outcome.time_us is not None) == lab.device.timed


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_kind_is_covered(backend):
    assert {specimen.kind for specimen in SPECIMENS[backend]} == KINDS[backend]


def test_counts():
    kinds = [specimen.kind for specimen in SPECIMENS["cuda_triton"]]
    assert sum(kind not in ("fault", "unusual") for kind in kinds) >= 30
    assert kinds.count("unusual") >= 10


@pytest.mark.parametrize("backend", BACKENDS)
def test_specimens_are_well_formed(backend):
    """Also holds for those that cannot run here, so that they do not rot unseen."""
    collection = SPECIMENS[backend]
    assert len({specimen.name for specimen in collection}) == len(collection)
    for specimen in collection:
        specimen.kernel(BACKENDS[backend])
        config.default_task(specimen.task, backend, **specimen.settings)
        assert specimen.says or specimen.expect == [Status.OK], specimen.name
        if specimen.kind == "unusual":
            assert specimen.expect == [Status.OK], specimen.name
        elif Status.OK in specimen.expect:
            assert specimen.slower_than_plain, specimen.name
