"""Models and agents against the real judge, from the command line."""

import json

import pytest
from numpy._core._multiarray_umath import __cpu_features__

from autoresearch.backends.cuda_triton.nsight import Nsight
from autoresearch.errors import Rejection

from .model_server import ModelServer
from .scripted_judge import reply
from .support import ROOT, SMALL_GEMM, cli, records, summary, trials

KEY = "sk-test-0123456789abcdef"
NAIVE = ROOT / "examples/naive_gemm_c.py"
BY_ROWS = (ROOT / "backends/cpu_c/specimens/gemm.py").read_text()
NO_SEMICOLON = BY_ROWS.replace("c[j] = 0;", "c[j] = 0")
EVEN_ONLY = BY_ROWS.replace("i < m;", "i < m / 2 * 2;")
# Wrong if the key is in the worker's environment.
PEEKS = BY_ROWS.replace("#include <stdint.h>", "#include <stdint.h>\n#include <stdlib.h>").replace(
    "c[j] = 0;", 'c[j] = i == 0 && j == 0 && getenv("OPENAI_API_KEY");'
)


def test_a_model_is_told_what_the_compiler_and_the_verifier_said(tmp_path):
    (tmp_path / "profile").write_text(f"export OPENAI_API_KEY={KEY};")
    quoting = NO_SEMICOLON.replace("<stdint.h>", f'"{tmp_path}/profile"\n#include <stdint.h>')
    with ModelServer([reply(quoting), reply(EVEN_ONLY), reply(PEEKS, KEY)]) as server:
        model = ["llm.model=openai/gpt-5.4", f"llm.api_base={server.url}", "llm.concurrency=1"]
        words = [*SMALL_GEMM, f"start={NAIVE}", "run=r", "budget.replies=3", *model]
        done = cli(*words, cwd=tmp_path, OPENAI_API_KEY=KEY)
    assert done.returncode == 0, done.stdout + done.stderr
    _, second, third = (seen.step.rpartition("It failed as")[2] for seen in server.seen)
    assert "`compile_error`" in second
    assert "OPENAI_API_KEY=[key]" in second
    assert "j++) c[j] = 0" in second
    assert "`wrong`" in third
    assert "m=33" in third
    found = summary(tmp_path / "r")
    verdicts = records(tmp_path / "r/verdicts.jsonl")
    passed = {v["trial"] for v in verdicts if v["decision"] != "rejected"}
    assert "rewrite 3" in {t["kernel"] for t in trials(tmp_path / "r") if t["number"] in passed}
    assert found["llm"]["usd"] == pytest.approx(3 * (1000 * 2.5 + 100 * 15) / 1e6, rel=0.5)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "r").rglob("*.*"))
    assert KEY not in stored.decode(errors="replace") + done.stdout + done.stderr


