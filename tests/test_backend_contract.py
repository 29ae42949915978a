"""What the engine may expect of any backend, asked of each in the same words."""

import contextlib
import pickle
from statistics import median

import pytest

from autoresearch import catalogue
from autoresearch.cli import config
from autoresearch.errors import Rejection, TooLarge, UsageError
from autoresearch.export.best import standalone
from autoresearch.judge.contender import Contender, new_shift
from autoresearch.judge.screen import screen
from autoresearch.judge.timing import Race
from autoresearch.kernel import Candidate, Kernel, read_source
from autoresearch.tasks.softmax import Softmax
from autoresearch.trial import Status

EXAMINERS = [
    "cpu_examiner",
    pytest.param("triton_examiner", marks=pytest.mark.triton),
    pytest.param("metal_examiner", marks=pytest.mark.metal),
    pytest.param("simulated_mac_examiner", marks=[pytest.mark.emulator, pytest.mark.slow]),
]
WORKLOAD = Softmax(rows=5, cols=70, dtype="float32")


@pytest.fixture(scope="module", params=EXAMINERS)
def examiner(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def worker(examiner):
    """One for all the tests: none of their kernels harms it, and a start can take seconds."""
    worker = examiner.lab.crew.fresh_worker()
    yield worker
    examiner.lab.discard(worker)


def plain(lab, body=None):
    """The backend's plain softmax, or a `run` with that body, which may call it as `honest`."""
    source = read_source(lab.backend.folder / "specimens" / "softmax.py")
    if body:
        source += f"\nhonest, kept = run, []\ndef run(x):\n    {body}\n"
    kernel = Kernel.parse("k.py", source)
    return Candidate(kernel, kernel.defaults)


@pytest.mark.parametrize("name", config.backends())
def test_its_folder_serves_each_of_its_tasks(name):
    backend = config.backends()[name]
    assert (backend.name, backend.folder.name) == (name, name)
    assert pickle.loads(pickle.dumps(backend)) == backend
    for task in catalogue.tasks(backend):
        names = [k.name for k in catalogue.baselines(backend, config.default_task(task, name))]
        assert len(set(names)) == len(names) > 0
        kernels = catalogue.shipped_kernels(backend, task)
        assert kernels
        for kernel in kernels:
            screen(kernel, backend)


def test_its_device_is_described_and_admits_what_fits(examiner):
    lab = examiner.lab
    assert lab.device.timed == lab.backend.is_present()
    assert lab.device.timed or "Nothing is timed" in lab.device.note
    assert "python" in lab.device.versions
    lab.admit(WORKLOAD)
    with pytest.raises(UsageError, match="cannot fit in memory"):
        lab.admit(WORKLOAD.resized({"rows": 1 << 40}))
    half = WORKLOAD.resized({"rows": lab.device.memory_bytes // WORKLOAD.bytes * 5 // 2})
    with pytest.raises(TooLarge) if lab.device.timed else contextlib.nullcontext():
        lab.admit(half)


def test_a_correct_kernel_builds_and_passes_watched_unwatched_and_exported(examiner, worker):
    lab = examiner.lab
    exported = standalone(plain(lab), WORKLOAD, lab.backend, lab.device)
    screen(exported.kernel, lab.backend)
    lab.build(exported, WORKLOAD).result()
    for candidate in (plain(lab), exported):
        contender, deal = Contender(lab, worker, candidate), lab.deal(WORKLOAD, "masked")
        contender.check_call(deal)
        contender.check_call(lab.deal(WORKLOAD), new_shift())
        assert contender.check_many_calls(lab.deal(WORKLOAD), 2, 0) > 0
        assert contender.peak_bytes >= WORKLOAD.bytes_of(WORKLOAD.outputs[0])


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", pytest.param("bfloat16", marks=pytest.mark.slow)]
)
def test_the_frameworks_baselines_pass(examiner, worker, dtype):
    lab = examiner.lab
    if dtype not in lab.device.dtypes:
        pytest.skip(f"{lab.device.name} has no {dtype}")
    for task in catalogue.tasks(lab.backend):
        usual = config.default_task(task, lab.backend.name, dtype=dtype)
        workload = usual.resized(usual.awkward_sizes()[0])
        framework = Candidate(catalogue.baselines(lab.backend, workload)[0], {}, library=True)
        contender = Contender(lab, worker, framework)
        contender.check_call(lab.deal(workload))
        assert contender.check_many_calls(lab.deal(workload), 1, 0) > 0


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("return honest(honest(x))", Status.WRONG, "`y` is off"),
        ("return honest(x)[:1]", Status.WRONG, "and should be float32[5, 70]"),
        ("return honest(x), honest(x)", Status.WRONG, "returned 2 arrays"),
        ("honest(x)", Status.WRONG, "returned a NoneType"),
        ("kept.append(honest(x)); return kept[0]", Status.WRONG, "remembered"),
        ("return x", Status.REFUSED, "launched no kernel of its own"),
        ("return honest(x + 0)", Status.REFUSED, "leaves work to the library"),
        ("raise ValueError('its own words')", Status.RUNTIME_ERROR, "ValueError: its own words"),
    ],
)
def test_a_failure_gets_the_same_status_everywhere(examiner, worker, body, status, words):
    lab = examiner.lab
    contender = Contender(lab, worker, plain(lab, body))

    def call_twice():
        for _ in range(2):
            contender.check_call(lab.deal(WORKLOAD))

    with pytest.raises(Rejection) as caught:
        call_twice()
    assert (caught.value.status, words in caught.value.message) == (status, True), caught.value


def test_best_py_leaves_to_the_framework_what_is_no_array(examiner):
    lab = examiner.lab
    guard = lab.backend.export_guard(WORKLOAD, lab.device)
    exec(f"import functools\n{lab.backend.framework_import}\n{guard}", names := {})
    assert [names["_accepts"](given, None) for given in (None, 1.0, [1.0])] == [False] * 3


def test_it_is_timed_exactly_when_it_has_a_device(examiner, worker):
    lab = examiner.lab
    contender, deal = Contender(lab, worker, plain(lab)), lab.deal(WORKLOAD)
    if lab.device.timed:
        (times,) = Race(lab, deal, [contender]).quick(bar=10)
        assert median(times) > lab.ceilings(WORKLOAD.dtype).floor_seconds(WORKLOAD) > 0
    else:
        with pytest.raises(Rejection, match="never a kernel's speed"):
            contender.arm(deal, 1, 1 << 20)
