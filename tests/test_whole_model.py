"""The engine's side of a whole model, against a scripted judge and a scripted model."""

import itertools
import json
import os
import re
import warnings
from pathlib import Path

import pytest

import autoresearch
from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.cli.display import Display
from autoresearch.cli.main import main
from autoresearch.errors import Rejection, UsageError
from autoresearch.kernel import Kernel
from autoresearch.model.scenario import Input, Scenario
from autoresearch.trial import Status

from . import scripted_judge
from .model_server import ModelServer
from .scripted_model import HEAD, NORM, SCORES, WIDE, script_models
from .support import cli, summary, wait_until

RUN = Path("r")


@pytest.fixture
def script(scripted_search, monkeypatch):
    script = script_models(monkeypatch)
    monkeypatch.setattr("autoresearch.export.best._helpers_names", lambda _: [])  # It is slow.
    monkeypatch.setattr(CpuC, "describe", lambda _: scripted_judge.Lab.device)
    ship(monkeypatch)
    return script


def ship(monkeypatch, gains=(1,), **speeds):
    def shipped(backend, task, *_):
        source = scripted_judge.kernel(speeds.get(task, 1.1), gains=gains, design=task)
        return [Kernel.parse("k.py", source)]

    monkeypatch.setattr("autoresearch.catalogue.shipped_kernels", shipped)


def model(*words, source="org/name"):
    return main(["model", f"model={source}", f"run={RUN}", "backend=cpu_c", *words])


def phase(name):
    return next(each for each in summary(RUN)["model"]["phases"] if each["name"] == name)


def fates(name):
    return [each["fate"] for each in phase(name)["placements"]]


def test_the_plan_ranks_workloads_and_says_what_is_not_covered(script, capfd):
    script.site_us |= {NORM: 100, HEAD: 650, SCORES: 50}
    assert model("--plan") == 0
    shown = capfd.readouterr().out
    assert "of 1 token: 1000 µs on the device; no task covers 20.0%; peak memory 5 MB" in shown
    assert "Chrome trace: r/model-trace.json" in shown
    assert [line.split()[:5] for line in shown.strip().splitlines()[-4:]] == [
        ["65.0%", "650", "µs", "2", "gemm"],
        ["10.0%", "100", "µs", "2", "rmsnorm"],
        ["5.0%", "50", "µs", "2", "softmax"],
        ["20.0%", "200", "µs", "1", "not"],
    ]
    assert os.listdir(RUN) == ["model-trace.json"]


def test_a_run_is_proved_against_the_best_rival_and_can_be_applied(script, capfd):
    script.name = "<script>\x1b[2J"
    script.saves["prefill", HEAD] = 0.001
    assert model() == 0
    result = summary(RUN)
    assert (result["verdict"], result["baseline"]["name"]) == ("faster", "tuned")
    assert result["best"]["speedup"] == pytest.approx(0.95 / 0.7)
    assert phase("decode")["tokens_per_s"] == pytest.approx(1000 / 0.7)
    assert [each["name"] for each in phase("decode")["rivals"]] == ["tuned", "compiled", "eager"]
    own, other = phase("prefill")["checks"]
    assert (own["prompt"], other["prompt"], other["calls"]) == (None, 21, {WIDE.label: 2})
    assert (fates("prefill"), fates("decode")) == (["kept", "no_gain"], ["kept"] * 3)
    shown, page = capfd.readouterr().out, (RUN / "report.html").read_text()
    for text in (shown, page):
        assert "decode: faster: 1.357× (1.350 to 1.364) the speed of tuned" in text
    assert ("<script>" in page, "\x1b" in shown) == (False, False)

    moved = RUN.rename("a, ${b}")
    with warnings.catch_warnings(action="error"):
        kit = autoresearch.apply(object(), str(moved))
    assert (kit.find(HEAD, "decode").workload, kit.find(HEAD, "prefill")) == (HEAD, None)
    assert kit.find(WIDE.resized({"m": 77}), "prefill").workload == WIDE
    survey = (moved / "survey.json").read_text()
    (moved / "survey.json").write_text(survey.replace("object,", "Llama,"))
    with pytest.warns(UserWarning, match="proved on a Llama, and nothing is proved of a dict"):
        autoresearch.apply({}, moved)
    (moved / "survey.json").write_text(survey)
    script.versions["zoo"] = "2"
    with pytest.warns(UserWarning, match=r"zoo 1 \(now 2\)"):
        autoresearch.apply(object(), moved)
    record = json.loads((moved / "proof.json").read_text())
    record["device"] |= {"name": "another card", "versions": {}}
    (moved / "proof.json").write_text(json.dumps(record))
    with pytest.warns(UserWarning, match="proved on another card, and this is scripted"):
        autoresearch.apply(object(), moved)
    (moved / "proof.json").write_text('{"format": 2}')
    with pytest.raises(UsageError, match="newer autoresearch"):
        autoresearch.apply(object(), moved)


