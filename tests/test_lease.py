"""Which card a command gets, and that no other has it meanwhile."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from autoresearch.backend import Slot
from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.backends.cuda_triton import driver
from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.cli.main import main
from autoresearch.errors import UsageError
from autoresearch.judge import lease as leases
from autoresearch.judge.lease import lease
from autoresearch.judge.process.child import child_environment

from . import fake_cards
from .fake_cards import name_of
from .scripted_judge import kernel
from .support import ROOT, SMALL_RMSNORM, environment, summary

VISIBLE = "CUDA_VISIBLE_DEVICES"
HOLD = """
import sys
from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.judge.lease import lease
with lease(CpuC(), print):
    print("held", flush=True)
    sys.stdin.read()
"""


class Waiting(BaseException):
    pass


def refuse_to_wait(*told):
    raise Waiting(told[-1])


@pytest.fixture(scope="module")
def fake_driver(tmp_path_factory):
    return fake_cards.build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def machine(fake_driver, monkeypatch):
    def fit(cards, **variables):
        monkeypatch.setattr(driver, "_NVIDIA", fake_driver)
        monkeypatch.setitem(sys.modules, "pynvml", fake_cards.NVML)
        monkeypatch.delenv(VISIBLE, raising=False)
        for name, value in {"FAKE_CARDS": cards, **variables}.items():
            monkeypatch.setenv(name, value)

    return fit


@contextlib.contextmanager
def held_by_another(*names):
    with contextlib.ExitStack() as stack:
        assert all(leases._lock(Slot(name), stack) for name in names)
        yield stack


@pytest.mark.parametrize(
    ("cards", "variables", "expected"),
    [
        ("abc", {}, "abc"),
        ("abc", {VISIBLE: "2,0"}, "ca"),
        ("abc", {VISIBLE: "1,-1,2"}, "b"),
        ("abc", {VISIBLE: ""}, ""),
        ("abc", {VISIBLE: f"{name_of('c')},GPU-bbbb"}, "cb"),
        ("c", {VISIBLE: "0"}, "c"),  # Slurm has hidden the others, and counts from 0.
        ("fab", {VISIBLE: "0", "FAKE_ORDER": "abf"}, "a"),
        ("ae", {}, "123"),
        ("ae", {VISIBLE: f"{name_of('3')},{name_of('2')}"}, "32"),
        ("ae", {VISIBLE: "1"}, "1"),
        ("ae", {VISIBLE: "0"}, "a"),
        ("ae", {VISIBLE: ""}, ""),
    ],
)
def test_the_visible_cards(machine, cards, variables, expected):
    machine(cards, **variables)
    assert [slot.name for slot in CudaTriton().slots()] == [*map(name_of, expected)]


@pytest.mark.parametrize(
    ("held", "busy", "model", "expected"),
    [
        ("", "", None, "a"),
        ("a", "", None, "b"),
        ("", "a", None, "b"),
        ("", "ab", None, "a"),
        ("", "", "other", "f"),
        ("ab", "", None, None),  # The card of another model would not compare.
        ("b", "a", None, None),
    ],
)
def test_the_choice_of_a_card(machine, held, busy, model, expected):
    machine("abf", FAKE_BUSY=busy)
    given = None
    with (
        held_by_another(*map(name_of, held)),
        contextlib.suppress(Waiting),
        lease(CudaTriton(), refuse_to_wait, model) as slot,
        lease(CudaTriton(), refuse_to_wait) as again,
    ):
        assert again == slot
        given = child_environment({})[VISIBLE]
    assert given == (expected and name_of(expected))
    assert VISIBLE not in os.environ


def test_without_the_hardware_nobody_waits(machine):
    machine("a", **{VISIBLE: ""})
    with held_by_another(name_of("a"), "cuda_triton"), lease(CudaTriton(), refuse_to_wait) as slot:
        assert slot is None


def test_a_killed_holder_frees_the_device():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    told = []
    with subprocess.Popen([sys.executable, "-c", HOLD], env=environment(), **pipes) as holder:
        assert holder.stdout.readline() == b"held\n"
        with lease(CpuC(), lambda text: (told.append(text), holder.kill())):
            assert holder.wait() == -9
    assert f"process {holder.pid} of" in told[0] or sys.platform != "linux"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")
def test_another_user_is_kept_out_and_then_let_in(tmp_path_factory, monkeypatch):
    @contextlib.contextmanager
    def as_nobody():
        os.seteuid(65534)
        try:
            yield
        finally:
            os.seteuid(0)

    folder = tmp_path_factory.mktemp("shared")
    folder.chmod(0o1777)
    monkeypatch.chdir(folder)
    monkeypatch.setenv(leases.FOLDER, ".")
    usual = os.umask(0o077)
    try:
        with held_by_another("cpu_c"), as_nobody(), pytest.raises(Waiting):
            lease(CpuC(), refuse_to_wait).__enter__()
    finally:
        os.umask(usual)
    with as_nobody(), lease(CpuC(), refuse_to_wait) as slot:
        assert slot == Slot("cpu_c")


def test_an_unusable_folder_is_named(monkeypatch):
    monkeypatch.setenv(leases.FOLDER, __file__)
    with pytest.raises(UsageError, match="set AUTORESEARCH_LOCKS"), lease(CpuC(), print):
        pass


@pytest.mark.parametrize(
    "words",
    [
        SMALL_RMSNORM,
        ["check", *SMALL_RMSNORM, f"kernel={ROOT}/backends/cpu_c/kernels/rmsnorm/vectorised.py"],
        ["submit", *SMALL_RMSNORM, "run=r", "kernel=k.py"],
        ["doctor", "backend=cpu_c"],
        ["model", "model=k.py:make", "backend=cpu_c"],
    ],
    ids=lambda words: words[0],
)
def test_no_command_starts_a_process_before_it_has_the_device(scripted_search, monkeypatch, words):
    Path("k.py").write_text(kernel(2))
    monkeypatch.setattr("autoresearch.cli.display.Display.note", refuse_to_wait)
    monkeypatch.setattr("autoresearch.judge.process.child.Child.__init__", None)
    with held_by_another("cpu_c"), pytest.raises(Waiting, match="waiting for a device"):
        main(words)


def test_waiting_costs_no_budget(scripted_search, tmp_path, monkeypatch):
    Path("k.py").write_text(kernel(2, gains=(1, 2, 3)))
    clock = time.monotonic

    def let_an_hour_pass(_, text):
        if text.startswith("waiting"):
            monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600)
            threading.Timer(0.1, other.close).start()

    monkeypatch.setattr("autoresearch.cli.display.Display.note", let_an_hour_pass)
    with held_by_another("cpu_c") as other:
        assert main([*SMALL_RMSNORM, "start=k.py", "run=r", "budget.minutes=10"]) == 0
    assert time.monotonic() > clock() + 3000
    assert summary(tmp_path / "r")["trials"] == 3
    assert summary(tmp_path / "r")["elapsed_s"] < 600


@pytest.mark.gpu
def test_the_real_cards_are_known_to_nvml_and_to_torch():
    import pynvml
    import torch

    first, *_ = CudaTriton().slots()
    assert first.model == torch.cuda.get_device_name(0)
    pynvml.nvmlInit()
    assert pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByUUID(first.name)) == first.name
    count = "import torch; torch.ones(1).cuda(); print(torch.cuda.device_count())"
    alone = environment(**first.environment)
    assert subprocess.check_output([sys.executable, "-c", count], env=alone) == b"1\n"
