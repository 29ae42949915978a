"""The model that `apply` returns, and the loop under it. The framework stands for the kernels."""

import copy
import dataclasses
import pickle

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from autoresearch.backends.cuda_triton.model import generation  # noqa: E402
from autoresearch.backends.cuda_triton.model.adapter import TorchAdapter  # noqa: E402
from autoresearch.backends.cuda_triton.model.compiling import Way, inference  # noqa: E402
from autoresearch.backends.cuda_triton.model.forward import Forward  # noqa: E402
from autoresearch.backends.cuda_triton.model.loading import Source  # noqa: E402
from autoresearch.backends.cuda_triton.model.patched import patch  # noqa: E402
from autoresearch.backends.cuda_triton.model.replay import Replayed  # noqa: E402
from autoresearch.model.adapter import EAGER, REFERENCE  # noqa: E402
from autoresearch.model.scenario import DECODE, Scenario  # noqa: E402
from autoresearch.proof.accuracy import complaint, error_of  # noqa: E402

from .torch_models import LLAMA, library_kit, scenario, tape_for_graphs  # noqa: E402

HOST = torch.device("cpu")
CARD = torch.device("cuda", 0)
FAMILIES = {
    "llama": LLAMA,
    "gpt2": {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 1, "vocab_size": 600}
    | {"initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2},
    "sliding": LLAMA | {"model_type": "mistral", "sliding_window": 6, "eos_token_id": 2},
}
FACTORY = """
import torch
def make():
    layers = torch.nn.Linear(64, 96), torch.nn.Dropout(), torch.nn.Linear(96, 64)
    return torch.nn.Sequential(*layers), torch.randn(20, 64)
"""


@pytest.fixture
def as_on_a_card(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True), raising=False)


def generated(model, wanted, ids, **keys):
    """By our loop, run eagerly."""
    loop = generation.Generator(model, Way(), Way(), wanted)
    with inference():
        return [loop(generation.request(model, (ids,), keys)) for _ in range(3)]


@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_steps_generate_what_transformers_does(tmp_path, monkeypatch, family):
    tape_for_graphs(monkeypatch)
    source = Source(scenario(tmp_path, FAMILIES[family], batch=2), HOST)
    model, ids = source.load(), source.tokens(20, HOST)
    free = model.generate(ids, max_new_tokens=24)
    padded = torch.arange(20) >= torch.tensor([[0], [7]])
    for prompt, keys in [
        (ids, {"max_new_tokens": 24}),  # Past the cache's first length.
        (ids[:1, :1], {"max_length": 9}),
        (ids, {"attention_mask": padded.long(), "max_new_tokens": 6}),
        (ids, {"eos_token_id": [int(free[0, 22]), int(free[1, 38])], "max_new_tokens": 40}),
    ]:
        expected = model.generate(prompt, **keys)
        for ours in generated(model, source.scenario, prompt, **keys):
            assert torch.equal(ours, expected), keys


def test_sampling_draws_from_the_warped_distribution():
    logits = torch.tensor([[2.0, 1.0, 0.5, 0.0, -1.0]]).expand(20000, -1)
    torch.manual_seed(0)
    drawn = generation.Sampling(0.7, 4, 0.9, None)(logits).argmax(-1)
    expected = torch.cat([(logits[0, :3] / 0.7).softmax(0), torch.zeros(2)])
    shares = drawn.bincount(minlength=5) / len(drawn)
    torch.testing.assert_close(shares, expected, atol=0.012, rtol=0)


def test_a_replayed_step_draws_afresh(tmp_path, monkeypatch):
    tape_for_graphs(monkeypatch)
    source = Source(scenario(tmp_path), HOST)
    keys = {"do_sample": True, "temperature": 5.0, "max_new_tokens": 8}
    *_, second, third = generated(source.load(), source.scenario, source.tokens(20, HOST), **keys)
    assert (second != third)[:, 21:].sum() > 4


