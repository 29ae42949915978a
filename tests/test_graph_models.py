"""What is found in transformers' architectures, and that they stay right when it is replaced."""

import re

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from autoresearch.backends.cuda_triton.model import cache, masks  # noqa: E402
from autoresearch.backends.cuda_triton.model.decoding import cache_argument  # noqa: E402
from autoresearch.backends.cuda_triton.model.patterns import nodes  # noqa: E402

from .graph_rig import Everything, rewritten  # noqa: E402

pytestmark = pytest.mark.triton

SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2}
GEMMA = {"num_key_value_heads": 1, "head_dim": 32, "query_pre_attn_scalar": 48, "sliding_window": 4}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
OWN = {
    "llama": GROUPED | {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 32},
    "mistral": GROUPED | {"sliding_window": 4},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "cohere": GROUPED,
    "gemma": GROUPED | {"head_dim": 32},
    "gemma2": GEMMA | {"attn_implementation": "eager"},  # For its cap on the scores.
    "gemma3_text": GEMMA,
}

QKV, STEP, RESIDUAL = "fused_qkv rms", "attention_step", "fused_linear residual"
SWIGLU = [RESIDUAL, "fused_linear rms silu gate", RESIDUAL, "fused_linear rms"]
GEGLU = "fused_linear rms_offset gelu_tanh gate"
POST_NORMED = ["fused_linear", GEGLU, "fused_linear", "fused_linear rms_offset"]
STEPS = {
    "llama": [QKV, STEP, *SWIGLU],
    "gpt2": [
        "fused_linear layer bias plain",
        f"{STEP} none",
        "fused_linear bias residual plain",
        "fused_linear layer bias gelu_tanh plain",
        "fused_linear bias residual plain",
        "fused_linear layer",
    ],
    "gemma3_text": [f"{QKV}_offset", f"{STEP} rms_offset", *POST_NORMED],
    "qwen3": [QKV, f"{STEP} rms", *SWIGLU],
    "phi3": ["fused_linear rms", STEP, *SWIGLU],
    "qwen2": [f"{QKV} bias", STEP, *SWIGLU],
    "mistral": [QKV, STEP, *SWIGLU],
    "mixtral": [QKV, STEP, RESIDUAL, "fused_linear", "fused_linear rms"],
    "gemma": [f"{QKV}_offset", STEP, RESIDUAL, GEGLU, RESIDUAL, "fused_linear rms_offset"],
    "gemma2": [f"{QKV}_offset", *POST_NORMED],
    "cohere": [
        *["fused_qkv", f"{STEP} interleaved", "fused_linear silu gate"],
        *[RESIDUAL, RESIDUAL, "fused_linear"],
    ],
    "gpt_neox": [
        *["fused_linear layer bias", f"{STEP} none", "fused_linear bias"],
        *["fused_linear layer bias gelu", "fused_linear bias residual", "fused_linear layer"],
    ],
    "phi": [
        *["fused_qkv bias", f"{STEP} none", "fused_linear bias gelu_tanh"],
        *["fused_linear bias", "fused_linear bias residual", "fused_linear layer bias"],
    ],
}

LINEAR, BIASED = "gemm linear", "gemm linear bias"
MLP = ["add_rmsnorm", "swiglu_mlp", "add_rmsnorm"]
PROMPTS = {
    "bert": [*[BIASED] * 6, "fused_linear bias"],
    "llama": [*[LINEAR] * 4, *MLP],
    "gpt2": ["gemm bias"] * 4,
    "phi3": [LINEAR, "attention", LINEAR, *MLP],  # Joining its heads' parts makes them contiguous.
    "qwen2": [*[BIASED] * 3, LINEAR, *MLP],
    "qwen3": [*[LINEAR] * 4, *MLP],
    "mistral": [*[LINEAR] * 4, *MLP],
    "gemma3_text": [LINEAR] * 7,
    "gpt_neox": [BIASED, "attention", *[BIASED] * 3],
}


