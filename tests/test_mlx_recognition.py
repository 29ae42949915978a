"""What is replaced in an MLX model, and what is left alone. Baselines play the kernels."""

import collections
import copy
from pathlib import Path

import pytest

from autoresearch.backends.metal_mlx.backend import MetalMlx
from autoresearch.model.scenario import DECODE, FORWARD, PREFILL, Scenario

from .mlx_models import ARCHITECTURES, assert_close, configured, logits_of, tiny

# isort: split
import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import cache as caches
from mlx_lm.tuner.lora import LoRALinear

from autoresearch.backends.metal_mlx.model.launcher import Launcher
from autoresearch.backends.metal_mlx.model.patch import twin_of
from autoresearch.backends.metal_mlx.model.precision import widened
from autoresearch.backends.metal_mlx.model.recognition import Linear, Mlp, Norm, recognise
from autoresearch.backends.metal_mlx.model.witness import Witness

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("uncompiled")]

ATTENDS, HEAD = "decode_attention", "fused_linear rms"
ADDS = ["fused_linear residual"] * 2
SWIGLU = ["fused_linear rms silu gate", *ADDS]
SANDWICH = ["fused_qkv rms_offset", "fused_linear rms_offset gelu_tanh gate", *["fused_linear"] * 2]
# One layer's launches in a step of decoding, and then the head's.
STEPS = {
    "llama": (["fused_qkv rms", ATTENDS, *SWIGLU], HEAD),
    "qwen2": (["fused_qkv rms bias", ATTENDS, *SWIGLU], HEAD),
    "qwen3": (["fused_qkv rms", "rmsnorm", "rmsnorm", ATTENDS, *SWIGLU], HEAD),
    "gemma": (
        ["fused_qkv rms_offset", ATTENDS, "fused_linear rms_offset gelu gate", *ADDS],
        "fused_linear rms_offset",
    ),
    # Gemma 2 caps its scores, and Gemma 3 has a scale of its own.
    "gemma2": ([*SANDWICH, *["rmsnorm"] * 2], "fused_linear rms_offset"),
    "gemma3_text": ([*SANDWICH, *["rmsnorm"] * 4], "fused_linear rms_offset"),
    "phi3": (["fused_linear rms", ATTENDS, "fused_linear rms", *ADDS], HEAD),
    "gpt2": (
        ["fused_linear layer bias", ATTENDS, "fused_linear layer bias gelu_tanh"]
        + ["fused_linear bias residual"] * 2,
        "fused_linear layer",
    ),
}


def kind_of(workload):
    parts = (name if value is True else value for name, value in workload.changed_options.items())
    return " ".join([workload.name, *map(str, parts)])


class Played:
    """A twin that is offered every kernel, and the kinds of those whose results were needed."""

    def __init__(self, model, phases=(PREFILL, DECODE)):
        framework = Launcher(MetalMlx(), MetalMlx().gpu()).framework
        self._calls = []

        def find(workload, *_):
            def run(*inputs):
                self._calls.append((kind_of(workload), Witness()))
                return self._calls[-1][1].on(framework(workload)(*inputs))

            return run

        self.twin = twin_of(model, recognise(model), find, phases)

    def ran(self):
        calls, self._calls = self._calls, []
        return [kind for kind, witness in calls if witness.is_needed(set())]


def survey_of(folder, **settings):
    scenario = Scenario(str(folder), random_weights=True, **settings)
    return MetalMlx().models().adapter(scenario).survey(Path("unused"))


@pytest.mark.parametrize("kind", STEPS)
def test_a_decode_step_is_cut_into_fused_tasks(tmp_path, kind):
    _, decode = survey_of(configured(tmp_path, kind), prompt=12).phases
    found = collections.Counter()
    for site in decode.sites:
        found[kind_of(site.workload)] += site.calls
    layer, head = STEPS[kind]
    assert found == collections.Counter([*layer, *layer, head])