def test_what_the_loop_lacks_is_left_to_transformers(tmp_path):
    model, ids = Source(scenario(tmp_path), HOST).load(), torch.tensor([[5, 6, 7]])
    assert generation.request(model, (), {"input_ids": ids, "streamer": None}).tokens == 20
    for keys in [
        {"num_beams": 2},
        {"repetition_penalty": 1.2},
        {"return_dict_in_generate": True},
        {"output_attentions": True},
        {"use_cache": False},
        {"stopping_criteria": []},
        {"generation_config": transformers.GenerationConfig(min_new_tokens=3)},
        {"attention_mask": torch.tensor([[1, 1, 0]])},
        {"pad_token_id": 5},
        {"max_new_tokens": 126},
    ]:
        assert generation.request(model, (ids,), keys) is None, keys


def test_replays_count_as_calls_and_no_work_is_done_twice(monkeypatch):
    tape_for_graphs(monkeypatch)
    piece, total = type("Piece", (), {"calls": 0})(), torch.zeros(1)

    def work():
        piece.calls += 2
        return total.add_(1)

    replayed = Replayed(work, HOST, [piece], capture=True)
    assert [replayed().item() for _ in range(5)] == [1, 2, 3, 4, 5]
    assert (replayed.captured, piece.calls) == (True, 10)


def test_work_that_cannot_be_captured_still_runs(monkeypatch):
    tape_for_graphs(monkeypatch)
    replayed = Replayed(lambda: torch.ones(1).item(), HOST, [], capture=True)
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        assert [replayed() for _ in range(4)] == [1] * 4


