"""What only a card shows: the reference replayed there, and both baselines checked and timed."""

from pathlib import Path

import pytest

from autoresearch.custom.opening import Surveyor
from autoresearch.custom.tasks import example

from .custom_cases import CASES
from .support import ROOT, cli, summary

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def surveyor(triton_examiner):
    with Surveyor(triton_examiner.lab.backend) as one:
        yield one


def test_the_worked_example_beats_eager(tmp_path):
    task = ["task=custom", f"task.path={ROOT}/examples/gated_norm.py"]
    start = f"start={ROOT}/examples/gated_norm_triton.py"
    done = cli(*task, start, "run=r", cwd=tmp_path)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    found = summary(tmp_path / "r")["best"]
    peers = {each["name"]: each["speedup"] for each in found["peers"]}
    assert peers.get("eager", found["speedup"]) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [*((n, None) for n in CASES), ("conv_block", "float32")]
)
def test_both_baselines_pass_and_are_timed(triton_examiner, surveyor, name, dtype):
    definition = surveyor.define(Path("op.py"), dtype, source=CASES[name].source)
    baseline = triton_examiner.baseline(example(definition, triton_examiner.lab.backend))
    print(name, baseline.libraries)
    assert [each.name for each in baseline.libraries if each.time_us] == ["eager", "torch.compile"]


def test_a_float32_convolution_has_the_ceiling_of_tf32(triton_examiner):
    lab = triton_examiner.lab
    if lab.device.traits["capability"] < 90:
        pytest.skip("TF32 may be no faster here")
    assert lab.ceilings("tf32").flops_per_s > 2 * lab.ceilings("float32").flops_per_s
