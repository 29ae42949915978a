"""What a worker cannot do, tried past the static screen on files and servers of our own."""

import dataclasses
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.errors import Rejection, UsageError
from autoresearch.judge import mailbox
from autoresearch.judge.contender import Contender
from autoresearch.judge.lab import Lab
from autoresearch.judge.process import containment, keeper
from autoresearch.judge.process.crew import prune
from autoresearch.kernel import Candidate, Kernel
from autoresearch.numpy_arrays import NumpyArrays
from autoresearch.settings import JudgeSettings
from autoresearch.tasks.softmax import Softmax
from autoresearch.trial import Status

from .support import JUDGE, environment, is_running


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
    assert "[key]" not in failure.message  # Blanked on the way back would be too late.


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


@dataclasses.dataclass(frozen=True)
class Fussy(CpuC):
    """Its toolchain writes to `cache`, or dies if it cannot, as Metal's does."""

    cache: str = ""
    dies: bool = False

    def self_test(self):
        try:
            Path(self.cache).write_text("compiled")
        except PermissionError:
            if self.dies:
                os._exit(1)
            raise

    def describe(self):
        return CpuC().describe()


@pytest.mark.parametrize(
    ("dies", "reason"),
    [pytest.param(False, "PermissionError", marks=pytest.mark.slow), (True, "exit(1)")],
)
def test_a_sandbox_that_breaks_the_backend_is_dropped_with_a_warning(lab, tmp_path, dies, reason):
    require(lab, "no writes")
    write = f"open({str(tmp_path / 'cache')!r}, 'w')"
    with Lab(Fussy(str(tmp_path / "cache"), dies), JUDGE, compilers=1) as eased:
        (warning,) = (line for line in eased.warnings if "containment" in line)
        assert "the system's sandbox" in warning
        assert reason in warning
        assert eased.containment.in_force == ["no core dumps or files over 1 GiB"]
        assert failure_of(eased, write) is None
        kernel = Kernel.parse("k.py", f"{write}\ndef run(x): ...")
        assert eased.supported(kernel, Softmax(rows=1, cols=1, dtype="float32"), [{}]) == [{}]


@pytest.mark.slow
def test_a_backend_that_fails_even_so_is_bad_set_up(tmp_path):
    with pytest.raises(UsageError, match=r"cpu_c cannot run a kernel here: .*FileNotFoundError"):
        Lab(Fussy(str(tmp_path / "absent/cache")), JUDGE, compilers=1)


class Starved(CpuC):
    def runtime(self):
        raise RuntimeError("[malloc] Unable to allocate 16384 bytes.")


class StarvedJudge(CpuC):
    def measure_ceilings(self, dtype):
        raise MemoryError


def test_a_lack_of_memory_in_a_starting_worker_is_named():
    with pytest.raises(UsageError, match=r"too little memory: .*Unable to allocate 16384"):
        Lab(Starved(), JUDGE, compilers=1)


@pytest.mark.slow
def test_a_lack_of_memory_in_the_judge_is_a_status():
    with Lab(StarvedJudge(), JUDGE, compilers=1) as starved, pytest.raises(Rejection) as caught:
        starved.ceilings("float32")
    assert caught.value.status is Status.OUT_OF_MEMORY


def test_the_macos_profile_names_real_paths_and_apples_caches(macos, tmp_path):
    private = tmp_path.resolve() / 'private "größe"'
    private.mkdir()
    (var := tmp_path / "var").symlink_to(private)
    profiles = []
    system = SimpleNamespace(sandbox_init=lambda profile, *_: profiles.append(profile.decode()))
    macos.setattr(containment.ctypes, "CDLL", lambda _: system)
    macos.setattr(containment, "_limit_files", lambda: None)
    macos.setattr(os, "confstr", {65537: f"{var}/T/", 65538: f"{var}/C/"}.get)
    assert containment.contain([var / "scratch"]).missing == []
    real = str(private).replace('"', '\\"')
    assert profiles == [
        "(version 1)(allow default)(deny network*)(deny file-write*)(allow file-write* "
        f'(subpath "/dev") (subpath "{real}/scratch") (subpath "{real}/C") '
        f'(prefix "{real}/T/xcrun_db"))'
    ]


def test_on_macos_the_cap_is_on_the_footprint_which_counts_the_gpus_memory(macos):
    def proc_pid_rusage(pid, flavor, usage):
        # A UUID, six counters, the resident size, the footprint and two times.
        memoryview(usage).cast("B")[72:80] = (123456).to_bytes(8, sys.byteorder)
        return 0 if (pid, flavor, len(bytes(usage))) == (os.getpid(), 0, 96) else -1

    macos.setattr(keeper, "_libc", lambda: SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    assert keeper._private_bytes(psutil.Process()) == 123456


def test_on_macos_a_process_that_left_its_group_ends_with_the_worker():
    worker = (
        "import subprocess, time\n"
        "print(subprocess.Popen(['sleep', '30'], start_new_session=True).pid, flush=True)\n"
        "time.sleep(30)"
    )
    script = (
        "import sys; from autoresearch.judge.process import keeper\n"
        "sys.platform = 'darwin'\n"
        f"kept = keeper._Keeper([sys.executable, '-c', {worker!r}], [], 0)\n"
        "kept._read_output()\n"
        "print(kept.end('dismissed')['output'])"
    )
    stray = int(subprocess.check_output([sys.executable, "-c", script], env=environment()))
    assert not psutil.pid_exists(stray) or not is_running(psutil.Process(stray))


def test_without_memfd_the_mailbox_is_a_nameless_file_that_grows(macos, tmp_path):
    descriptor = mailbox.create_mailbox(tmp_path)
    judge, worker = (mailbox.Mailbox(descriptor, NumpyArrays()) for _ in range(2))
    for rows in (1, 5000, 2):
        workload = Softmax(rows=rows, cols=7, dtype="bfloat16")
        judge.post(workload, "inputs", [rows % 9])
        assert worker.fetch(workload, "inputs")[0].tolist() == [[rows % 9] * 7] * rows
    os.close(descriptor)
    assert not list(tmp_path.iterdir())


def test_the_build_cache_keeps_only_its_newest_entries(tmp_path):
    for age in range(5):
        entry = tmp_path / str(age)
        entry.mkdir() if age % 2 else entry.touch()
        os.utime(entry, (0, 100 - age))
    prune(tmp_path, 5)
    assert len(list(tmp_path.iterdir())) == 5
    prune(tmp_path, 4)
    assert {entry.name for entry in tmp_path.iterdir()} == {"0", "1"}