def test_a_forward_pass_gives_results_to_keep_and_writes_where_the_module_does(monkeypatch):
    tape_for_graphs(monkeypatch)
    forward = Forward(lambda x, by: {"y": x * by}, Way(), HOST)
    results = [forward(((torch.full((2,), n),), {"by": 2 + n // 5})) for n in range(7)]
    assert [each["y"][0] for each in results] == [0, 2, 4, 6, 8, 15, 18]
    forward, x = Forward(lambda x: x.add_(1) * 2, Way(), HOST), torch.zeros(1)
    assert [forward(((x,), {})).item() for _ in range(4)] == [2, 4, 6, 8]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    (folder / "mine.py").write_text(FACTORY)
    wanted = Scenario(f"{folder}/mine.py:make")
    return wanted, TorchAdapter(wanted, HOST).survey(folder / "trace")


def twin_of(wanted, survey, device=HOST):
    model = Source(wanted, device).load()
    fast = patch(model, library_kit(survey), wanted)
    return model, fast, lambda: sum(fast.kernel_calls.values())


def test_the_twin_shares_everything_and_leaves_the_model_as_it_was(plain, as_on_a_card):
    model, fast, calls = twin_of(*plain)
    x = torch.randn(20, 64)
    with torch.inference_mode():
        expected = model(x)
        assert calls() == 0
        torch.testing.assert_close(fast(x), expected)
        assert calls() == 2
        torch.testing.assert_close(fast[:1](x), model[0](x))
    assert isinstance(fast, torch.nn.Sequential)
    assert fast.original is model
    assert patch(fast, library_kit(plain[1]), plain[0]).original is model
    assert all(a is b for a, b in zip(fast.parameters(), model.parameters(), strict=True))
    for copied in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert type(copied) is torch.nn.Sequential
        assert copied[0].weight is not model[0].weight
        assert torch.equal(copied(x), expected)


def test_whatever_was_not_proved_takes_the_original_path(plain, as_on_a_card):
    model, fast, calls = twin_of(*plain)
    x, seen = torch.randn(20, 64), []
    fast(x).sum().backward()
    assert model[0].weight.grad is not None
    with torch.no_grad():
        assert not torch.equal(fast.train()(x), fast(x))
        fast.eval()
        with model[0].register_forward_hook(lambda *_: seen.append(1)):
            fast(x)
        with torch.autocast("cpu"):
            assert fast(x).dtype == torch.bfloat16
        assert fast.double()(x.double()).dtype == torch.float64
        assert (calls(), seen) == (0, [1])
        fast.float()(x)
        assert calls() == 2


def test_a_graph_does_not_outlive_a_change_to_the_model(plain, as_on_a_card, monkeypatch):
    tape_for_graphs(monkeypatch)
    monkeypatch.setattr(Way, "of_kit", lambda *_, **__: Way())
    model, fast, _ = twin_of(*plain)
    x = torch.randn(20, 64)
    changes = [
        lambda: model[0].weight.mul_(2),
        lambda: setattr(model[0].weight, "data", model[0].weight * 2),
        lambda: setattr(model[2], "bias", torch.nn.Parameter(torch.ones(64))),
        lambda: model.append(torch.nn.LeakyReLU().eval()),
        lambda: setattr(model[3], "negative_slope", 0.5),
    ]
    with torch.no_grad():
        for change in changes:
            for _ in range(4):
                fast(x)
            change()
            torch.testing.assert_close(fast(x), model(x))


@pytest.mark.no_gpu
def test_a_model_on_the_host_is_told_that_it_gains_nothing(plain):
    with pytest.warns(UserWarning, match="not wholly on one GPU"):
        _, fast, calls = twin_of(*plain)
    with torch.no_grad():
        fast(torch.randn(20, 64))
    assert calls() == 0


def check_language_model(tmp_path, device):
    wanted = scenario(tmp_path)
    adapter = TorchAdapter(wanted, device)
    survey = adapter.survey(tmp_path / "trace.json")
    model, fast, calls = twin_of(wanted, survey, device)
    ids = torch.randint(600, (1, 40), generator=torch.Generator().manual_seed(0)).to(device)
    step = {site.workload.label: site.calls for site in survey.phases[1].sites}
    for length in (19, 18, 17):
        before = fast.kernel_calls
        tokens = fast.generate(ids[:, :length], max_new_tokens=8)
        assert torch.equal(tokens, model.generate(ids[:, :length], max_new_tokens=8))
        made = {label: count - before[label] for label, count in fast.kernel_calls.items()}
        prefill = {site.workload.label: site.calls for site in survey.phases[0].sites}
        assert made == prefill | {label: 7 * count for label, count in step.items()}
    before, keys = calls(), {"max_new_tokens": 4, "num_beams": 2}
    assert torch.equal(fast.generate(ids, **keys), model.generate(ids, **keys))
    assert calls() == before
    return adapter, survey, step


def test_a_language_model_generates_with_its_kernels_at_other_lengths(tmp_path, as_on_a_card):
    check_language_model(tmp_path, HOST)


@pytest.mark.gpu
def test_on_a_card_steps_are_profiled_replayed_and_counted(tmp_path):
    adapter, survey, step = check_language_model(tmp_path, CARD)
    assert survey.measured
    assert all(site.time_us > 0 for phase in survey.phases for site in phase.sites)
    assert (tmp_path / "trace.json").stat().st_size
    kit = library_kit(survey)
    true, own, ours = (
        adapter.outputs(entrant, DECODE, prompt=None, quick=False)
        for entrant in (REFERENCE, EAGER, kit)
    )
    assert not complaint(error_of(ours.arrays, true.arrays), error_of(own.arrays, true.arrays))
    assert {label: ours.calls[label] for label in step} == {k: 8 * n for k, n in step.items()}
    assert all(0 < adapter.sample(entrant, DECODE) < 1e-3 for entrant in (EAGER, kit))


@pytest.mark.slow
def test_a_plain_call_of_a_language_model_uses_the_prefills_kernels(tmp_path, as_on_a_card):
    wanted = dataclasses.replace(scenario(tmp_path), phases=["prefill"])
    model, fast, calls = twin_of(wanted, TorchAdapter(wanted, HOST).survey(tmp_path / "trace"))
    ids = torch.arange(24)[None]
    with torch.no_grad():
        ours = fast(input_ids=ids, attention_mask=torch.ones_like(ids))
        torch.testing.assert_close(ours.logits, model(ids).logits, atol=1e-4, rtol=1e-4)
        assert any(count for label, count in fast.kernel_calls.items() if "attention" in label)
        before, whole = calls(), model(torch.arange(25)[None]).logits[:, -1]
        after = fast(torch.tensor([[24]]), past_key_values=ours.past_key_values).logits[:, -1]
    torch.testing.assert_close(after, whole, atol=1e-4, rtol=1e-4)
    assert calls() == before
    fast.save_pretrained(tmp_path / "saved")
    assert type(Source(Scenario(str(tmp_path / "saved")), HOST).load()) is type(model)