def test_the_plan_has_the_models_own_sizes_and_reads_no_weight(tmp_path):
    sizes = {"hidden_size": 16384, "intermediate_size": 1 << 22, "num_attention_heads": 128}
    folder = configured(tmp_path, "llama", 4, dtype="bfloat16", **sizes)
    survey = survey_of(folder, batch=2, prompt=300)
    prefill, decode = ({s.workload.label: s.calls for s in p.sites} for p in survey.phases)
    stored = "format=affine4 group_size=32 bfloat16"
    assert decode == {
        "decode_attention batch=2 heads=128 kv_heads=2 seq=512 head_dim=128 bfloat16": 2,
        **{
            f"fused_quant_linear m=2 {shape} format=affine4 {parts} group_size=32 bfloat16": calls
            for shape, parts, calls in [
                ("n=16384 k=16384", "norm=rms", 2),
                ("n=256 k=16384", "norm=rms", 4),
                ("n=16384 k=16384", "residual=true", 2),
                ("n=4194304 k=16384", "norm=rms activation=silu gate=true", 2),
                ("n=16384 k=4194304", "residual=true", 2),
                ("n=160 k=16384", "norm=rms", 1),
            ]
        },
    }
    # Filling the cache needs neither the last layer's MLP nor the head.
    stored = stored.replace(" ", " strict=true ", 1)
    assert prefill[f"quant_matmul m=600 n=4194304 k=16384 {stored}"] == 2
    assert not survey.measured
    assert {"mx.fast.rope", "writes into arrays"} <= {each.what for each in survey.phases[1].rest}
    assert "too large to run here: its weights take 258 GB" in survey.too_large


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_twin_computes_what_the_model_does(tmp_path, kind, bits):
    model = tiny(tmp_path, kind, bits, dtype="float32")
    played = Played(model)
    assert_close(logits_of(played.twin), logits_of(model), 1e-5)
    products = {"quant_matmul", "fused_quant_linear"} if bits else {"gemm", "fused_linear"}
    assert products <= {each.split()[0] for each in played.ran()}


def padded(_):
    return caches.BatchKVCache([0, 3])


@pytest.mark.parametrize(
    "cache",
    [lambda _: caches.RotatingKVCache(8), lambda _: caches.QuantizedKVCache(32, 8), padded],
    ids=["rotating", "quantised", "padded"],
)
def test_other_caches_keep_their_own_attention(tmp_path, cache):
    model = tiny(tmp_path, "qwen3", dtype="float32")
    played = Played(model)
    assert_close(*(logits_of(each, 2, cache) for each in (played.twin, model)), 1e-3)
    kinds = played.ran()
    assert ("fused_qkv rms" in kinds, ATTENDS in kinds) == (True, False)


class Custom(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, value in members.items():
            setattr(self, name, value)
        self.eval()

    def __call__(self, *inputs):
        return self.function(self, *inputs)


def random(*shape):
    return mx.random.normal(shape)


def with_layers(function):
    layers = {name: nn.Linear(32, 32, bias=False) for name in "abc"}
    return Custom(function, **layers)


def counting(module, x):
    module._calls += 1
    return module.a(nn.silu(module.c(x)) * module.b(x))


def keeping(module, x):
    module.last = x @ module.w.T
    return module.last


def operation_of(module):
    return next((each.operation for each in recognise(module) if each.module is module), None)


def test_names_do_not_count():
    norm = operation_of(Custom(lambda m, x: mx.fast.rms_norm(x, m.g + 1, 0.25), g=random(32)))
    assert norm == Norm("rms_offset", 32, mx.float32, ("g",), 0.25)
    parts = {"weight": random(8), "bias": random(8, 32)}
    linear = operation_of(Custom(lambda m, x: m.weight + x @ m.bias.T, **parts))
    assert (type(linear), linear.weights, linear.biases) == (Linear, ("bias",), ("weight",))
    mlp = operation_of(with_layers(lambda m, x: m.a(m.b(x) * (mx.sigmoid(h := m.c(x)) * h))))
    assert (type(mlp), mlp.activation, list(mlp.layers)) == (Mlp, "silu", [("c",), ("b",), ("a",)])


class Linear_(nn.Linear):
    def __call__(self, x):
        return super().__call__(x) * 2


def counter():
    module = with_layers(counting)
    module._calls = mx.array(0)
    return module


LOOKALIKES = {
    "a subclass that scales": lambda: Linear_(32, 8),
    "the other layout": lambda: Custom(lambda m, x: x @ m.w, w=random(32, 32)),
    "rounded inputs": lambda: Custom(lambda m, x: x.astype(mx.float16) @ m.w.T, w=random(8, 32)),
    "another path for long inputs": lambda: Custom(
        lambda m, x: (x if x.shape[1] < 4096 else x / 2) @ m.w.T, w=random(8, 32)
    ),
    "a branch on values": lambda: Custom(
        lambda m, x: x @ m.w.T if x.max() < 9 else x, w=random(32, 32)
    ),
    "a result that is kept": lambda: Custom(keeping, w=random(8, 32)),
    "a count of calls": counter,
    "two results": lambda: Custom(lambda m, x: (x @ m.w.T, x), w=random(8, 32)),
    "another offset": lambda: Custom(lambda m, x: mx.fast.rms_norm(x, 2 + m.w, 0.1), w=random(32)),
    "a norm of groups": lambda: nn.GroupNorm(4, 32),
    "a clipped gate": lambda: with_layers(
        lambda m, x: m.a(nn.silu(mx.minimum(m.b(x), 7)) * m.c(x))
    ),
    "another activation": lambda: with_layers(lambda m, x: m.a(nn.mish(m.b(x)) * m.c(x))),
    "3 bits": lambda: nn.QuantizedLinear(64, 8, bits=3),
    "mxfp4": lambda: nn.QuantizedLinear(64, 8, bias=False, mode="mxfp4"),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_is_left_alone(name):
    module = LOOKALIKES[name]()
    before = set(module)
    assert operation_of(module) is None
    assert (set(module), module.get("_calls", 0)) == (before, 0)


def changes_the_input(m, x):
    x = x + 0
    h = m.norm(x)
    x += 1
    return x + m.a(h)


def changes_the_norm(m, x):
    h = m.norm(x)
    h[..., 0] = 5
    return m.a(h)


def changes_the_product(m, x):
    y = m.a(x)
    y *= 3
    return x + y


@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        (changes_the_input, {"fused_linear rms bias residual"}),
        (changes_the_norm, {"rmsnorm", "fused_linear bias"}),
        (changes_the_product, {"fused_linear bias"}),
        (lambda m, x: m.a(m.norm(x) * 2) + x[0, 0], {"rmsnorm", "fused_linear bias"}),
        (lambda m, x: 1 + m.a(x), {"fused_linear bias"}),
        (lambda m, x: m.a(x.astype(mx.float16)), set()),
        (lambda m, x: m.a(x=x), set()),
    ],
)
def test_fusing_is_right_whatever_the_model_does_between(function, kinds):
    model, x = Custom(function, norm=nn.RMSNorm(32), a=nn.Linear(32, 32)), random(2, 1, 32)
    played = Played(model, [FORWARD])
    assert_close(played.twin(x), model(x), 1e-5)
    assert set(played.ran()) == kinds


