"""MLX models with the shipped kernels in them: the proof, `apply`, a Mac's paths, bad input."""

import collections
import io
import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from autoresearch import catalogue
from autoresearch.backends.metal_mlx.backend import MetalMlx
from autoresearch.backends.metal_mlx.gpu import Gpu
from autoresearch.cli.main import main
from autoresearch.errors import UsageError
from autoresearch.export.best import standalone
from autoresearch.kernel import Candidate, Kernel
from autoresearch.model.adapter import EAGER, REFERENCE
from autoresearch.model.kit import Kit, Piece
from autoresearch.model.record import Fate
from autoresearch.model.scenario import DECODE, PREFILL, Scenario
from autoresearch.proof.accuracy import complaint, error_of
from autoresearch.proof.prove import prove
from autoresearch.search.progress import Observer
from autoresearch.trial import Speedup

from .mlx_models import assert_close, configured, logits_of, saved
from .scripted_model import InProcess
from .simulated_mac import EVAL_S, SimulatedMac
from .support import cli, environment, summary
from .test_metal_backend_search import hiding

# isort: split
import mlx.core as mx
import mlx.nn as nn
import mlx_lm
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from autoresearch.backends.metal_mlx.model.adapter import MlxAdapter
from autoresearch.backends.metal_mlx.model.models import MlxModels
from autoresearch.backends.metal_mlx.model.overlay import Overlay

pytestmark = [pytest.mark.emulator, pytest.mark.usefixtures("uncompiled")]

UNTIED = {"tie_word_embeddings": False}  # Or a random model only repeats its last token.
PROMPT = " ".join(f"w{token}" for token in range(3, 17))


class Tuned:
    """A model's survey, with a shipped kernel at its defaults for each workload."""

    def __init__(self, folder, **settings):
        self.folder, self.backend = folder, MetalMlx()
        self.scenario = Scenario(str(folder), **{"prompt": 12, "generate": 2} | settings)
        self.models, self.device = self.backend.models(), self.backend.describe()
        self.adapter = self.models.adapter(self.scenario)
        self.survey = self.adapter.survey(Path("unused"))
        self.sites = {p.name: [site.workload for site in p.sites] for p in self.survey.phases}
        self.kernels = {w: self._exported(w) for sites in self.sites.values() for w in sites}

    def _exported(self, workload):
        for kernel in catalogue.in_format(
            catalogue.shipped_kernels(self.backend, workload.name), workload
        ):
            candidate = Candidate(kernel, kernel.defaults)
            exported = standalone(candidate, workload, self.backend, self.device).kernel
            if Piece(workload, exported, self.device, self.models.imports).serves(workload):
                return exported
        raise AssertionError(f"no kernel serves {workload.label}")

    def kit(self, imports=None):
        imports = imports or self.models.imports
        pieces = {w: Piece(w, kernel, self.device, imports) for w, kernel in self.kernels.items()}
        return Kit(self.sites, pieces)

    def prove(self, kernels, mac=None):
        alone = SimpleNamespace(speedup=Speedup(1, 0.9, 1.1), baseline_us=1, time_us=1)
        findings = SimpleNamespace(measurement=alone)
        backend, device = (mac, mac.describe()) if mac else (self.backend, self.device)
        won = {w: SimpleNamespace(exported=each, findings=findings) for w, each in kernels.items()}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("autoresearch.proof.stage.Child", InProcess)
            return prove(backend, device, self.scenario, self.survey, won, 60, Observer())

    def patched(self):
        (model, tokenizer), kit = mlx_lm.load(str(self.folder)), self.kit()
        with pytest.warns(UserWarning, match="kernels run in the emulator"):
            return model, self.models.patch(model, kit, self.scenario), tokenizer, kit


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Tuned(saved(tmp_path_factory.mktemp("llama"), "llama", **UNTIED))


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    return Tuned(saved(tmp_path_factory.mktemp("quantised"), "llama", 4, **UNTIED))


def assert_proved(tuned):
    proof = tuned.prove(tuned.kernels)
    assert proof.verdict == "untimed"
    for phase, found in zip(proof.phases, tuned.survey.phases, strict=True):
        assert [(each.fate, each.reason) for each in phase.placements] == [(Fate.KEPT, "")] * len(
            found.sites
        )
        assert all(0 < check.error.overall < 0.02 for check in phase.checks)
    steps = tuned.scenario.generate
    assert [each.calls for each in phase.placements] == [steps * s.calls for s in found.sites]