@pytest.mark.parametrize(
    ("fault", "fate", "reason"),
    [
        ("wrong", "wrong", "the error is 1, and the original's own is 0.01"),
        ("crash", "wrong", "the model fails: RuntimeError: an illegal memory access"),
        ("hang", "wrong", "had not ended after budget.build_minutes=10"),
        ("unused", "unused", "never ran"),
        ("compiled", "wrong", "the error is 1"),
        pytest.param("nan", "wrong", "not finite", marks=pytest.mark.slow),
    ],
)
def test_the_kernel_at_fault_is_found_and_dropped(script, fault, fate, reason):
    del script.sites["prefill"]
    script.faults[HEAD] = fault
    assert model() == 0
    assert fates("decode") == ["kept", fate, "kept"]
    assert reason in phase("decode")["placements"][1]["reason"]
    assert phase("decode")["time_us"] == pytest.approx(800)
    assert autoresearch.apply(object(), RUN).find(HEAD) is None


def test_a_stuck_compiler_ends_the_proof_and_a_resume_finishes_it(script, capfd):
    script.sites, script.faults[HEAD] = {"decode": [HEAD]}, "stuck"
    assert model("budget.build_minutes=3") == 2
    assert "with 1 kernel: it had not ended after budget.build_minutes=3" in capfd.readouterr().err
    script.faults.clear()
    assert (model("budget.build_minutes=30"), fates("decode")) == (0, ["kept"])


@pytest.mark.slow
@pytest.mark.triton
def test_a_stuck_process_is_ended_and_leaves_its_stack(tmp_path):
    (tmp_path / "net.py").write_text(
        "import time, torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        time.sleep(600)\n"
        "def build():\n"
        "    return Net(), torch.ones(1)\n"
    )
    words = ["model=net.py:build", "run=r", "backend=cuda_triton", "budget.build_minutes=0.05"]
    done = cli("model", *words, cwd=tmp_path)
    assert (done.returncode, "r/model-errors.log shows where" in done.stderr) == (2, True)
    assert 'net.py", line 4 in forward' in (tmp_path / "r/model-errors.log").read_text()


def test_a_long_silence_is_explained_when_output_is_piped(monkeypatch, capfd):
    monkeypatch.setattr("autoresearch.cli.display._SILENCE_S", 0.01)
    monkeypatch.setattr("autoresearch.cli.display._TICK_S", 0.01)
    with Display() as display:
        display.doing("building")
        wait_until(lambda: re.match(r"building: \d+ s so far\n", capfd.readouterr().out), 30)


@pytest.mark.parametrize(("fault", "seconds"), [("short", 0), ("short compiled", 600)])
def test_a_kernel_that_is_wrong_only_at_another_length_is_dropped(
    script, monkeypatch, fault, seconds
):
    del script.sites["decode"]
    monkeypatch.setattr("autoresearch.search.budget.Meter.seconds_for_proof", seconds)
    script.faults[WIDE] = fault
    assert model() == 0
    assert fates("prefill") == ["wrong", "kept"]
    assert "on a prompt of 21 tokens" in phase("prefill")["placements"][0]["reason"]


def test_a_model_that_loses_to_a_rival_says_so_when_it_is_applied(script):
    script.sites, script.rival_ms["tuned"] = {"decode": [HEAD]}, 0.5
    assert (model(), summary(RUN)["verdict"]) == (0, "slower")
    with pytest.warns(UserWarning, match="slower in decode than tuned") as heard:
        autoresearch.apply(object(), RUN)
    assert heard[0].filename == __file__


