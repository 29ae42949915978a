"""Loading a PyTorch model, and what is found in it."""

import dataclasses
import re

import pytest
import yaml

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from autoresearch.backends.cuda_triton.model.adapter import TorchAdapter  # noqa: E402
from autoresearch.backends.cuda_triton.model.loading import Source  # noqa: E402
from autoresearch.backends.cuda_triton.model.precision import widened  # noqa: E402
from autoresearch.errors import UsageError  # noqa: E402
from autoresearch.model.adapter import EAGER, REFERENCE  # noqa: E402
from autoresearch.model.scenario import FORWARD, Input, Scenario  # noqa: E402
from autoresearch.proof.accuracy import error_of  # noqa: E402

from .support import ROOT  # noqa: E402
from .torch_models import HOST, LLAMA, VISION, scenario  # noqa: E402

REMOTE = """
import pathlib, transformers
pathlib.Path({witness!r}).touch()
class Config(transformers.LlamaConfig):
    model_type = "own"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""
TWO_STACKS = {"vocab_size": 40, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{stack}_{key}": value
    for stack in ("encoder", "decoder")
    for key, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
MODULE = """
import dataclasses, torch
@dataclasses.dataclass
class Result:
    scores: torch.Tensor
class Mine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.linear = torch.nn.Dropout(), torch.nn.Linear(8, 8)
        self.lstm = torch.nn.LSTM(8, 8)
    def forward(self, x):
        return {result}
def make():
    return Mine(), torch.randn(20, 8)