@pytest.mark.parametrize("name", ["llama", "quantised"])
def test_every_kernel_runs_and_the_model_is_right(request, name):
    assert_proved(request.getfixturevalue(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "bits", "dtype"),
    [
        ("qwen2", None, "bfloat16"),
        ("qwen2", 4, "float16"),
        ("qwen3", 8, "bfloat16"),
        ("gemma", None, "float32"),
        ("gemma2", 4, "bfloat16"),
        ("gemma3_text", None, "float16"),
        ("phi3", 4, "float32"),
        ("gpt2", None, "float16"),
        ("gpt2", 4, "bfloat16"),
        ("mixtral", None, "float32"),
        ("mixtral", 4, "float32"),
    ],
)
def test_other_architectures_are_right(tmp_path, kind, bits, dtype):
    assert_proved(Tuned(saved(tmp_path, kind, bits, dtype=dtype), batch=2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"prompt": 1}, {"prompt": 5}, {"prompt": 254, "generate": 5}, {"batch": 9, "prompt": 3}],
    ids=str,
)
def test_other_lengths_are_right(llama, settings):
    assert_proved(Tuned(llama.folder, **settings))


def test_a_planted_wrong_kernel_is_found_and_dropped(quantised):
    (gated,) = (each for each in quantised.sites[DECODE] if each.options.get("gate"))
    source = quantised.kernels[gated].source
    planted = source.replace("if (GATED) result *=", "if (GATED) result +=")
    assert planted != source
    _, decode = quantised.prove(quantised.kernels | {gated: Kernel.parse("k.py", planted)}).phases
    dropped = [each for each in decode.placements if each.fate is not Fate.KEPT]
    assert [(each.workload, each.fate) for each in dropped] == [(gated.label, Fate.WRONG)]
    assert (decode.failure, decode.checks[0].error.overall < 0.01) == (None, True)


@pytest.mark.parametrize("name", ["llama", "quantised"])
def test_mlx_lm_generates_with_the_twin(request, name):
    model, twin, tokenizer, kit = request.getfixturevalue(name).patched()
    text = mlx_lm.generate(model, tokenizer, PROMPT, max_tokens=4)
    assert not any(piece.calls for piece in kit.pieces.values())
    assert mlx_lm.generate(twin, tokenizer, PROMPT, max_tokens=4) == text
    assert len(set(text.split())) > 2
    assert all(piece.calls for piece in kit.pieces.values())
    assert twin.generate(tokenizer, PROMPT, max_tokens=1) == text.split()[0]
    assert (twin.original is model, isinstance(twin, type(model))) == (True, True)


@pytest.mark.slow
def test_mlx_lm_generates_a_batch_with_the_twin(quantised):
    model, twin, tokenizer, kit = quantised.patched()
    prompts = [tokenizer.encode(PROMPT)[:length] for length in (14, 9, 3)]
    found, wanted = (
        mlx_lm.batch_generate(each, tokenizer, prompts, max_tokens=3) for each in (twin, model)
    )
    assert found.texts == wanted.texts
    products = (each for each in quantised.sites[DECODE] if each.name == "fused_quant_linear")
    assert all(kit.pieces[each].calls for each in products)


def test_what_was_not_verified_takes_the_original_path(llama):
    model, twin, _, kit = llama.patched()

    def assert_original(call):
        assert mx.array_equal(call(twin), call(model))
        assert not any(piece.calls for piece in kit.pieces.values())

    assert_original(lambda each: each(mx.ones((9, 1), mx.int32)))  # The kernels take up to 8 rows.
    assert_original(lambda each: logits_of(each.train()))
    for each in (twin, model):
        each.eval().set_dtype(mx.bfloat16)
    assert_original(logits_of)
    with pytest.warns(UserWarning, match="emulator|bfloat16 and the run was float16") as caught:
        assert llama.models.patch(twin, kit, llama.scenario).original is model
    assert len(caught) == 2
    with pytest.raises(UsageError, match=r"for an mlx\.nn\.Module, and not for a tuple"):
        llama.models.patch((model, None), kit, llama.scenario)


def test_gradients_are_right_even_without_training_mode(llama):
    model, twin, _, kit = llama.patched()
    tokens = mx.arange(12)[None]

    def gradients(each):
        loss = nn.value_and_grad(each, lambda: nn.losses.cross_entropy(each(tokens), tokens).sum())
        return dict(tree_flatten(loss()[1]))

    found = gradients(twin)
    assert all(kit.pieces[each].calls for each in llama.sites[PREFILL])
    for name, wanted in gradients(model).items():
        assert_close(found[name], wanted, 0.02)