def cases(table, quick):
    slow = [pytest.param(kind, marks=pytest.mark.slow) for kind in list(table)[quick:]]
    return [*list(table)[:quick], *slow]


def build(kind, auto=transformers.AutoModelForCausalLM, dtype=torch.float32, **changes):
    """With norms and biases away from their neutral values, which would hide mistakes."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | OWN.get(kind, {}) | changes)
    model = auto.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * (0.3 if parameter.dim() == 1 else 0.1))
    return model


def decoding(model, batch):
    """A step, and its arguments: the tokens, their position, and the caches."""
    position, tokens = torch.tensor([6]), torch.randint(3, 96, (batch, 7))
    name, prompt = cache_argument(model), cache.collecting()
    model(tokens[:, :6], **{name: prompt})
    held = cache.static(cache.states(prompt), 24, position)
    for layer, states in zip(cache.states(held), cache.states(prompt), strict=True):
        for whole, start in zip(layer, states, strict=True):
            whole[:, :, :6] = start

    def step(tokens, position, states):
        for layer, (keys, values) in zip(held.layers, states, strict=True):
            layer.keys, layer.values, layer.position = keys, values, position
        return model(tokens, position_ids=position[None], **{name: held}).logits

    return step, tokens[:, 6:], position, cache.states(held)


@pytest.mark.parametrize("kind", cases(STEPS, 3))
def test_a_decode_step_is_fused(kind):
    backend = rewritten(*decoding(build(kind), batch=2))
    assert backend.served == STEPS[kind]
    assert backend.calls == len(STEPS[kind])


@pytest.mark.parametrize("kind", cases(PROMPTS, 1))
def test_a_prompt_takes_the_unfused_tasks(kind):
    model = build(kind, transformers.AutoModel)
    with masks.only_where_needed():
        backend = rewritten(lambda ids: model(ids)[0], torch.randint(3, 96, (2, 20)))
    assert backend.served == PROMPTS[kind]
    assert backend.calls == len(PROMPTS[kind])


@pytest.mark.slow
def test_an_encoder_with_a_decoder():
    model, ids = (
        build("t5", transformers.AutoModel, d_ff=96, d_kv=16),
        torch.randint(3, 96, (2, 20)),
    )
    backend = rewritten(lambda ids: model(ids, None, ids[:, :5], use_cache=False)[0], ids)
    assert {LINEAR, "add_rmsnorm", QKV, "fused_linear rms relu"} <= set(backend.served)
    assert not any("attention" in each for each in backend.found)  # Its scores have a bias.


@pytest.mark.slow
def test_a_vision_transformer():
    model = build("vit", transformers.AutoModel, image_size=32, patch_size=8)
    with masks.only_where_needed():
        backend = rewritten(lambda images: model(images)[0], torch.randn(2, 3, 32, 32))
    assert backend.found.count(BIASED) == 6
    assert "attention False" in backend.found


def test_parameters_are_kept_and_nothing_runs_between_the_launches():
    model = build("qwen3", dtype=torch.bfloat16, num_hidden_layers=2, rms_norm_eps=3e-4)
    backend = rewritten(*decoding(model, batch=1), tolerance=0.1)
    step = backend.sites[1]
    assert step.workload.sizes == {"batch": 1, "heads": 4, "kv_heads": 2, "seq": 24, "head_dim": 32}
    assert [each for each in step.inputs if isinstance(each, float)] == [32**-0.5, 3e-4]
    graph = list(backend.graphs[0].nodes)
    ours = [node for node in graph if str(node.target).startswith("autoresearch.")]
    assert len(ours) == 2 * 5 + 1
    for node in graph[graph.index(ours[0]) : graph.index(ours[-1])]:
        if node not in ours and nodes.is_tensor(node):
            assert nodes.storages(node) <= nodes.storages(nodes.first(node)), node


def test_a_model_on_the_meta_device_has_the_same_sites_at_its_real_sizes():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
    with torch.device("meta"):
        model = build("llama", num_attention_heads=32, num_key_value_heads=8, **sizes)
        backend = Everything(keep=lambda workload: False)
        step, *inputs = decoding(model, batch=1)
    torch._dynamo.reset()
    torch.compile(step, backend=backend, fullgraph=True)(*inputs)
    assert backend.found == STEPS["llama"]
    assert backend.workloads[-1].sizes == {"m": 1, "n": 128256, "k": 2048}


@pytest.mark.slow
def test_transformers_own_static_cache_is_recognised():
    model, tokens = build("llama"), torch.randint(3, 96, (1, 7))
    held = {cache_argument(model): transformers.StaticCache(model.config, max_cache_len=24)}
    model(tokens[:, :5], **held)
    torch._dynamo.reset()
    compiled = torch.compile(model, backend=(backend := Everything()), fullgraph=True)
    found = [compiled(tokens[:, at : at + 1], **held).logits for at in (5, 6)]
    torch.testing.assert_close(torch.cat(found, 1), model(tokens).logits[:, 5:])
    assert backend.found == STEPS["llama"]


@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_one_graph_serves_every_length_and_falls_back_outside_a_range(kind):
    model = build(kind, transformers.AutoModel)
    backend = Everything(serves=lambda workload: 31 not in workload.sizes.values())
    torch._dynamo.reset()
    compiled = torch.compile(lambda ids: model(ids)[0], backend=backend, fullgraph=True)
    calls = []
    for length in (20, 9, 31, 50):
        ids = torch.randint(3, 96, (1, length))
        torch._dynamo.mark_dynamic(ids, 1)
        with masks.only_where_needed():
            torch.testing.assert_close(compiled(ids), model(ids)[0], atol=1e-4, rtol=1e-4)
        calls.append(backend.calls - sum(calls))
    assert len(backend.graphs) == 1
    assert [each for each in backend.served if each != "attention"] == PROMPTS[kind]
    served = len(backend.served)
    assert calls == [served, served, 0, served]


def launches(function, *inputs, **keywords):
    """Those in Inductor's code, which must give the right results, and that code."""
    from torch._inductor.utils import run_and_get_code

    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):  # Probing for them takes long.
        _, (code,) = run_and_get_code(rewritten, function, *inputs, inductor=True, **keywords)
    body = re.sub(r"#.*|assert_.*", "", code[code.index("def call(") :])
    return re.findall(r"(torch\.ops\.\w+|cpp_fused|extern_kernels)[\w.]*\(", body), body


