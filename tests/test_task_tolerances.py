"""Each task's tolerance and inputs, through the real comparator: honest arithmetic passes on every
distribution, and each kind of bug fails on the one that is there to show it."""

import numpy as np
import pytest

from autoresearch.cli import config
from autoresearch.dtypes import DTYPES
from autoresearch.judge.comparator import Errors, Target
from autoresearch.judge.values import DISTRIBUTIONS

from . import task_models
from .task_models import drawn, widened

HALVES = ("float16", "bfloat16")
EACH_STEP = ["", "rounds each step"]
GATED = {"norm": "rms", "gate": True, "activation": "silu"}
BIASED = {"norm": "layer", "bias": True}
HONEST = [
    ("layernorm", {}, [*EACH_STEP, "one shifted pass"]),
    ("add_rmsnorm", {}, EACH_STEP),
    ("reduce", {}, [""]),
    ("reduce", {"op": "max"}, [""]),
    ("swiglu", {}, EACH_STEP),
    ("swiglu_mlp", {}, EACH_STEP),
    ("cross_entropy", {}, EACH_STEP),
    ("rope", {}, EACH_STEP),
    ("rope", {"interleaved": True}, EACH_STEP),
    ("attention", {}, ["", "scales q first"]),
    ("attention", {"causal": False}, ["", "scales q first"]),
    ("decode_attention", {}, ["", "scales q first"]),
    ("fused_linear", {"residual": True}, EACH_STEP),
    ("fused_linear", GATED, EACH_STEP),
    ("fused_linear", GATED | {"norm": "rms_offset", "activation": "gelu_tanh"}, EACH_STEP),
    ("fused_linear", BIASED | {"activation": "gelu", "layout": "plain"}, EACH_STEP),
    ("fused_linear", BIASED | {"activation": "relu", "gate": True, "residual": True}, EACH_STEP),
    ("fused_qkv", {"norm": "rms", "bias": True}, EACH_STEP),
    ("fused_quant_linear", GATED, EACH_STEP),
    ("fused_quant_linear", BIASED | {"format": "affine8", "residual": True}, EACH_STEP),
    ("attention_step", {}, [*EACH_STEP, "scales q first"]),
    ("attention_step", {"rope": "interleaved", "norm": "rms"}, [*EACH_STEP, "scales q first"]),
    ("attention_step", {"rope": "none", "norm": "rms_offset"}, EACH_STEP),
]
MANY_ROWS = {"rows": 1024, "cols": 1000}
LONG = {"batch": 1, "heads": 2, "kv_heads": 1, "seq": 700, "head_dim": 64}
CACHE = {"batch": 2, "heads": 8, "kv_heads": 1, "seq": 8192, "head_dim": 32}
# A task, what differs from its first awkward size, a bug, and the distribution that shows it.
WRONG = [
    ("layernorm", {}, "no eps", "small"),
    ("layernorm", {}, "no bias", "normal"),
    ("layernorm", {}, "no mean", "negative"),
    ("layernorm", {}, "one pass", "shifted"),
    ("layernorm", {"rows": 5, "cols": 7}, "unbiased", "normal"),
    ("add_rmsnorm", {}, "no eps", "small"),
    ("add_rmsnorm", {}, "norm of x alone", "normal"),
    ("add_rmsnorm", {}, "returns x", "normal"),
    ("reduce", {"cols": 50257}, "drops the last", "peaked"),
    ("reduce", {"cols": 50257, "op": "max"}, "drops the last", "peaked"),
    ("reduce", {"op": "max"}, "starts at 0", "negative"),
    ("reduce", {"op": "max"}, "starts at -1e4", "negative"),
    ("swiglu", {}, "exp over exp", "large"),
    ("swiglu", {}, "gelu", "normal"),
    ("swiglu", {}, "swapped", "normal"),
    ("swiglu_mlp", {}, "exp over exp", "large"),
    ("swiglu_mlp", {}, "gelu", "normal"),
    ("swiglu_mlp", {}, "swapped", "normal"),
    ("swiglu_mlp", {"hidden": 1100}, "drops the last", "normal"),
    ("cross_entropy", {}, "no max", "large"),
    ("cross_entropy", {}, "no max", "negative"),
    ("cross_entropy", {}, "max of the first tile", "masked"),
    ("cross_entropy", MANY_ROWS, "drops the last", "confident"),
    ("cross_entropy", {"cols": 8000, "rows": 256}, "drops a tile", "confident"),
    ("cross_entropy", MANY_ROWS, "drops the last row", "mostly ignored"),
    ("cross_entropy", MANY_ROWS, "one more", "mostly ignored"),
    ("cross_entropy", {}, "divides by rows", "mostly ignored"),
    ("cross_entropy", {}, "ignores nothing", "mostly ignored"),
    ("rope", {}, "other pairing", "normal"),
    ("rope", {"interleaved": True}, "other pairing", "normal"),
    ("rope", {}, "turns backwards", "normal"),
    ("attention", {}, "no max", "large"),
    ("attention", {}, "starts at 0", "negative"),
    ("attention", {}, "no rescaling", "normal"),
    ("attention", {}, "wrong kv head", "normal"),
    ("attention", {}, "wrong scale", "normal"),
    ("attention", {}, "2% off", "small"),
    ("attention", {}, "other mask", "normal"),
    ("attention", {"causal": False}, "other mask", "normal"),
    ("attention", LONG, "sees one more", "peaked"),
    ("attention", LONG, "sees one less", "peaked"),
    ("decode_attention", {}, "no max", "large"),
    ("decode_attention", {}, "starts at 0", "negative"),
    ("decode_attention", {}, "no max", "full, large"),
    ("decode_attention", {}, "starts at 0", "full, negative"),
    ("decode_attention", {}, "wrong kv head", "normal"),
    ("decode_attention", {}, "ignores lengths", "short"),
    ("decode_attention", {}, "the first length", "small"),
    ("decode_attention", CACHE, "sees one more", "small"),
    ("decode_attention", CACHE, "sees one less", "peaked"),
    ("fused_linear", GATED, "no norm", "normal"),
    ("fused_linear", GATED, "no eps", "small"),
    ("fused_linear", GATED, "swapped", "normal"),
    ("fused_linear", GATED, "gelu", "normal"),
    ("fused_linear", GATED | {"n": 2000}, "exp over exp", "large"),
    ("fused_linear", GATED | {"bias": True}, "no bias_up", "normal"),
    ("fused_linear", {"norm": "rms_offset"}, "no offset", "normal"),
    ("fused_linear", BIASED, "no mean", "negative"),
    ("fused_linear", BIASED, "one pass", "shifted"),
    ("fused_linear", {"k": 2048}, "drops the last", "normal"),
    ("fused_linear", {"residual": True}, "no residual", "normal"),
    ("fused_linear", {"residual": True, "activation": "relu"}, "adds the residual first", "normal"),
    *(
        ("fused_quant_linear", GATED | {"residual": True}, bug, "normal")
        for bug in ("high first", "no offsets", "one set of scales", "swapped", "no residual")
    ),
    ("fused_quant_linear", GATED, "no eps", "small"),
    ("fused_quant_linear", {"k": 2048}, "drops the last", "normal"),
    ("fused_qkv", {}, "swapped", "normal"),
    ("fused_qkv", BIASED, "no bias_k", "normal"),
    ("fused_qkv", {"norm": "rms"}, "no eps", "small"),
    *(
        ("attention_step", {}, bug, "normal")
        for bug in (
            *("writes no key", "writes no value", "writes the raw key", "writes one place early"),
            *("writes twice", "reads before it writes", "wrong kv head", "no rescaling"),
            *("other pairing", "turns backwards", "half of the angles", "the first row's angles"),
        )
    ),
    *(
        ("attention_step", {}, bug, "scattered")
        for bug in (
            *("no mask", "the first mask", "mask as a length"),
            *("stops at the position", "always sees itself"),
        )
    ),
    ("attention_step", CACHE, "reads before it writes", "peaked"),
    ("attention_step", {"rope": "interleaved"}, "other pairing", "normal"),
    ("attention_step", {}, "usual scale", "normal"),
    ("attention_step", {}, "no max", "full, large"),
    ("attention_step", {"norm": "rms"}, "one norm weight", "normal"),
    ("attention_step", {"norm": "rms"}, "no eps", "small"),
    ("attention_step", {"norm": "rms_offset"}, "no offset", "normal"),
]
TOO_FEW_BITS = [
    (HALVES, "reduce", {}, "16-bit sums", "normal"),
    (HALVES, "layernorm", {"rows": 2, "cols": 50257}, "16-bit sums", "normal"),
    (HALVES, "cross_entropy", {}, "16-bit logsumexp", "confident"),
    (HALVES, "swiglu_mlp", {"m": 17, "dim": 19, "hidden": 16411}, "16-bit sums", "normal"),
    (HALVES, "decode_attention", CACHE | {"seq": 40009, "batch": 1}, "16-bit sums", "normal"),
    (["float16"], "add_rmsnorm", {}, "16-bit squares", "large"),
    (["float32"], "swiglu_mlp", {}, "tf32", "normal"),
    (["float32"], "attention", {}, "tf32", "normal"),
    (HALVES, "fused_linear", {"k": 16424}, "16-bit sums", "normal"),
    (HALVES, "fused_quant_linear", {"k": 16448}, "16-bit sums", "normal"),
    (["float16"], "fused_linear", GATED, "16-bit squares", "large"),
    (["float32"], "fused_linear", {}, "tf32", "normal"),
    (["float32"], "fused_linear", {"activation": "gelu"}, "other gelu", "normal"),
]