@pytest.mark.parametrize("rival", ["eager", "compiled"])
def test_a_rival_that_fails_while_timed_is_not_held_against_the_kernels(script, monkeypatch, rival):
    usual, calls = script.sample, itertools.count()

    def sample(entrant, phase):
        if entrant == rival and next(calls) > 2:
            raise RuntimeError("it broke")
        return usual(entrant, phase)

    script.sites = {"decode": [HEAD]}
    monkeypatch.setattr(script, "sample", sample)
    assert (model(), fates("decode"), len(phase("decode")["rivals"])) == (0, ["kept"], 2)
    assert summary(RUN)["warnings"][0].startswith(f"{rival} does not run in decode")


def test_a_kernel_that_a_resume_rejects_leaves_the_model(script, monkeypatch):
    def wrong(*_):
        raise Rejection(Status.WRONG, "the last row is missing")

    script.sites, script.rival_ms = {"decode": [HEAD]}, {"compiled": 1.0}
    assert (model(), fates("decode")) == (0, ["kept"])
    monkeypatch.setattr(scripted_judge.Examiner, "full", wrong)
    assert (model(), fates("decode")) == (1, ["no_kernel"])
    assert autoresearch.apply(object(), RUN).find(HEAD) is None


def test_a_model_that_is_wrong_with_no_kernel_is_not_handed_over(script):
    script.sites, script.faults[None] = {"decode": [HEAD]}, "wrong"
    assert (model(), summary(RUN)["verdict"], fates("decode")) == (1, "wrong", ["unused"])
    with pytest.raises(UsageError, match="failed its proof in decode"):
        autoresearch.apply(object(), RUN)


@pytest.mark.parametrize(
    ("saves", "expected", "builds"),
    [
        ((0.1, 0.1), ["kept", "kept", "kept"], 1),
        ((0.1, -0.2), ["no_gain", "kept", "no_gain"], 2),
        ((-0.1, -0.1), ["no_gain"] * 3, 3),
    ],
)
def test_with_no_time_only_a_model_that_is_behind_is_built_again(
    script, monkeypatch, saves, expected, builds
):
    """Alone, only the product's kernel is faster than its baseline. The others tie."""
    del script.sites["prefill"]
    ship(monkeypatch, rmsnorm=1, softmax=1)
    monkeypatch.setattr("autoresearch.search.budget.Meter.seconds_for_proof", 0)
    script.saves |= {("decode", HEAD): saves[0], ("decode", NORM): saves[1]}
    assert model() == 0
    assert (fates("decode"), len(script.builds) - 1) == (expected, builds)
    assert "the rival tuned" in phase("decode")["skipped"]
    assert summary(RUN)["best"]["speedup"] >= 1


def searched():
    return {each["task"]: each["trials"] for each in summary(RUN)["workloads"] if each["trials"]}


def test_only_what_may_gain_is_opened_until_a_budget_says_otherwise(script, monkeypatch):
    del script.sites["prefill"]
    script.site_us |= {NORM: 5000, HEAD: 60, SCORES: 0.1}
    monkeypatch.setattr(
        scripted_judge.Lab, "ceilings", lambda *_: scripted_judge.Ceilings(1e9, 1e9)
    )
    assert model("budget.minutes=0.01") == 0
    assert (list(searched()), fates("decode")) == (["rmsnorm"], ["kept", *["unsearched"] * 2])
    assert main([f"run={RUN}", "budget.minutes=auto"]) == 0
    assert list(searched()) == ["rmsnorm", "gemm"]
    assert main(["model", f"run={RUN}", "budget.minutes=5"]) == 0
    assert (len(searched()), fates("decode")) == (3, ["kept"] * 3)


