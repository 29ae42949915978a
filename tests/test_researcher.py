"""The model's loop, through real litellm and a loopback server. Only the judge is scripted."""

import collections
import dataclasses
import itertools
import json
import os
import shutil
import time
from pathlib import Path

import pytest

from autoresearch.cli import config
from autoresearch.cli.main import main
from autoresearch.research import line, researcher
from autoresearch.research.model import Model

from . import scripted_judge
from .model_server import ModelServer, Reply
from .scripted_judge import kernel, reply
from .support import records, summary, trials

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydantic")

RUN = Path("r")
KEY = "sk-test-0123456789abcdef"
GOOD = reply(kernel(0.9), "a good idea")
PRICED = ["llm.input_price=10", "llm.output_price=100", "llm.reply_tokens=2000"]
FREE = ["llm.input_price=0", "llm.output_price=0"]


@pytest.fixture(autouse=True)
def scripted(scripted_search, monkeypatch):
    monkeypatch.setattr(line, "_FIRST_PAUSE_S", 0.05)
    for name in [name for name in os.environ if "API_" in name or "AUTH_TOKEN" in name]:
        monkeypatch.delenv(name)
    Path("start.py").write_text(kernel(0.5))


def search(server, *words, model="openai/scripted"):
    usual = ["task=softmax", "backend=cpu_c", "start=start.py", f"run={RUN}", "llm.concurrency=1"]
    return main([*usual, f"llm.model={model}", f"llm.api_base={server.url}", *words])


def play(script, *words, **keywords):
    """Asks until the script's last reply has come."""
    replies = sum(not isinstance(r, Reply) or (r.status == 200 and not r.hang_up) for r in script)
    with ModelServer(script) as server:
        assert search(server, f"budget.replies={replies}", *FREE, *words, **keywords) == 0
    return server.seen


def rewrites():
    return records(RUN / "rewrites.jsonl")


def requests():
    return [json.loads(path.read_text()) for path in sorted(RUN.glob("requests/*.json"))]


def numbered():
    speeds = itertools.count(600)
    return lambda _: reply(kernel(next(speeds) / 1000))


def test_requests_go_round_the_shapes_and_a_replay_keeps_them():
    script = [reply(kernel(1.2)), reply(kernel(1.3))]
    first, second = map(str, play(script, "task.shapes=[{rows:31},{rows:77}]"))
    assert ("rows=31" in first, "rows=77" in first, "rows=77" in second) == (True, False, True)
    assert main([f"replay={RUN}", "run=again"]) == 0
    for folder in (RUN, Path("again")):
        assert [each["best"]["speedup"] for each in summary(folder)["workloads"]] == [1.2, 1.3]


def test_a_rewrite_is_tuned_judged_and_built_upon():
    tuned = kernel(0.5, gains=[1, 1.2, 1.6])
    edit = "Hypothesis: more\n<<<<<<< SEARCH\nSPEED = 0.5\n=======\nSPEED = 0.6\n>>>>>>> REPLACE"
    first, second = play([reply(tuned, "tune it"), edit])
    best = summary(RUN)["best"]
    assert (best["speedup"], best["params"]) == (0.96, {"gain": 1.6})
    assert best["lineage"] == ["start.py", "rewrite 1", "rewrite 2"]
    assert [t["params"]["gain"] for t in trials(RUN) if t["kernel"] == "rewrite 2"][:2] == [1, 1.6]
    assert first.system == second.system
    for fact in ("Softmax over the last axis", "lanes = 8", "# Guide: C on one core"):
        assert fact in first.system
    for fact in (
        *("bound by memory", "64% of the roofline", "40 registers, 8 bytes spilled"),
        *("occupancy 50%", "matrix instructions: mma", "gain: 1.6 → 0.800", "tune it", tuned),
    ):
        assert fact in second.step
    assert second.step in (RUN / "requests/00002.prompt.md").read_text()
    assert (RUN / "requests/00002.reply.md").read_text() == edit


def test_tuning_goes_to_those_that_are_worth_it():
    gains = [1 + step / 1e5 for step in range(60)]
    speeds = {"rewrite 1": 0.05, "rewrite 2": 0.2, "rewrite 3": 0.48}
    play([reply(kernel(speed, gains=gains)) for speed in speeds.values()])
    counts = collections.Counter(trial["kernel"] for trial in trials(RUN))
    assert [counts[name] for name in speeds][:2] == [3, 12]
    assert 48 <= counts["rewrite 3"] < 54  # A leader also gets the device's spare time.
    examined = {trials(RUN)[v["trial"] - 1]["kernel"] for v in records(RUN / "verdicts.jsonl")}
    assert examined == {"start.py", "rewrite 3"}


