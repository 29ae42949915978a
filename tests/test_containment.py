"""What a worker cannot do, tried past the static screen on files and servers of our own."""

import socket

import pytest

from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.errors import Rejection
from autoresearch.judge.contender import Contender
from autoresearch.judge.lab import Lab
from autoresearch.judge.process import containment
from autoresearch.kernel import Candidate, Kernel
from autoresearch.settings import JudgeSettings
from autoresearch.trial import Status


@pytest.fixture(scope="module")
def lab():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("OPENAI_API_KEY", "ANY_NAME_AT_ALL", "NVIDIA_NIM_API_KEY"):
            patch.setenv(name, "made-up-for-this-test")
        with Lab(CpuC(), JudgeSettings(False, 60, 60, memory_gb=0.5)) as opened:
            yield opened


def failure_of(lab, code):
    worker = lab.crew.fresh_worker()
    try:
        Contender(lab, worker, Candidate(Kernel.parse("k.py", f"{code}\ndef run(x): ..."), {}))
    except Rejection as failure:
        return failure
    finally:
        lab.discard(worker)
    return None


def require(lab, measure):
    if not any(measure in line for line in lab.containment.in_force):
        pytest.skip(f"this system does not offer: {measure}")


def test_no_key_is_in_the_environment(lab):
    failure = failure_of(lab, "import os\nraise ValueError(dict(os.environ))")
    assert "PATH" in failure.message
    assert "made-up" not in failure.message


def test_it_writes_in_its_scratch_and_nowhere_else(lab, tmp_path):
    require(lab, "no writes")
    (tmp_path / "mine").write_text("kept")
    assert failure_of(lab, "open('scratch', 'w').close()") is None
    for action in ("open({!r}, 'w')", "open({!r} + '2', 'w')", "import os; os.remove({!r})"):
        assert "PermissionError" in failure_of(lab, action.format(str(tmp_path / "mine"))).message
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_it_has_no_network(lab):
    require(lab, "no network")
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.create_connection({server.getsockname()})"
        assert "PermissionError" in failure_of(lab, code).message


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        ("import time; x = b'x' * 10**9; time.sleep(5)", Status.OUT_OF_MEMORY, "cap of 0.5 GB"),
        ("while True: print('x' * 10**6)", Status.CRASHED, "flooded its output"),
        ("import os; os._exit(3)", Status.CRASHED, "exit(3)"),
        (
            "import os, sys; os.write(int(sys.argv[1]), b'\\2\\0\\0\\0[]')",
            Status.REFUSED,
            "channel",
        ),
    ],
)
def test_limits(lab, code, status, message):
    failure = failure_of(lab, code)
    assert (failure.status, message in failure.message) == (status, True), failure.message


def test_a_measure_that_cannot_start_is_reported_and_stops_nothing(monkeypatch, tmp_path):
    def absent(*_):
        raise OSError("not offered")

    for name in ("_libc", "_seatbelt", "_limit_files"):
        monkeypatch.setattr(containment, name, absent)
    result = containment.contain([tmp_path])
    assert not result.in_force
    assert all(line.endswith("not offered") for line in result.missing)
    assert len(result.missing) >= 2
