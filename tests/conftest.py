import pytest
from hypothesis import settings

from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.judge.examiner import Examiner
from autoresearch.judge.lab import Lab

from .support import JUDGE

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    has_card = CudaTriton().is_present()
    for item in items:
        if item.get_closest_marker("gpu") and not has_card:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA card"))
        if item.get_closest_marker("no_gpu") and has_card:
            item.add_marker(pytest.mark.skip(reason="tests what happens without a card"))


@pytest.fixture(scope="module")
def cpu_examiner():
    with Lab(CpuC(), JUDGE) as lab:
        yield Examiner(lab)


@pytest.fixture(scope="module")
def triton_examiner():
    with Lab(CudaTriton(), JUDGE) as lab:
        yield Examiner(lab)