def test_a_few_trials_are_not_all_spent_on_the_first_workload(script, monkeypatch):
    del script.sites["prefill"]
    ship(monkeypatch, gains=[1 - step / 1e3 for step in range(20)])
    assert model("budget.trials=6") == 0
    assert (len(searched()), sum(searched().values())) == (3, 6)


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "generate"), [("auto", 64), (8, 8)])
def test_eight_minutes_reach_all_of_decoding_and_leave_time_to_prove(
    script, monkeypatch, budget, generate
):
    now = [0.0]

    def taking(seconds, owner, name):
        usual = getattr(owner, name)

        def slow(*args, **keywords):
            now[0] += seconds
            return usual(*args, **keywords)

        monkeypatch.setattr(owner, name, slow)

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    taking(70, script, "survey")
    taking(15, script, "adapter")
    taking(0.05, script, "sample")
    builds = {"tuned": 75, (): 0}  # With no kernels, the model is the rival's build.
    script.on_build = lambda key: now.__setitem__(0, now[0] + builds.get(key, 30))
    script.rivals = lambda phase: ["tuned", "compiled"] if phase == "decode" else ["compiled"]
    for name, seconds in {"baseline": 5, "quick": 0.4, "retime": 0.4, "full": 8}.items():
        taking(seconds, scripted_judge.Examiner, name)
    ship(monkeypatch, gains=[1 - step / 1e5 for step in range(200)])
    decode, prefill = ([HEAD.resized({"m": m, "n": n}) for n in range(1, 7)] for m in (1, 30))
    script.sites = {"prefill": prefill, "decode": decode}
    assert model(f"budget.minutes={budget}", f"model.generate={generate}") == 0
    assert min(each["trials"] for each in summary(RUN)["workloads"][:6]) >= 16
    assert (fates("decode"), summary(RUN)["baseline"]["name"]) == (["kept"] * 6, "tuned")
    assert now[0] <= 480


def test_an_agent_may_submit_and_the_proof_is_then_out_of_date(script, capfd):
    del script.sites["prefill"]
    assert model("budget.trials=1") == 0
    capfd.readouterr()
    assert main(["brief", f"run={RUN}", "shape=3", "--json"]) == 0
    brief = json.loads(capfd.readouterr().out)
    assert (brief["workload"], brief["shapes"][2]["share"]) == (SCORES.label, pytest.approx(2 / 7))
    assert f"shape=3, {SCORES.label}, 28.6% of the original model's time" in brief["text"]
    Path("k.py").write_text(scripted_judge.kernel(2))
    assert main(["submit", f"run={RUN}", "kernel=k.py", "shape=3"]) == 0
    assert (summary(RUN)["model"]["proved"], fates("decode")[2]) == (False, "unsearched")
    assert (RUN / "best_3_softmax.py").exists()
    assert main(["model", f"run={RUN}"]) == 0
    assert (summary(RUN)["model"]["proved"], fates("decode")[2]) == (True, "kept")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:pydantic")
def test_a_language_models_kernel_goes_into_the_model(script):
    del script.sites["prefill"]
    ideas = [scripted_judge.kernel(1.2, design=f"idea{number}") for number in range(4)]
    with ModelServer([scripted_judge.reply(idea) for idea in ideas]) as server:
        llm = ["llm.model=openai/scripted", f"llm.api_base={server.url}", "llm.concurrency=1"]
        assert model(*llm, "llm.input_price=0", "llm.output_price=0", "budget.replies=4") == 0
    assert sum(each["rewrites"] for each in summary(RUN)["workloads"]) == 4
    assert "idea" in autoresearch.apply(object(), RUN).find(NORM).kernel.source


def test_a_run_keeps_its_model_and_asks_again_about_remote_code(script, capfd):
    script.sites = {"decode": [HEAD]}
    Path("m").mkdir()
    Path("m/config.json").write_text('{"model_type": "own"}')
    trust = "model.trust_remote_code=true"
    assert model(trust, source="m") == 0
    for words, cause in [
        ([], "add model.trust_remote_code=true"),
        ([trust, "model.batch=2"], "was run with model.batch=1"),
        ([trust, "model=org/other"], "is a run of model="),
    ]:
        assert main(["model", f"run={RUN}", *words]) == 2
        assert cause in capfd.readouterr().err
    Path("m").rename("moved")
    assert model(trust, source="moved") == 0
    assert script.scenario.source == os.path.abspath("moved")