@pytest.mark.slow
def test_inductor_adds_no_launch_to_a_layer_and_copies_no_cache():
    made, body = launches(*decoding(build("llama", num_hidden_layers=3), batch=2))
    ours = [place for place, launch in enumerate(made) if launch == "torch.ops.autoresearch"]
    assert len(ours) == 3 * 5 + 1
    assert ours[-1] == len(made) - 1
    assert ours[1:] == list(range(ours[1], ours[-1] + 1))  # The mask is made for the first step.
    assert "(2, 2, 24, 16)" not in "".join(re.findall(r"empty_strided.*", body))


@pytest.mark.slow
@pytest.mark.parametrize(("task", "calls", "saved"), [("gemm", 8, 0), ("swiglu_mlp", 2, 2 * 3)])
def test_one_tasks_kernels_cost_a_prompt_no_launch(task, calls, saved):
    model = build("llama", transformers.AutoModel, num_hidden_layers=2)
    arguments = lambda ids: model(ids)[0], torch.randint(3, 96, (1, 20))
    with masks.only_where_needed():
        plain, _ = launches(*arguments, keep=lambda workload: False)
        made, _ = launches(*arguments, keep=lambda workload: workload.name == task)
    assert made.count("torch.ops.autoresearch") == calls
    assert len(made) <= len(plain) - saved