def test_no_useless_reply_counts_as_progress():
    useless = {
        "no_code": "I would tile the loop.",
        "bad_edit": "<<<<<<< SEARCH\nnot there\n=======\nx\n>>>>>>> REPLACE",
        "unchanged": reply(f'"""Now faster."""\n# Much.\n{kernel(0.5)}'),
        "cut_off": Reply(reply(kernel(9)), finish="length"),
        "empty": f"<think>{reply(kernel(9))}</think>",
        "refused": reply("import os\n" + kernel(9)),
    }
    empty = [Reply(None), Reply(body={"id": "1", "model": "x", "choices": []})]
    several = f"<think>{reply(kernel(9))}</think>```sh\nls\n```\n{reply(kernel(8))}{GOOD}"
    seen = play([*useless.values(), *empty, several])
    assert [rewrite["flaw"] for rewrite in rewrites()] == [*useless, "empty", "empty", None]
    assert [trial["speedup"] for trial in trials(RUN)] == [0.5, 0.9]
    assert "could not be used: the SEARCH text of edit 1" in seen[2].step


@pytest.mark.parametrize(("fault", "message"), [("quick", "no such"), ("full", "last row is")])
def test_a_failure_goes_back_a_bounded_number_of_times(fault, message):
    faulty = [kernel(speed, fault=fault) for speed in (1, 2, 3)]
    seen = play([*map(reply, faulty), GOOD])
    assert [rewrite["repairs"] for rewrite in rewrites()] == [0, 1, 2, 0]
    for source, request in zip(faulty, seen[1:3], strict=False):
        shown = request.step.partition("# The kernel to mend")[2]
        assert source in shown
        assert message in shown
    assert "# The kernel to improve: start.py" in seen[3].step
    assert seen[3].step.count(message) == 3
    assert summary(RUN)["best"]["lineage"] == ["start.py", "rewrite 4"]


def test_a_duplicate_costs_no_trial_even_after_a_resume():
    slow = kernel(0.1, design="other")
    play([reply(slow)])
    play([reply(slow.replace("\n\n\n", "\n# The same.\n"))], "budget.replies=2")
    assert [rewrite["flaw"] for rewrite in rewrites()] == [None, "duplicate"]
    assert len(trials(RUN)) == 2


def test_parents_are_chosen_for_speed_and_for_variety():
    designs = [kernel(1), kernel(0.99), kernel(0.85, design="b"), kernel(0.1, design="c")]
    idle = itertools.count(1)
    script = [*map(reply, designs), *(reply(kernel(next(idle) / 1e3)) for _ in range(30))]
    seen = play(script)
    names = {rewrite["source_hash"]: f"rewrite {rewrite['number']}" for rewrite in rewrites()}
    parents = collections.Counter(names[rewrite["parent"]] for rewrite in rewrites()[4:])
    assert parents.keys() == {"rewrite 1", "rewrite 3"}
    assert parents["rewrite 1"] > parents["rewrite 3"] > 3
    assert any("# Another design" in request.step for request in seen)


def test_requests_overlap_and_the_tuner_does_not_wait_for_them(monkeypatch):
    monkeypatch.setattr(researcher, "_OPENING_S", 0)
    Path("start.py").write_text(kernel(0.5, gains=[1 + step / 1e4 for step in range(70)]))
    held = []

    def script(seen):
        while len(server.seen) < 3 or (not held and len(trials(RUN)) < 70):
            time.sleep(0.01)
        held.append(seen)
        return GOOD

    with ModelServer(script) as server:
        assert search(server, "llm.concurrency=3", "budget.replies=3", "budget.minutes=1") == 0
    assert len(held) == 3
    assert [trial["kernel"] for trial in trials(RUN)] == ["start.py"] * 70 + ["rewrite 1"]


def test_nothing_is_timed_while_a_model_uses_the_same_device(monkeypatch):
    monkeypatch.setattr(researcher, "_OPENING_S", 0)
    Path("start.py").write_text(kernel(0.5, gains=[1 + step / 1e4 for step in range(300)]))
    source, growth = numbered(), []

    def script(seen):
        before = {path: path.stat().st_size for path in RUN.glob("*.jsonl")}
        time.sleep(0.2)
        growth.append(before != {path: path.stat().st_size for path in RUN.glob("*.jsonl")})
        return source(seen)

    with ModelServer(script) as server:
        assert search(server, "llm.shares_device=true", "budget.replies=3") == 0
    assert growth == [False] * 3