def test_the_keys_reach_the_adapter(script):
    keys = ["model.dtype=BF16", "model.phases=decode,Prefill", "model.inputs.x=[2,3]"]
    keys.append("model.inputs={ids:{shape:[4],dtype:int64,high:9}}")
    assert model("--plan", *keys, source="https://huggingface.co/org/name") == 0
    got = script.scenario
    assert (got.source, got.dtype, got.phases) == ("org/name", "bfloat16", ["prefill", "decode"])
    assert got.inputs == {"x": Input([2, 3]), "ids": Input([4], "int64", 9)}
    assert not got.trust_remote_code


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("model.batch=0", "whole number"),
        ("model.cache=100", "give at least 576"),
        ("model.promt=8", "did you mean 'model.prompt'"),
        ("model.inputs={x:8}", "model.inputs.x"),
        ("model.trust_remote_code=no", "true or false"),
        ("task.dtype=bf16", "write model.dtype"),
        ("model=./missing", "there is no file or folder"),
        ("model=.", "has no config.json"),
        ("model=net.py", "name the function"),
        ("model=net.py:make", "there is no file"),
    ],
)
def test_bad_keys(script, word, cause, capfd):
    assert model(word) == 2
    assert cause in capfd.readouterr().err
    assert (script.loads, os.listdir()) == (0, [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"model_type": "llama",\n}', "line 2 column 1"),
        ('{"model_type": "llama"}'.encode("utf-8-sig"), "no byte order mark"),
        ('{"model_type": "llama"}'.encode("utf-16"), "in UTF-8"),
        (b'{"hidden_size": 64}', "names no model_type"),
        (b"[]", "names no model_type"),
    ],
)
def test_a_config_that_the_libraries_would_not_read(script, content, cause, capfd):
    Path("config.json").write_bytes(content)
    assert model(source=".") == 2
    assert cause in capfd.readouterr().err


@pytest.mark.parametrize(
    ("asked", "fitted"),
    [
        ((60, 30, 500), (60, 30, 100)),
        ((512, 8, None), (92, 8, 100)),
        ((512, 64, 600), (50, 50, 100)),
        ((10, 200, None), (10, 90, 100)),
    ],
)
def test_a_request_is_cut_to_the_models_positions(asked, fitted):
    got = Scenario("", 1, *asked).within(100)
    assert (got.prompt, got.generate, got.cache_tokens) == fitted


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (UsageError("it needs remote code"), "error: it needs remote code"),
        (RuntimeError("CUDA out of memory"), "org/name is too large to be loaded here"),
        (ValueError("in `n`:\n  no int\nmore"), "not be loaded: ValueError: in `n`: no int (trace"),
        (None, "nothing in org/name was recognised"),
    ],
)
def test_a_model_that_cannot_be_used(script, monkeypatch, error, cause, capfd):
    def refuse(_):
        raise error

    script.sites = {"forward": []}
    if error:
        monkeypatch.setattr(script, "adapter", refuse)
    assert model() == 2
    assert cause in capfd.readouterr().err
    logs = [log.read_text() for log in Path().glob("r/model-errors.log")]
    assert ["in refuse" in log for log in logs] == [True] * isinstance(error, ValueError)


def test_a_model_with_nothing_to_tune_still_gets_its_warnings(script, capfd):
    script.sites, script.too_large = {"forward": []}, "it takes 9 TB"
    assert model() == 2
    assert "warning: it takes 9 TB" in capfd.readouterr().out


def test_a_model_that_does_not_fit_is_listed_but_not_searched(script, capfd):
    script.too_large = "it takes 9 TB"
    assert (model("--plan"), model()) == (0, 2)
    shown = capfd.readouterr()
    assert ("warning: it takes 9 TB" in shown.out, shown.err) == (True, "error: it takes 9 TB\n")
    assert not (RUN / "trials.jsonl").exists()


def test_an_original_too_vague_to_prove_much_is_named_with_its_likely_causes(script, monkeypatch):
    script.sites = {"decode": [HEAD]}
    monkeypatch.setattr("tests.scripted_model.OWN_ERROR", 0.5)
    assert model() == 0
    assert "random numbers" in summary(RUN)["warnings"][0]


def test_the_backends_own_warnings_reach_the_record(script, monkeypatch):
    def sample(entrant, phase):
        warnings.warn("a library's chatter", stacklevel=1)
        if entrant == "tuned":
            warnings.warn_explicit("no graph", UserWarning, str(CpuC().folder / "replay.py"), 1)
        return 1e-3

    script.sites = {"decode": [HEAD]}
    monkeypatch.setattr(script, "sample", sample)
    assert (model(), summary(RUN)["warnings"]) == (0, ["decode, tuned: no graph"])