"""


def test_random_weights_are_the_same_each_time_and_hide_no_gain_or_bias(tmp_path):
    first, second = (Source(scenario(tmp_path), HOST).load() for _ in range(2))
    assert all(map(torch.equal, first.parameters(), second.parameters()))
    assert first.model.norm.weight.std() > 0.01


def test_a_saved_folder_gives_its_weights_in_sixteen_bits(tmp_path):
    model = Source(scenario(tmp_path), HOST).load()
    model.save_pretrained(tmp_path / "saved")
    source = Source(Scenario(str(tmp_path / "saved")), HOST)
    assert torch.equal(source.load().lm_head.weight, model.lm_head.weight.bfloat16())
    assert (source.scenario.prompt, source.scenario.generate) == (64, 64)
    assert "tuned in bfloat16" in source.warnings[0]
    assert "the prompt is 64 tokens" in source.warnings[1]


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        (LLAMA, {"random_weights": False}, "has no weights.*model.random_weights=true"),
        ({"model_type": "unheard"}, {}, "cannot read"),
        (LLAMA | {"hidden_act": "unheard"}, {}, "cannot (build|read)"),
        (LLAMA | {"vocab_size": 1 << 36}, {}, "too large for this machine: its weights take 35,"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(tmp_path, config, keys, message):
    with pytest.raises(UsageError, match=message):
        Source(scenario(tmp_path, config, **keys), HOST).load()


def test_a_name_that_the_hub_cannot_give(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match="nobody/nothing, and the hub has no such model"):
        Source(Scenario("nobody/nothing"), HOST)


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    witness, folder = tmp_path / "ran", tmp_path / "own"
    names = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    folder.mkdir()
    (folder / "code.py").write_text(REMOTE.format(witness=str(witness)))
    known = Source(scenario(folder, LLAMA | {"auto_map": names}), HOST)
    assert type(known.load()).__name__ == "LlamaForCausalLM"
    config = LLAMA | {"model_type": "own", "auto_map": names}
    with pytest.raises(UsageError, match=r"model\.trust_remote_code=true"):
        Source(scenario(folder, config), HOST)
    assert not witness.exists()
    trusted = Source(scenario(folder, config, trust_remote_code=True), HOST)
    assert type(trusted.load()).__name__ == "Model"
    assert witness.exists()


@pytest.mark.parametrize(
    ("body", "keys", "message"),
    [
        ("def maker(): pass", {}, "unknown function of mine.py 'make': did you mean 'maker'"),
        ("def make():\n    return 1 / 0", {}, "failed at line 3: ZeroDivisionError"),
        ("def make(): return 'model'", {}, "gave a str"),
        ("def make(): return torch.nn.Linear(4, 4)", {}, "Linear are not known.*inputs={input:"),
        ("def make(): return torch.compile(torch.nn.ReLU(), backend='eager')", {}, "leave out"),
        (
            "def make(): return torch.jit.trace(torch.nn.Linear(4, 4), x := torch.ones(4)), x",
            {},
            "gave TorchScript",
        ),
        (
            "def make(): return torch.nn.Linear(4, 4).half(), torch.ones(4)",
            {},
            "give model.dtype=float32",
        ),
        ("def make(): return torch.nn.Linear(4, 4), torch.ones(5)", {}, "fails on its example"),
        ("def make(): return torch.nn.Identity(), torch.arange(5)", {}, "no floating-point"),
        ("def make(): return torch.nn.ReLU(), torch.ones(5)", {"phases": ["decode"]}, "no decode"),
    ],
)
def test_a_factory_that_cannot_be_used_says_why(tmp_path, body, keys, message):
    (tmp_path / "mine.py").write_text(f"import torch\n{body}")
    with pytest.raises(UsageError, match=message):
        TorchAdapter(Scenario(f"{tmp_path}/mine.py:make", **keys), HOST).survey(tmp_path / "trace")


def of_module(folder, result):
    (folder / "mine.py").write_text(MODULE.format(result=result))
    return TorchAdapter(Scenario(f"{folder}/mine.py:make"), HOST)


@pytest.mark.parametrize("result", ["Result(self.linear(x))", "self.lstm(x)", "x.mul_(2)"])
def test_a_module_agrees_with_its_reference_each_time(tmp_path, result):
    adapter = of_module(tmp_path, result)
    true, *own = (
        adapter.outputs(entrant, FORWARD, prompt=None, quick=False).arrays
        for entrant in (REFERENCE, EAGER, EAGER)
    )
    assert all(error_of(each, true).overall < 1e-6 for each in own)


def test_a_product_is_named_for_its_own_module(tmp_path):
    (phase,) = of_module(tmp_path, "self.linear(self.drop(x))").survey(tmp_path).phases
    assert [site.names for site in phase.sites] == [["linear"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        TWO_STACKS
        | {"model_type": "whisper", "num_mel_bins": 8, "max_source_positions": 10}
        | {"architectures": ["WhisperForConditionalGeneration"]},
        {"model_type": "wav2vec2", "num_attention_heads": 2, "num_hidden_layers": 1}
        | {"hidden_size": 16, "conv_dim": [4], "conv_stride": [999], "conv_kernel": [9]},
        {"model_type": "clip", "text_config": LLAMA | {"eos_token_id": 2}, "vision_config": VISION},
    ],
    ids=lambda config: config["model_type"],
)
def test_the_inputs_that_a_refusal_suggests_fit_the_model(tmp_path, config):
    wanted = scenario(tmp_path, config)
    with pytest.raises(UsageError) as refusal:
        TorchAdapter(wanted, HOST).survey(tmp_path)
    typed = re.search("'model.inputs=(.*)'", str(refusal.value))[1].replace(":", ": ")
    inputs = {name: Input(**keys) for name, keys in yaml.safe_load(typed).items()}
    TorchAdapter(dataclasses.replace(wanted, inputs=inputs), HOST)._bench.try_inputs()


def test_a_classifier_with_a_decoder_gets_the_end_token_that_it_reads(tmp_path):
    config = TWO_STACKS | {"model_type": "bart", "architectures": ["BartForSequenceClassification"]}
    TorchAdapter(scenario(tmp_path, config, batch=8), HOST)._bench.try_inputs()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["LlamaModel", "LlamaForCausalLM"])
def test_a_decoders_forward_pass_is_surveyed_without_its_weights(tmp_path, monkeypatch, kind):
    monkeypatch.delattr(Source, "load")
    wanted = scenario(tmp_path, LLAMA | {"architectures": [kind]}, phases=[FORWARD])
    (phase,) = TorchAdapter(wanted, HOST).survey(tmp_path).phases
    assert (phase.name, bool(phase.sites)) == (FORWARD, True)


@pytest.mark.slow
def test_a_model_with_no_prompt_is_not_warned_of_one(tmp_path):
    given = {"input_ids": Input([1, 9], "int64")}
    for config, inputs in ((VISION | {"model_type": "vit"}, {}), (LLAMA, given)):
        wanted = scenario(tmp_path, config, prompt=512, inputs=inputs)
        assert TorchAdapter(wanted, HOST).survey(tmp_path).warnings == []


def sizes(phase, task, *names):
    found = (site for site in phase.sites if site.task == task)
    return {tuple(site.values[name] for name in names): site.calls for site in found}


def test_the_example_factory_is_surveyed_at_the_inputs_that_are_given(tmp_path):
    source, inputs = f"{ROOT}/examples/vision_block.py:build", {"input": Input([1, 20, 768])}
    wanted = Scenario(source, inputs=inputs, dtype="float32")
    (phase,) = TorchAdapter(wanted, HOST).survey(tmp_path / "trace").phases
    products = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]
    assert sizes(phase, "gemm", "m", "n", "k") == {(20, n, k): 4 for n, k in products}


def test_a_model_too_large_for_memory_is_still_surveyed(tmp_path):
    config = LLAMA | {"vocab_size": 1 << 33}
    survey = TorchAdapter(scenario(tmp_path, config, phases=["decode"]), HOST).survey(tmp_path)
    head = survey.phases[0].sites[0]
    assert (head.values["n"], head.names, survey.measured) == (1 << 33, ["lm_head"], False)
    assert "too large" in survey.too_large
    assert "embedding" in [each.what for each in survey.phases[0].rest]


def test_a_model_that_a_static_cache_would_make_wrong_is_not_decoded(tmp_path):
    config = LLAMA | {"model_type": "gpt_neo", "attention_types": [[["local"], 1]]}
    with pytest.raises(UsageError, match=r"no decode phase, as its class .* static cache"):
        TorchAdapter(scenario(tmp_path, config, phases=["decode"]), HOST).survey(tmp_path)


def test_experts_in_float32_have_a_reference(tmp_path):
    source = Source(scenario(tmp_path, LLAMA | {"model_type": "mixtral"}), HOST)
    model, ids = source.load(), source.tokens(9, HOST)
    with torch.no_grad():
        with widened(torch.float32):
            wide = model(ids).logits
        torch.testing.assert_close(wide, model(ids).logits.double(), atol=1e-4, rtol=0)


def test_the_reference_is_the_model_in_a_wider_type_without_a_wider_copy(tmp_path):
    source = Source(scenario(tmp_path, dtype="bfloat16"), HOST)
    model, ids = source.load(), source.tokens(9, HOST)
    with torch.no_grad():
        narrow = model(ids).logits
        with widened(torch.bfloat16):
            wide = model(ids).logits
        assert model.dtype == torch.bfloat16
        torch.testing.assert_close(wide, model.float()(ids).logits)
    assert (wide - narrow).abs().max() > 1e-3