def test_several_models_share_a_run():
    with ModelServer(numbered()) as server, ModelServer([GOOD]) as other:
        models = f"[openai/a,{{model:hosted_vllm/b,api_base:'{other.url}'}}]"
        assert (
            search(server, "budget.replies=6", "llm.extra.temperature=0.25", *FREE, model=models)
            == 0
        )
    assert summary(RUN)["llm"]["unpriced_tokens"] == 3300  # The other server is not taken for free.
    assert [(s.body["model"], s.body["temperature"]) for s in server.seen] == [("a", 0.25)] * 3
    assert [seen.body["model"] for seen in other.seen] == ["b"] * 3


def test_outages_back_off_and_lose_no_repair():
    trouble = [
        Reply("slow down", status=429, headers={"retry-after": "0.5"}),
        *(Reply("down", status=status) for status in (500, 503)),
        Reply(hang_up=True),
        Reply(GOOD, delay=30),
    ]
    script = [reply(kernel(1, fault="quick")), *trouble, reply(kernel(0.7)), GOOD]
    seen = play(script, "budget.replies=3", "llm.timeout_seconds=1.5")
    assert [request["state"] for request in requests()] == [
        "answered",
        *["failed"] * 5,
        *["answered"] * 2,
    ]
    assert seen[2].at - seen[1].at >= 0.5
    assert seen[5].at - seen[4].at >= 0.2
    # What was refused is free. What was sent and never answered may have been paid for.
    assert [request["cost"]["tokens"] > 0 for request in requests()[1:6]] == [0, 0, 0, 0, 1]
    assert [rewrite["repairs"] for rewrite in rewrites()] == [0, 0, 1]


def test_a_prompt_that_is_always_refused_is_dropped():
    source = numbered()

    def filtered(seen):
        if "kernel to mend" in seen.step:
            return Reply("filtered", status=400)
        return source(seen) if len(server.seen) > 1 else reply(kernel(1, fault="quick"))

    with ModelServer(filtered) as server:
        assert search(server, "budget.replies=5") == 0
    assert [request["state"] for request in requests()].count("failed") == 2


def test_a_repair_survives_a_resume():
    play([reply(kernel(1, fault="quick"))])
    assert "kernel to mend" in play([GOOD], "budget.replies=2")[0].step


def test_a_champion_that_stumbles_in_a_duel_is_not_replaced_by_a_slow_kernel(monkeypatch):
    real, stumbles = scripted_judge.duel, [None]
    play([reply(kernel(2))])
    monkeypatch.setattr(scripted_judge, "duel", lambda *a: stumbles.pop() if stumbles else real(*a))
    Path("slow.py").write_text(kernel(0.02))
    assert main(["submit", f"run={RUN}", "kernel=slow.py", "budget.trials=3"]) == 0
    assert (summary(RUN)["best"]["speedup"], stumbles) == (2, [])
    assert "trials: null" in (RUN / "config.yaml").read_text()


