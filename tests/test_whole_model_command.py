"""The real command on a user's own model, with real kernels and a mock language model."""

import json
import subprocess
import sys

import pytest

from . import scripted_judge
from .model_server import ModelServer
from .support import ROOT, cli, environment, summary

pytestmark = [pytest.mark.slow, pytest.mark.no_gpu]

FACTORY = """
import torch
from sizes import WIDTH  # From where the command is given.


class Projection(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(WIDTH, 96))

    def forward(self, x):
        return x @ self.weight


def build():
    return Projection().half(), torch.randn(80, WIDTH).half()
"""
APPLYING = """
import runpy, torch, autoresearch
from autoresearch.backends.cuda_triton.backend import CudaTriton

CudaTriton().runtime()  # Kernels then run in the interpreter.
model, x = runpy.run_path("my nets/net.py")["build"]()
fast = autoresearch.apply(model.eval(), "moved")
with torch.no_grad():
    torch.testing.assert_close(fast(x), model(x), atol=0.02, rtol=0.01)
assert list(fast.kernel_calls.values()) == [1]
"""


def test_the_example_is_one_graph_without_a_card_too(tmp_path):
    done = cli("model", f"model={ROOT}/examples/vision_block.py:build", "--plan", cwd=tmp_path)
    assert (done.returncode, "breaks" in done.stdout + done.stderr) == (0, False)


def test_a_factory_is_searched_rewritten_proved_moved_and_proved_again(tmp_path):
    (tmp_path / "my nets").mkdir()
    (tmp_path / "my nets/net.py").write_text(FACTORY)
    (tmp_path / "sizes.py").write_text("WIDTH = 64")
    plain = (ROOT / "backends/cuda_triton/specimens/gemm.py").read_text()
    with ModelServer([scripted_judge.reply(plain)]) as server:
        llm = ["llm.model=openai/scripted", f"llm.api_base={server.url}", "llm.untimed=true"]
        llm += ["llm.input_price=0", "llm.output_price=0", "budget.replies=1"]
        words = ["model=my nets/net.py:build", "run=r", "search.untimed_trials=1", *llm]
        done = cli("model", *words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "gemm m=80 n=96 k=64" in server.seen[0].system + server.seen[0].step
    assert summary(tmp_path / "r")["workloads"][0]["rewrites"] == 1

    run = (tmp_path / "r").rename(tmp_path / "moved")
    (run / "proof.json").unlink()
    done = cli("model", "run=moved", "llm.model=null", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (phase,) = json.loads((run / "proof.json").read_text())["phases"]
    assert [(each["fate"], each["calls"]) for each in phase["placements"]] == [("kept", 1)]
    assert phase["checks"][0]["error"]["overall"] < 1e-3
    subprocess.run([sys.executable, "-c", APPLYING], cwd=tmp_path, env=environment(), check=True)