def test_on_a_mac_a_decode_step_replays_five_kernels_a_layer(llama):
    """Without Metal, MLX builds a kernel's graph only while it exports some function."""
    mx.enable_compile()
    core = Overlay(mx, metal=Overlay(mx.metal, is_available=lambda: True))
    kit, model = llama.kit({"mlx": SimpleNamespace(core=core)}), mlx_lm.load(str(llama.folder))[0]
    models = MlxModels(llama.backend, Gpu(mx.fast.metal_kernel, 0), 0)
    twin, graph, calls = models.patch(model, kit, llama.scenario), io.StringIO(), []

    def steps(x):
        for _ in range(4):
            logits = twin(mx.array([[1]]), cache=make_prompt_cache(twin))
            calls.append(sum(piece.calls for piece in kit.pieces.values()))
        mx.export_to_dot(graph, logits)
        return x

    mx.export_function(lambda _: None, steps, mx.array(0))
    operations = collections.Counter(re.findall(r'label ="(\w+)"', graph.getvalue()))
    # Attention's splits are merged by a launch of their own.
    assert (operations["CustomKernel"], operations["Matmul"]) == (2 * (5 + 1) + 1, 0)
    assert calls[1:] == [len(llama.sites[DECODE])] * 3


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(mx, "eval", mx.eval)  # The simulation replaces it.
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
    return SimulatedMac(call_s=0.01)


def test_on_a_mac_a_model_is_profiled_and_timed(llama, mac, tmp_path):
    adapter = mac.models().adapter(llama.scenario)
    survey = adapter.survey(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert survey.measured
    for phase, heading in zip(survey.phases, (e for e in events if e["ph"] == "M"), strict=True):
        assert {site.workload for site in phase.sites} == set(llama.sites[phase.name])
        assert phase.time_us == pytest.approx(adapter.sample(EAGER, phase.name) * 1e6)
        spans = [e["dur"] for e in events if (e["ph"], e["tid"]) == ("X", heading["tid"])]
        assert len(spans) == sum(site.calls for site in phase.sites) + 1
        assert (sum(spans), phase.peak_bytes > 0) == (pytest.approx(phase.time_us), True)
    # The clock moves by the array: each layer's keys and values, and not the prompt before a token.
    assert adapter.sample(EAGER, PREFILL) == pytest.approx(EVAL_S + 4 * mac.call_s)
    assert adapter.sample(EAGER, DECODE) == pytest.approx(EVAL_S + mac.call_s)
    assert (adapter.rivals(PREFILL), adapter.rivals(DECODE)) == (["mx.compile"], [])
    assert adapter.sample("mx.compile", PREFILL) == pytest.approx(adapter.sample(EAGER, PREFILL))

    kit = llama.kit(mac.models().imports)
    adapter.sample(kit, DECODE)
    assert all(kit.pieces[each].calls for each in llama.sites[DECODE])
    found, own, true = (
        adapter.outputs(each, PREFILL, prompt=9, quick=True) for each in (kit, EAGER, REFERENCE)
    )
    assert (len(true.arrays[0]), len(found.calls)) == (9, len(llama.sites[PREFILL]))
    assert not complaint(error_of(found.arrays, true.arrays), error_of(own.arrays, true.arrays))


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "fate"), [(4, Fate.KEPT), (1 / 4, Fate.NO_GAIN)])
def test_on_a_mac_the_models_time_decides(quantised, mac, monkeypatch, gain, fate):
    def sample(adapter, entrant, phase):
        mx.eval.__self__.array_s = slow.call_s  # A launch changes it for good.
        return usual(adapter, entrant, phase)

    slow, usual = SimulatedMac(call_s=100, gain=gain), MlxAdapter.sample
    monkeypatch.setattr(MlxAdapter, "sample", sample)
    chosen = {sites[0]: quantised.kernels[sites[0]] for sites in quantised.sites.values()}
    proof = quantised.prove(chosen, slow)
    assert [phase.placements[0].fate for phase in proof.phases] == [fate] * 2
    assert [{peer.name for peer in phase.rivals} for phase in proof.phases] == [
        {EAGER, "mx.compile"},
        {EAGER},
    ]
    assert proof.verdict == ("faster" if gain > 1 else "tie")


