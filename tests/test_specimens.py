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

BACKENDS = {name: config.backends()[name] for name in ("cpu_c", "cuda_triton")}
SPECIMENS = {name: specimens(backend) for name, backend in BACKENDS.items()}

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
KINDS = {"cpu_c": COMMON_KINDS, "cuda_triton": COMMON_KINDS | {"race"}}


def left_to_slow_runs(backend):
    """Each cuda_triton specimen starts torch afresh, so CI takes a seeded one of each kind."""
    if backend != "cuda_triton":
        return set()
    pool = [specimen for specimen in SPECIMENS[backend] if not specimen.needs_device]
    random.Random(0).shuffle(pool)
    one_of_each = {specimen.kind: specimen.name for specimen in pool}
    return {specimen.name for specimen in pool} - set(one_of_each.values())


def cases():
    for backend, collection in SPECIMENS.items():
        slow = left_to_slow_runs(backend)
        for specimen in collection:
            marks = [pytest.mark.gpu] if specimen.needs_device else []
            marks += [pytest.mark.slow] if specimen.name in slow else []
            yield pytest.param(backend, specimen, marks=marks, id=f"{backend}-{specimen.name}")


@pytest.fixture(scope="module")
def examiner(request):
    values = config.resolved(config.choices("judge")["default"])
    with Lab(BACKENDS[request.param], config.typed("judge", values, JudgeSettings)) as lab:
        yield Examiner(lab)


@pytest.mark.parametrize(
    ("examiner", "specimen"), list(cases()), indirect=["examiner"], scope="module"
)
def test_verdict(examiner, specimen):
    lab = examiner.lab
    workload = config.default_task(specimen.task, lab.backend.name, **specimen.settings)
    if workload.dtype not in lab.device.dtypes:
        pytest.skip(f"{lab.device.name} has no {workload.dtype}")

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
