"""The model that `apply` returns, and the loop under it. The framework stands for the kernels."""

import concurrent.futures
import copy
import dataclasses
import pickle
import types

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from autoresearch.backends.cuda_triton.model import generation  # noqa: E402
from autoresearch.backends.cuda_triton.model.adapter import TorchAdapter  # noqa: E402
from autoresearch.backends.cuda_triton.model.compiling import Way  # noqa: E402
from autoresearch.backends.cuda_triton.model.decoding import cache_argument  # noqa: E402
from autoresearch.backends.cuda_triton.model.forward import Forward  # noqa: E402
from autoresearch.backends.cuda_triton.model.loading import Source  # noqa: E402
from autoresearch.backends.cuda_triton.model.patched import patch  # noqa: E402
from autoresearch.backends.cuda_triton.model.replay import Replayed  # noqa: E402
from autoresearch.backends.cuda_triton.model.watchful import Snapshot  # noqa: E402
from autoresearch.model.adapter import EAGER, REFERENCE  # noqa: E402
from autoresearch.model.kit import Kit  # noqa: E402
from autoresearch.model.scenario import DECODE, PREFILL, Scenario  # noqa: E402
from autoresearch.proof.accuracy import complaint, error_of  # noqa: E402

from .torch_models import HOST, LLAMA, VISION, library_kit, scenario, tape_for_graphs  # noqa: E402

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


@pytest.fixture
def by_the_loop(monkeypatch, as_on_a_card):
    """Gives a model and its twin, whose steps are eager and taped, and the loop's requests."""
    tape_for_graphs(monkeypatch)
    monkeypatch.setattr(Way, "of_kit", lambda *_, **__: Way())
    served, serve = [], generation.Generator.__call__
    monkeypatch.setattr(
        generation.Generator, "__call__", lambda *args: served.append(1) or serve(*args)
    )

    def made(wanted):
        model = Source(wanted, HOST).load()
        return model, patch(model, Kit({PREFILL: [], DECODE: []}, {}), wanted), served

    return made


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def agree(model, fast, prompt, **keys):
    """With one seed, both give the same tokens, and stream them alike."""
    results = []
    for each in (model, fast):
        torch.manual_seed(0)
        results.append((each.generate(prompt, streamer=(heard := Streamer()), **keys), heard))
    (expected, said), (ours, heard) = results
    assert (ours.tolist(), heard) == (expected.tolist(), said), keys
    return ours


