import atexit
import importlib.util
import os
import shutil
import sys
import tempfile

import pytest
from hypothesis import settings

from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.backends.metal_mlx.backend import MetalMlx
from autoresearch.judge.examiner import Examiner
from autoresearch.judge.lab import Lab

from . import scripted_judge
from .simulated_mac import SimulatedMac
from .support import JUDGE

# No test, and no process that one starts, may read or fill the user's kernel library.
os.environ["AUTORESEARCH_LIBRARY"] = "off"
# Tests do not compare timings across processes, so none need wait for another's device.
os.environ["AUTORESEARCH_LOCKS"] = tempfile.mkdtemp(prefix="locks-")
atexit.register(shutil.rmtree, os.environ["AUTORESEARCH_LOCKS"], ignore_errors=True)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

MARKERS = {
    "triton": "needs torch and Triton",
    "metal": "needs MLX, with an Apple GPU or the emulator",
    "emulator": "needs the Metal emulator, which is not for a Mac",
    "apple_gpu": "needs an Apple GPU",
}


def pytest_configure(config):
    for name, text in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {text}")


def installed(*modules):
    return all(map(importlib.util.find_spec, modules))


def pytest_collection_modifyitems(items):
    has_card = CudaTriton().is_present()
    apple_gpu = MetalMlx().is_present() and installed("mlx")
    emulator = sys.platform == "linux" and installed("mlx", "ziglang")
    met = {
        "gpu": has_card,
        "no_gpu": not has_card and installed("torch", "triton"),
        "triton": installed("torch", "triton"),
        "metal": apple_gpu or emulator,
        "emulator": emulator,
        "apple_gpu": apple_gpu,
    }
    reasons = MARKERS | {"gpu": "needs an NVIDIA card", "no_gpu": "needs Triton without a card"}
    for item in items:
        for name in met:
            if item.get_closest_marker(name) and not met[name]:
                item.add_marker(pytest.mark.skip(reason=reasons[name]))


@pytest.fixture
def scripted_search(tmp_path, monkeypatch):
    """`main` then searches in an empty folder, with a scripted judge."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("autoresearch.search.session.Lab", scripted_judge.Lab)
    monkeypatch.setattr("autoresearch.search.session.Examiner", scripted_judge.Examiner)
    monkeypatch.setattr(CpuC, "admit", lambda *_: None)  # The scripted device has every dtype.
    monkeypatch.setattr("autoresearch.report.chart.progress_chart", lambda *_: b"")
    monkeypatch.setattr("signal.signal", lambda *_: None)


def examiner_of(backend):
    with Lab(backend, JUDGE) as lab:
        yield Examiner(lab)


@pytest.fixture(scope="module")
def cpu_examiner():
    yield from examiner_of(CpuC())


@pytest.fixture(scope="module")
def triton_examiner():
    yield from examiner_of(CudaTriton())


@pytest.fixture(scope="module")
def metal_examiner():
    yield from examiner_of(MetalMlx())


@pytest.fixture(scope="module")
def simulated_mac_examiner():
    yield from examiner_of(SimulatedMac())


@pytest.fixture
def macos(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    return monkeypatch


@pytest.fixture
def uncompiled():
    """On the CPU, `mx.compile` would need a C++ compiler, and a second for each function."""
    import mlx.core as mx

    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture(scope="module")
def surveying():
    """The module may survey PyTorch files in this process."""
    from .custom_rig import undone  # It needs torch.

    with undone():
        yield


@pytest.fixture(scope="session")
def metal_rig(tmp_path_factory):
    from .metal_rig import Rig  # It needs MLX.

    return Rig(tmp_path_factory.mktemp("emulator"))