@pytest.mark.parametrize("status", [400, 401, 403, 404])
def test_a_bad_key_or_name_fails_before_any_trial(status, capsys, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ModelServer([Reply(f"not for {KEY}", status=status)]) as server:
        assert search(server) == 2
    assert server.seen[0].headers["authorization"] == f"Bearer {KEY}"
    assert "refused the request" in (error := capsys.readouterr().err)
    assert "not for [key]" in error
    assert not (RUN / "trials.jsonl").exists()
    assert not [path for path in RUN.rglob("*.*") if KEY.encode() in path.read_bytes()]


def test_a_server_that_is_not_there_is_a_mistake_only_at_first(capsys):
    with ModelServer([GOOD]) as gone:
        pass
    assert search(gone) == 2
    assert f"nothing answers at {gone.url}" in capsys.readouterr().err
    play([GOOD])
    spent = trials(RUN)[-1]["elapsed_s"]
    assert search(gone, "budget.replies=2", f"budget.minutes={(spent + 1.5) / 60}") == 0
    assert "asking again in" in capsys.readouterr().out


def test_a_key_that_is_revoked_at_night_does_not_lose_the_run():
    with ModelServer([GOOD, Reply("no more", status=401)]) as server:
        assert search(server) == 0
    assert summary(RUN)["best"]["speedup"] == 0.9
    assert any("no longer asked" in warning for warning in summary(RUN)["warnings"])


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["llm.model=nonsense"], "knows no provider"),
        (["llm=anthropic"], "set ANTHROPIC_API_KEY"),
        (["llm.model=openai/x", "llm.api_key_env=NOT_SET"], "is not set"),
        (["llm.model=hosted_vllm/x", "budget.usd=1"], "no known price"),
        (["llm.model=openai/x", "llm.api_base=localhost"], "starts with http"),
        (["llm.input_price=1"], "both"),
        (["llm.model=[{modle:x}]"], "did you mean 'model'"),
        (["budget.usd=five"], "plain number"),
        ([f"llm.api_key={KEY}"], "would store a key"),
        ([f"llm.extra={{api_key:{KEY}}}"], "would store a key"),
        (["llm.api_key_env=sk-pasted"], "name of a variable"),
        ([f"llm.api_base=http://me:{KEY}@127.0.0.1"], "would store a key"),
        (["llm.model=hosted_vllm/x", "llm.templates=nowhere"], "is not a folder"),
        (["llm.extra.max_completion_tokens=9"], "round the budget"),
        (["llm.extra.extra_headers.X=${oc.env:WORK_KEY}"], "would store a key"),
        (["replay=nowhere"], "holds no run"),
    ],
)
def test_mistakes_need_no_request(words, says, capsys, monkeypatch):
    monkeypatch.setattr(Model, "ask", None)
    monkeypatch.setenv("WORK_KEY", KEY)
    assert main(["task=softmax", "backend=cpu_c", *words]) == 2
    output = capsys.readouterr()
    assert says in output.err
    assert KEY not in output.err + output.out
    assert len(output.err.splitlines()) == 1
    assert not Path("runs").exists()


@pytest.mark.parametrize("preset", sorted(config.choices("llm").keys() - {"default"}))
def test_every_preset_has_a_price(preset):
    values = dict(config.choices("llm")[preset].items_ex(resolve=False))
    del values["defaults"]
    values["api_base"] = "http://127.0.0.1"
    assert Model(config.typed("llm", values, config.LlmSettings)).priced


def test_claude_is_told_to_cache_and_ollama_its_context(monkeypatch):
    with ModelServer([GOOD]) as server:
        monkeypatch.setenv("OLLAMA_API_BASE", server.url)
        models = f"[{config.choices('llm')['anthropic'].model},ollama_chat/x]"
        assert search(server, "budget.replies=2", model=models) == 0
    claude, ollama = sorted((seen.body for seen in server.seen), key=lambda body: body["model"])
    assert claude["system"][0]["cache_control"] == {"type": "ephemeral"}
    assert ollama["options"]["num_ctx"] == 32768
    assert 0 < summary(RUN)["llm"]["usd"] < 0.1