def workload_of(task, dtype, settings):
    usual = config.default_task(task, "cuda_triton", dtype=dtype)
    return type(usual)(dtype=dtype, **usual.awkward_sizes()[0] | settings)


def complaints(workload, distribution, switch_sets, seed=0):
    """What the comparator says of the model under each of `switch_sets`; nothing if it passes."""
    values, inputs = drawn(workload, distribution, seed)
    expected = workload.reference(values.xp, *widened(inputs, np.float64))
    targets = [Target.of(values.xp, each, workload.dtype) for each in expected]

    def low(x):
        return np.asarray(x).astype(inputs[0].dtype).astype(np.float32)

    for switch in switch_sets:
        model = getattr(task_models, workload.name)
        result = model(workload, low, {switch}, *widened(inputs, np.float32))
        for got, target in zip(result if type(result) is tuple else [result], targets, strict=True):
            errors = Errors()
            errors.add(values.xp, low(got), target)
            if not errors.within():
                complaint = errors.complaint(got.shape, None)
                yield f"{workload.label}, {distribution}, {switch}: {complaint}"


@pytest.mark.parametrize(
    "sizes",
    [slice(2), pytest.param(slice(2, None), marks=pytest.mark.slow)],
    ids=["small", "large"],
)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("task", "options", "liberties"), HONEST, ids=str)
def test_honest_arithmetic_passes(task, options, liberties, dtype, sizes):
    first = workload_of(task, dtype, options)
    for workload in map(first.resized, first.awkward_sizes()[sizes]):
        for distribution in DISTRIBUTIONS + workload.own_distributions:
            assert not list(complaints(workload, distribution, liberties))


@pytest.mark.parametrize(
    ("dtypes", "task", "settings", "bug", "distribution"),
    [(list(DTYPES), *row) for row in WRONG] + TOO_FEW_BITS,
    ids=str,
)
def test_a_bug_fails(dtypes, task, settings, bug, distribution):
    for dtype in dtypes:
        found = list(complaints(workload_of(task, dtype, settings), distribution, ["", bug]))
        assert found, dtype
        assert all(bug in complaint for complaint in found), found


@pytest.mark.parametrize("kind", ["peaked", "large", "negative"])
def test_the_timed_lengths_also_meet_hard_values(kind):
    workload = workload_of("decode_attention", "float32", CACHE)
    distribution = f"full, {kind}"
    assert distribution in workload.own_distributions
    _, (*_, lengths) = drawn(workload, distribution, 0)
    assert set(lengths) == {workload.seq}