def test_an_agent_starts_a_run_and_improves_it(tmp_path):
    def submit(source, *words):
        (tmp_path / "k.py").write_text(source)
        done = cli("submit", "run=a b", "kernel=k.py", "--json", *words, cwd=tmp_path)
        answer = json.loads(done.stdout)
        return done.returncode, answer["decision"], answer["status"], answer

    slow = NAIVE.read_text().replace("float sum", "volatile float sum")
    assert submit(slow, *SMALL_GEMM)[:3] == (0, "kept", "ok")
    note = "rows of b, ${x}; 'quoted' a=b"
    *verdict, answer = submit(BY_ROWS, f"note={note}")
    assert verdict == [0, "kept", "ok"]
    assert answer["best"]["speedup"] == summary(tmp_path / "a b")["best"]["speedup"]
    # However slow it is, a submission meets the sizes at which it is wrong.
    assert submit(slow.replace("i < m;", "i < m / 2 * 2;"))[:3] == (1, "rejected", "wrong")
    assert submit("# Again.\n" + BY_ROWS)[:3] == (0, "duplicate", "ok")
    assert submit("def run(:")[:3] == (1, "rejected", "refused")
    found = summary(tmp_path / "a b")
    assert (found["trials"], found["best"]["lineage"]) == (3, ["rewrite 1", "rewrite 2"])

    brief = cli("brief", "run=a b", cwd=tmp_path).stdout
    for fact in (note, BY_ROWS, "of the roofline", "# Guide: C", "wrong: gemm", "submit 'run=a b'"):
        assert fact in brief
    state = json.loads(cli("brief", "run=a b", "--json", cwd=tmp_path).stdout)
    assert (state["text"], state["best"]) == (brief, answer["best"])


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["brief", "run=none"], "holds no run"),
        (["submit", "run=none", f"kernel={NAIVE}"], "name a task"),
        (["submit", "run=none", "task=gemm", "kernel=missing.py"], "cannot read"),
        (["task=gemm", "note=x"], "belongs to submit"),
    ],
)
def test_mistakes(tmp_path, words, says):
    done = cli(*words, cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert says in done.stderr


def replayed(name, tmp_path, *words):
    """The summary of a replay, which must make the very kernels of the model-written original."""
    original = ROOT / "tests/stored/replays" / name
    done = cli(f"replay={original}", "run=r", *words, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    own, theirs = (records(run / "rewrites.jsonl") for run in (tmp_path / "r", original))
    assert [r["source_hash"] for r in own] == [r["source_hash"] for r in theirs]
    return summary(tmp_path / "r")


@pytest.mark.skipif(not __cpu_features__.get("AVX2"), reason="the model wrote AVX2")
@pytest.mark.parametrize("size", [256, pytest.param(1024, marks=pytest.mark.slow)])
def test_a_models_transcript_takes_a_triple_loop_near_the_library(tmp_path, size):
    sizes = [f"task.{name}={size}" for name in "mnk"]
    found = replayed("gemm-c", tmp_path, *sizes, "search.short_trials=1", "search.long_trials=1")
    assert trials(tmp_path / "r")[0]["speedup"] < 0.2
    # OpenBLAS gains up to twofold from wider vectors than the model was given.
    assert found["best"]["speedup"] > (0.3 if __cpu_features__["AVX512F"] else 0.6)


@pytest.mark.gpu
@pytest.mark.slow
def test_on_a_card_a_models_transcript_beats_its_start(tmp_path):
    found = replayed("softmax-triton", tmp_path)
    assert found["best"]["speedup"] > 1.5 * trials(tmp_path / "r")[0]["speedup"]


def test_nsights_log_is_put_in_words():
    (line,) = Nsight("ncu").read((ROOT / "tests/stored/ncu.csv").read_text())
    for fact in (
        "7.712 µs: 128 blocks",
        "tensor cores busy 29%",
        "wait on global memory 49%, fixed",
    ):
        assert fact in line
    refusal = "==PROF== Connected\n==ERROR== ERR_NVGPUCTRPERM - The user does not have permission"
    with pytest.raises(Rejection, match="ERR_NVGPUCTRPERM"):
        Nsight("ncu").read(refusal)


@pytest.mark.gpu
def test_on_a_card_the_evidence_names_the_matrix_instructions(tmp_path):
    kernel = ROOT / "backends/cuda_triton/specimens/gemm.py"
    start = ROOT / "examples/naive_gemm_triton.py"
    sizes = ["task=gemm", "task.m=1024", "task.n=1024", "task.k=1024", f"start={start}"]
    done = cli("submit", "run=r", f"kernel={kernel}", "--json", *sizes, cwd=tmp_path)
    answer = json.loads(done.stdout)
    assert answer["decision"] == "kept"
    assert "mma" in answer["kernel"]["resources"]["matrix_instructions"]
    assert 0 < answer["kernel"]["resources"]["occupancy"] <= 1
    naive = next(trial for trial in trials(tmp_path / "r") if trial["kernel"] == start.name)
    assert naive["resources"]["matrix_instructions"] == ""
    if answer["kernel"]["counters"]:
        assert "tensor cores busy" in answer["kernel"]["counters"][0]