IDS = torch.randint(3, 600, (2, 20), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_steps_generate_what_transformers_does(tmp_path, by_the_loop, family):
    model, fast, served = by_the_loop(scenario(tmp_path, FAMILIES[family], batch=2))
    snapshot = Snapshot(model)
    free = agree(model, fast, IDS, max_new_tokens=14)  # Past the cache's first length.
    agree(model, fast, IDS[:1, :1], max_length=5)
    padded = (torch.arange(20) >= torch.tensor([[0], [7]])).long()
    agree(model, fast, IDS, attention_mask=padded, max_new_tokens=11)
    stops = [int(free[0, 22]), int(free[1, 25])]
    ended = agree(model, fast, IDS, eos_token_id=stops, pad_token_id=0, max_new_tokens=10**6)
    assert (ended.shape[1] <= 26, len(served)) == (True, 4)
    assert snapshot.holds()  # Or each call would lose the graphs.


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"]}
        | {"text_config": LLAMA, "vision_config": VISION | {"model_type": "clip_vision_model"}},
        {"model_type": "qwen2_vl", "architectures": ["Qwen2VLForConditionalGeneration"]}
        | {"vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}}
        | {"text_config": LLAMA | {"rope_parameters": {"mrope_section": [2, 3, 3]}}},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_model_that_can_see_decodes_plain_text_by_the_loop(tmp_path, by_the_loop, config):
    model, fast, served = by_the_loop(scenario(tmp_path, config, batch=2))
    agree(model, fast, IDS, max_new_tokens=6)
    padded = (torch.arange(20) >= torch.tensor([[0], [7]])).long()
    agree(model, fast, IDS, attention_mask=padded, max_new_tokens=6)
    assert len(served) == 2
    if config["model_type"] == "llava":
        ids = IDS[:1].index_fill(1, torch.arange(4), 1)
        model.config.image_token_id = 1
        agree(model, fast, ids, pixel_values=torch.ones(1, 3, 28, 28), max_new_tokens=6)
        assert len(served) == 2


def test_processors_criteria_and_sampling_are_transformers_own(tmp_path, by_the_loop):
    model, fast, served = by_the_loop(scenario(tmp_path, batch=2))
    greedy = agree(model, fast, IDS, max_new_tokens=7)

    class Odd(transformers.StoppingCriteria):
        def __call__(self, ids, scores):
            return ids[:, 21:].remainder(2).sum(1) >= 2

    def nested(ids, scores):
        return scores.scatter(1, fast.generate(ids, max_new_tokens=1)[:, -1:], -torch.inf)

    requests = [
        {"do_sample": True, "temperature": 2.0, "top_p": 0.9, "repetition_penalty": 1.3},
        {"do_sample": True, "top_k": 0, "num_return_sequences": 2},
        {"eos_token_id": int(greedy[0, 21]), "min_new_tokens": 3, "no_repeat_ngram_size": 1},
        {"stopping_criteria": [Odd()], "eos_token_id": 0},
    ]
    for keys in requests:
        assert agree(model, fast, IDS, max_new_tokens=7, **keys).tolist() != greedy.tolist()
    assert len(served) == 1 + len(requests)
    keys = {"max_new_tokens": 3, "logits_processor": [nested]}
    assert agree(model, fast, IDS, **keys).tolist() != greedy[:, :23].tolist()


def test_what_the_loop_lacks_is_left_to_transformers(tmp_path, by_the_loop):
    model, fast, served = by_the_loop(scenario(tmp_path))
    ids, name = torch.tensor([[5, 6, 7]]), cache_argument(model)
    for keys in [
        {"num_beams": 2},
        {"return_dict_in_generate": True},
        {"use_cache": False},
        {name: transformers.DynamicCache()},
        {"attention_mask": torch.tensor([[1, 0, 1]])},
        {"position_ids": torch.tensor([[0, 4, 9]])},
        {"inputs_embeds": torch.ones(1, 3, 64)},
        {"prompt_lookup_num_tokens": 2},
    ]:
        ours, expected = (
            each.generate(ids, max_new_tokens=2, **copy.deepcopy(keys)) for each in (fast, model)
        )
        assert torch.equal(ours[0], expected[0]), keys
    usual = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = lambda ids, **keys: usual(ids + 1, **keys)
    agree(model, fast, ids, max_new_tokens=3)
    del model.prepare_inputs_for_generation
    model.config._attn_implementation = "flex_attention"
    with pytest.warns(UserWarning, match="its attention is flex_attention"):
        patch(model, Kit({DECODE: []}, {}), scenario(tmp_path))
    assert not served


def test_no_step_is_taken_past_the_last_position_unless_the_text_goes_on(tmp_path, by_the_loop):
    config = FAMILIES["gpt2"] | {"n_positions": 22}
    model, fast, served = by_the_loop(scenario(tmp_path, config))
    last = agree(model, fast, IDS[:1], max_new_tokens=3, no_repeat_ngram_size=1)[0, -1]
    agree(model, fast, IDS[:1], max_new_tokens=9, no_repeat_ngram_size=1, eos_token_id=int(last))
    assert len(served) == 2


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


def test_work_that_waits_for_the_card_is_not_captured_and_says_so(monkeypatch):
    tape_for_graphs(monkeypatch)
    monkeypatch.setattr(f"{Replayed.__module__}.watching_for_waits", lambda work: (work(), True))
    replayed = Replayed(lambda: 1, HOST, [], capture=True)
    with pytest.warns(UserWarning, match="without a CUDA graph: it waits"):
        assert ([replayed() for _ in range(4)], replayed.captured) == ([1] * 4, False)


def test_a_forward_pass_gives_results_to_keep_and_writes_where_the_module_does(monkeypatch):
    tape_for_graphs(monkeypatch)
    forward = Forward(lambda x, by: {"y": x * by}, Way(), HOST)
    results = [forward(((torch.full((2,), n),), {"by": 2 + n // 5})) for n in range(7)]
    assert [each["y"][0] for each in results] == [0, 2, 4, 6, 8, 15, 18]
    forward, x = Forward(lambda x: x.add_(1) * 2, Way(), HOST), torch.zeros(1)
    assert [forward(((x,), {})).item() for _ in range(4)] == [2, 4, 6, 8]
    with torch.inference_mode():
        x = torch.zeros(2)
    assert [forward(((x,), {}))[0] for _ in range(4)] == [2, 4, 6, 8]


def test_a_module_gets_the_callers_own_containers_and_aliases_if_it_changes_them(monkeypatch):
    tape_for_graphs(monkeypatch)
    forward = Forward(lambda skips, out: out.update(y=skips.pop() * 2), Way(), HOST)
    for number in range(5):
        forward(((skips := [torch.tensor(number)], out := {}), {}))
        assert (skips, out) == ([], {"y": 2 * number})
    forward = Forward(lambda a, b: a.add_(1) + b, Way(), HOST)
    assert [forward((((x := torch.zeros(1)), x), {})).item() for _ in range(5)] == [2] * 5
    runs = []
    forward = Forward(lambda pair: runs.append(1) or pair[0] + pair[1], Way(), HOST)
    assert [forward((([x := torch.tensor(n), x],), {})) for n in range(6)] == [0, 2, 4, 6, 8, 10]
    assert len(runs) == 4  # The rest were replays.


def test_a_change_within_an_attribute_is_noticed():
    module = torch.nn.Identity()
    module.scales, module.settings = {"a": [1]}, types.SimpleNamespace(pair=(set(), 2), top=1)
    for change in [
        lambda: module.scales["a"].append(2),
        lambda: module.scales.update(b=1),
        lambda: setattr(module.settings, "top", torch.ones(2)),
        lambda: module.settings.pair[0].add(1),
    ]:
        snapshot = Snapshot(module)
        assert snapshot.holds()
        change()
        assert not snapshot.holds()


def test_a_mask_of_ones_stays_where_positions_are_given(tmp_path, by_the_loop):
    model, fast, _ = by_the_loop(scenario(tmp_path))
    keys = {"attention_mask": torch.ones_like(IDS), "position_ids": torch.arange(20)[None] % 6}
    with torch.no_grad():
        ours, expected = (each(IDS, use_cache=False, **keys).logits for each in (fast, model))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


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


@pytest.mark.parametrize(
    "compile_",
    [
        lambda model: torch.compile(model, backend="eager"),
        lambda model: model.compile(backend="eager"),
        lambda model: setattr(model, "forward", torch.compile(model.forward, backend="eager")),
    ],
)
def test_a_model_that_is_already_compiled_is_called_so(plain, as_on_a_card, compile_):
    wanted, survey = plain
    model = Source(wanted, HOST).load()
    with pytest.warns(UserWarning, match="it is compiled: leave out torch.compile"):
        patch(compile_(model) or model, library_kit(survey), wanted)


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


def test_a_call_that_cannot_be_compiled_takes_the_original_path(plain, as_on_a_card, monkeypatch):
    tries = []
    monkeypatch.setattr(Way, "of_kit", lambda *_, **__: Way(lambda *_: tries.append(1) or 1 / 0))
    model, fast, _ = twin_of(*plain)
    x = torch.randn(20, 64)
    with torch.no_grad():
        with pytest.raises(RuntimeError, match=r"^mat1 and mat2 shapes cannot be multiplied"):
            fast(x.T)
        with pytest.warns(UserWarning, match="takes the original path"):
            assert all(torch.equal(fast(x), model(x)) for _ in range(3))
    assert len(tries) == 1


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


@pytest.mark.gpu
def test_on_a_card_a_seed_gives_transformers_draws_in_any_thread(tmp_path):
    wanted = scenario(tmp_path, batch=2)
    model, fast, calls = twin_of(wanted, TorchAdapter(wanted, CARD).survey(tmp_path / "t"), CARD)
    keys = {"do_sample": True, "top_p": 0.9, "max_new_tokens": 12, "eos_token_id": 0}
    for _ in range(4):
        agree(model, fast, IDS.to(CARD), **keys)
    before = calls()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(agree, model, fast, IDS.to(CARD), **keys).result()
    assert calls() > before


@pytest.mark.gpu
def test_on_a_card_a_graph_outlives_the_freeing_of_cublas_scratch():
    a, b = (torch.randn(shape, device=CARD).half() for shape in ((16, 65536), (65536, 16)))
    replayed = Replayed(lambda: a @ b, CARD, [], capture=True)
    *_, expected = (replayed().clone() for _ in range(4))
    torch._C._cuda_clearCublasWorkspaces()  # As `mode="reduce-overhead"` does.
    torch.cuda.empty_cache()
    assert (replayed.captured, torch.equal(replayed(), expected)) == (True, True)


@pytest.mark.slow
def test_a_plain_call_of_a_language_model_uses_the_prefills_kernels(tmp_path, as_on_a_card):
    wanted = dataclasses.replace(scenario(tmp_path), phases=["prefill"])
    model, fast, calls = twin_of(wanted, TorchAdapter(wanted, HOST).survey(tmp_path / "trace"))
    ids = torch.arange(24)[None]
    with torch.no_grad():
        ours = fast(input_ids=ids, attention_mask=torch.ones_like(ids))
        torch.testing.assert_close(ours.logits, model(ids).logits, atol=1e-4, rtol=1e-4)
        assert any(count for label, count in fast.kernel_calls.items() if "gemm" in label)
        before, keys = calls(), {"labels": ids, "output_hidden_states": True}
        scored, expected = fast(ids, **keys), model(ids, **keys)
        for name in ("loss", "hidden_states"):
            torch.testing.assert_close(scored[name], expected[name], atol=1e-4, rtol=1e-4)
        assert calls() > before
        before, whole = calls(), model(torch.arange(25)[None]).logits[:, -1]
        name = cache_argument(model)
        after = fast(torch.tensor([[24]]), **{name: ours[name]}).logits[:, -1]
    torch.testing.assert_close(after, whole, atol=1e-4, rtol=1e-4)
    assert calls() == before
    fast.save_pretrained(tmp_path / "saved")
    assert type(Source(Scenario(str(tmp_path / "saved")), HOST).load()) is type(model)