SCALE = 0.25


class Attends(nn.Module):
    def __call__(self, q):
        return mx.fast.scaled_dot_product_attention(q, q, q, scale=SCALE)


def test_attention_follows_its_modules_globals(monkeypatch):
    model, q = Attends().eval(), random(1, 2, 5, 16)
    played = Played(model, [FORWARD])
    for scale, kinds in ((0.25, ["attention False"]), (0.5, [])):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert_close(played.twin(q), model(q), 1e-5)
        assert played.ran() == kinds


def test_a_twin_follows_its_own_changes_and_the_model_has_none(tmp_path):
    model = tiny(tmp_path, "llama", dtype="float32")
    model.uncopyable = (each for each in "a")
    before, played = logits_of(model), Played(model)
    del model.uncopyable, played.twin.uncopyable
    logits_of(played.twin)
    changed = copy.deepcopy(model)
    for each in (played.twin, changed):
        mx.random.seed(1)
        first, second = each.layers
        first.mlp.up_proj = LoRALinear.from_base(first.mlp.up_proj)
        first.mlp.up_proj.lora_b += 0.01
        first.self_attn.k_proj = first.self_attn.k_proj.to_quantized(32, 4)
        second.self_attn.v_proj.weight *= 2
        each.eval()
    assert_close(logits_of(played.twin), logits_of(changed), 1e-5)
    assert mx.array_equal(logits_of(model), before)
    assert not mx.allclose(logits_of(changed), before, atol=1e-2)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: mx.quantized_matmul(x, m.w, m.s, m.b, True, 32, 8),
        lambda m, x: mx.quantized_matmul(x, m.w, m.s, m.b, False, 32, 8, "affine"),
        lambda m, x: mx.gather_qmm(
            x, m.w[None], scales=m.s[None], biases=m.b[None], group_size=32, bits=8
        ),
    ],
)
def test_the_reference_takes_a_quantised_product_however_it_is_called(function):
    w, s, b = mx.quantize(random(64, 64), 32, 8)
    model, x = Custom(function, w=w, s=s, b=b), random(2, 64)
    wanted = model(x)
    with widened(model) as call:
        found = call(x)
        assert found.dtype == mx.float64
        assert_close(found.astype(mx.float32), wanted, 1e-5)