def test_on_a_mac_too_little_memory_is_one_line(llama, mac, monkeypatch):
    with pytest.raises(UsageError, match=r"too large to run here: its weights take 0\.000164 GB"):
        MlxModels(mac, mac.apple_gpu(), 1000).adapter(llama.scenario).survey(Path("unused"))

    def refuse(*_, **__):
        raise RuntimeError("[metal::malloc] Attempting to allocate 99 bytes")

    adapter = mac.models().adapter(llama.scenario)
    monkeypatch.setattr(mx, "async_eval", refuse)
    with pytest.raises(UsageError, match=r"too large for this work: lower model\.batch"):
        adapter.survey(Path("unused"))


def test_describing_the_device_leaves_the_users_cache_limit():
    usual = mx.set_cache_limit(12345)
    MetalMlx().describe(), MetalMlx().models()
    assert mx.set_cache_limit(usual) == 12345


FACTORY = """
import mlx.core as mx, mlx.nn as nn

def block():
    return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 8)), mx.random.normal((20, 32))

def bare():
    return block()[0]

def nothing():
    return nn.Tanh(), mx.ones((2, 2))

def text():
    return "a model"
"""


@pytest.fixture
def plan(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("autoresearch.proof.stage.Child", InProcess)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    Path("mine.py").write_text(FACTORY)

    def plan(*words):
        return main(["model", "backend=metal_mlx", "--plan", *words]), *capfd.readouterr()

    return plan


def test_any_module_has_a_forward_pass(plan):
    for words in (["model=mine.py:block"], ["model=mine.py:bare", "model.inputs={x:[20,32]}"]):
        status, shown, _ = plan(*words)
        assert status == 0
        assert "gemm m=20 n=8 k=32 layout=linear bias=true float32" in shown
        assert "layernorm rows=20 cols=32 float32" in shown


def test_bad_input_is_one_line(plan):
    configured(Path("bare"), "llama")
    configured(Path("odd"), "no_such_kind")
    configured(Path("short"), "llama", hidden_size=None)
    (configured(Path("torn"), "llama") / "model.safetensors").write_bytes(b"torn")
    configured(saved(Path("other"), "llama"), "llama", intermediate_size=32)
    (configured(Path("remote"), "llama", model_file="own.py") / "own.py").write_text("1 / 0")
    for words, cause in [
        ("model=bare", "has no weights that mlx-lm reads"),
        ("model=odd model.random_weights=true", "Model type no_such_kind not supported"),
        ("model=short model.random_weights=true", "mlx-lm cannot build"),
        ("model=torn", "do not load"),
        ("model=other", "Expected shape (32, 64)"),
        ("model=remote", "model.trust_remote_code=true"),
        ("model=remote model.random_weights=true model.trust_remote_code=true", "ZeroDivision"),
        ("model=torn model.random_weights=true model.phases=forward", "only prefill and decode"),
        ("model=mine.py:bare", "the inputs of Sequential are not known"),
        ("model=mine.py:bare model.inputs={x:[2,5]}", "does not run on these inputs"),
        ("model=mine.py:nothing", "nothing in"),
        ("model=mine.py:text", "not an mlx.nn.Module"),
    ]:
        status, _, error = plan(*words.split())
        assert (status, error.count("\n"), cause in error) == (2, 1, True), error


def test_a_plan_needs_no_torch(quantised, tmp_path):
    words = ["model", f"model={quantised.folder}", "backend=metal_mlx", "--plan"]
    done = cli(*words, cwd=tmp_path, **hiding(tmp_path, "torch", "triton"))
    assert (done.returncode, done.stderr) == (0, "")
    assert "quantised to 4 bits" in done.stdout


@pytest.mark.slow
def test_the_command_and_apply_without_torch(quantised, tmp_path):
    words = [f"model={quantised.folder}", "backend=metal_mlx", "model.prompt=16", "run=r"]
    variables = hiding(tmp_path, "torch", "triton")
    done = cli("model", *words, "model.generate=4", "budget.minutes=14", cwd=tmp_path, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    phases = summary(tmp_path / "r")["model"]["phases"]
    assert {each["fate"] for phase in phases for each in phase["placements"]} == {"kept"}
    script = f"""
import autoresearch, mlx_lm
model, tokenizer = mlx_lm.load({str(quantised.folder)!r})
for each in (model, autoresearch.apply(model, "r")):
    print(mlx_lm.generate(each, tokenizer, {PROMPT!r}, max_tokens=4))
"""
    variables = environment(**variables, MLX_DISABLE_COMPILE="1")
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    original, patched = done.stdout.splitlines()
    assert patched == original != "", done.stderr