@pytest.mark.parametrize(("key", "most"), [("usd", 1.5), ("tokens", 35_000)])
def test_a_budget_counts_requests_in_flight_and_holds_across_resumes(key, most):
    source = numbered()

    def dearest(seen):
        usage = (len(seen.system + seen.step) // 3, seen.body["max_tokens"])
        return Reply(source(seen), usage=usage, delay=0.1)

    with ModelServer(dearest) as server:
        for limit in (most, most, 2 * most):
            before = len(server.seen)
            assert search(server, *PRICED, "llm.concurrency=8", f"budget.{key}={limit}") == 0
            assert 0.75 * limit < summary(RUN)["llm"][key] <= limit
    assert summary(RUN)["llm"]["replies"] == len(server.seen) == len(rewrites()) > before


def test_a_request_that_the_run_did_not_wait_for_stays_paid_for(monkeypatch):
    monkeypatch.setattr(researcher, "_OPENING_S", 0)
    with ModelServer([Reply(GOOD, delay=60)]) as server:
        assert search(server, *PRICED, "budget.minutes=0.02") == 0
        assert summary(RUN)["llm"]["usd"] > 0.2
        assert search(server, "budget.minutes=1", "budget.usd=0.3") == 0
    assert [request["state"] for request in requests()] == ["sent"]


def test_a_reply_that_came_just_before_a_kill_is_used():
    play([GOOD])
    for name in ("rewrites", "trials", "verdicts"):
        (RUN / f"{name}.jsonl").unlink()
    assert play([GOOD]) == []
    assert summary(RUN)["best"]["kernel"] == "rewrite 1"


def test_an_unknown_price_is_not_taken_for_free(capsys):
    source = numbered()
    with ModelServer(lambda seen: Reply(source(seen), usage=(400_000, 100))) as server:
        assert search(server) == 0
    assert len(server.seen) == 3
    assert "warning: openai/scripted has no known price" in (shown := capsys.readouterr().out)
    assert "$0" not in shown
    assert summary(RUN)["llm"]["unpriced_tokens"] == 1_200_300


def test_a_price_does_not_pass_to_another_model_on_resume():
    play([GOOD])
    with ModelServer([GOOD]) as server:
        assert search(server, "budget.replies=2", model="openai/gpt-5.4") == 0
    assert summary(RUN)["llm"]["usd"] > 0


def test_an_address_does_not_pass_to_another_provider_on_resume(capsys):
    play([GOOD])
    assert main([f"run={RUN}", "llm.model=anthropic/x"]) == 2
    assert "needs a key" in capsys.readouterr().err


def test_a_leader_too_long_for_the_context_leaves_other_parents():
    long = kernel(1) + "# Words.\n" * 1500
    seen = play([reply(long), GOOD], "llm.context_tokens=8192")
    assert "kernel to improve: start.py" in seen[1].step


def test_nothing_is_spent_where_nothing_is_timed(monkeypatch, capsys):
    untimed = dataclasses.replace(scripted_judge.Lab.device, timed=False)
    monkeypatch.setattr(scripted_judge.Lab, "device", untimed)
    with ModelServer([GOOD]) as server:
        assert search(server) == 2
    assert not server.seen
    assert "llm.untimed=true" in capsys.readouterr().err
    assert len(play([GOOD], "llm.untimed=true")) == 1


def test_prompts_shrink_to_a_context_that_turns_out_smaller():
    source = numbered()

    def small(seen):
        fits = len(seen.system + seen.step) / 3 + seen.body["max_tokens"] < 5000
        return source(seen) if fits else Reply("maximum context length is 5000", status=400)

    with ModelServer(small) as server:
        assert search(server, "budget.replies=12") == 0
    assert len(rewrites()) == 12
    assert len(server.seen) < 18


def test_prompts_stop_growing():
    speeds = itertools.count(600)
    with ModelServer(lambda _: reply(kernel(next(speeds) / 1000), "words " * 999)) as server:
        assert search(server, "budget.replies=70") == 0
    sizes = [len(seen.step) for seen in server.seen]
    assert max(sizes[50:]) < 1.02 * max(sizes[30:50]) < 20_000


def test_templates_can_be_replaced_and_a_models_text_stays_text(capsys):
    Path("mine").mkdir()
    Path("mine/system.md.j2").write_text("\ufeffBe quick on {{ device.name }}.")
    words = "{{ 7 * 7 }} <script>x</script> \x1b[2J [bold]"
    seen = play([reply(kernel(1), words), GOOD], "llm.templates=mine")
    assert seen[1].system == "Be quick on scripted."
    assert "{{ 7 * 7 }}" in seen[1].step
    assert "<script>" not in (RUN / "report.html").read_text()
    assert "\x1b" not in capsys.readouterr().out + (RUN / "best.py").read_text()
    Path("mine/step.md.j2").write_text("{{ parent.best.time_us }}")
    seen = play([reply(kernel(3, fault="quick")), GOOD], "budget.replies=4")
    assert "kernel to mend" in seen[1].step
    Path("mine/step.md.j2").write_text("\n{% if %}")
    with ModelServer([GOOD]) as server:
        assert search(server) == 2
    assert "step.md.j2, line 2" in capsys.readouterr().err


def test_a_replay_makes_the_same_kernels_with_no_model(monkeypatch):
    edit = "<<<<<<< SEARCH\nFAULT = 'quick'\n=======\nFAULT = None\n>>>>>>> REPLACE"
    play(["Prose.", GOOD, reply(kernel(2, fault="quick")), edit], "task.rows=3")
    monkeypatch.setattr(researcher, "Model", None)
    shutil.move(RUN, "first")
    assert main(["replay=first", f"run={RUN}"]) == 0
    same = ("parent", "source_hash", "flaw", "hypothesis", "workload")
    for own, original in zip(rewrites(), records(Path("first/rewrites.jsonl")), strict=True):
        assert [own[key] for key in same] == [original[key] for key in same]
    assert (summary(RUN)["best"]["speedup"], summary(RUN)["llm"]["tokens"]) == (2, 0)
