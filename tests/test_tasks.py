"""The tasks' references, counts and sizes, and what the engine makes of their operands."""

import copy
import math
import re
import secrets

import numpy as np
import pytest

from autoresearch import catalogue
from autoresearch.backend import Device
from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.cli import config
from autoresearch.export.best import standalone
from autoresearch.judge import cases, referee, reference
from autoresearch.judge.mailbox import Mailbox, create_mailbox, roll_into
from autoresearch.judge.values import DISTRIBUTIONS
from autoresearch.kernel import Candidate, Kernel
from autoresearch.loader import Loaded, with_mutable_inputs
from autoresearch.numpy_arrays import NumpyArrays
from autoresearch.task import Operand
from autoresearch.tasks import attention, cross_entropy, swiglu_mlp
from autoresearch.tasks.fused_linear import ACTIVATIONS, FusedLinear
from autoresearch.tasks.fused_qkv import FusedQkv
from autoresearch.tasks.fused_quant_linear import FusedQuantLinear

from . import task_models
from .task_models import drawn, widened

CARD = Device("a card", True, 80 << 30, [], {}, {})
USUAL = {name: config.default_task(name, "cuda_triton") for name in config.choices("task")}
SMALL = [
    variant.resized(task.awkward_sizes()[0])
    for task in USUAL.values()
    for variant in (task, *task.variants())
]
EVERY_PART = {"norm": "rms", "bias": True, "gate": True, "residual": True}
SMALL += [
    *(
        FusedLinear(m=3, n=7, k=45, dtype="float16", activation=a, **EVERY_PART)
        for a in ACTIVATIONS
    ),
    FusedQkv(m=3, n_q=7, n_kv=5, k=45, dtype="float16", norm="layer", bias=True),
    FusedQuantLinear(m=3, n=7, k=128, dtype="float16", format="affine8", **EVERY_PART),
]


def label(workload):
    return workload.label


def by_torch(task, *inputs):
    """The outputs by torch's own operations, which share no code with the references."""
    import torch
    import torch.nn.functional as f

    x, *rest = (torch.from_numpy(each) if type(each) is np.ndarray else each for each in inputs)
    match task.name:
        case "gemm":
            return [f.linear(x, rest[0] if task.layout == "linear" else rest[0].T)]
        case "quant_matmul":  # tests/test_quant.py holds the unpacking to the gguf package's.
            codes, scales, offsets = map(torch.from_numpy, task.unpacked(np, inputs[1]))
            return [f.linear(x, (codes * scales[..., None] + offsets[..., None]).flatten(1))]
        case "softmax":
            return [x.softmax(-1)]
        case "rmsnorm":
            return [f.rms_norm(x, [task.cols], *rest)]
        case "add_rmsnorm":
            return [f.rms_norm(x + rest[0], [task.cols], *rest[1:]), x + rest[0]]
        case "layernorm":
            return [f.layer_norm(x, [task.cols], *rest)]
        case "reduce":
            return [x.sum(-1) if task.op == "sum" else x.amax(-1)]
        case "cross_entropy":
            return [f.cross_entropy(x, *rest)]
        case "swiglu":
            return [f.silu(x) * rest[0]]
        case "swiglu_mlp":
            return [f.linear(f.silu(f.linear(x, rest[0])) * f.linear(x, rest[1]), rest[2])]
        case "rope":
            axis, pairs = (-1, (-1, 2)) if task.interleaved else (-2, (2, -1))
            turned = torch.complex(*x.unflatten(-1, pairs).unbind(axis)) * torch.complex(*rest)
            return [torch.stack([turned.real, turned.imag], axis).flatten(-2)]
        case "attention":
            return [
                f.scaled_dot_product_attention(x, *rest, is_causal=task.causal, enable_gqa=True)
            ]
        case "decode_attention":
            each = [
                f.scaled_dot_product_attention(q, k[:, :length], v[:, :length], enable_gqa=True)
                for q, k, v, length in zip(x, *rest, strict=True)
            ]
            return [torch.stack(each)]
        case "fused_quant_linear":
            dense, operands = task_models.dequantised(task, set(), *inputs)
            return by_torch(dense, *operands)
        case "fused_linear" | "fused_qkv" | "attention_step":
            framework = catalogue.baselines(CudaTriton(), task)[0]
            run = Loaded(framework, {}).bind(Candidate(framework, {}), task)
            result = with_mutable_inputs(run, task)(x, *copy.deepcopy(rest))
            return result if type(result) is tuple else [result]


@pytest.mark.triton
@pytest.mark.parametrize("workload", SMALL, ids=label)
def test_the_reference_agrees_with_torch(workload):
    for distribution in DISTRIBUTIONS + workload.own_distributions:
        values, inputs = drawn(workload, distribution)
        exact = widened(inputs, np.float64)
        outputs = zip(
            workload.reference(values.xp, *exact), by_torch(workload, *exact), strict=True
        )
        for expected, other in outputs:
            assert expected.value.shape == other.shape
            assert np.all(abs(expected.value - other.numpy()) <= 1e-9 * expected.scale + 1e-100)


@pytest.mark.parametrize("workload", SMALL, ids=label)
def test_the_referee_rules_alike_in_small_chunks(workload, tmp_path, monkeypatch):
    """Also takes each operand through the mailbox, the nudge and the roll."""
    arrays, descriptor = NumpyArrays(), create_mailbox(tmp_path)
    judge, mailbox = referee.Referee(CpuC(), descriptor), Mailbox(descriptor, arrays)
    dealt = judge.deal(workload, "normal")
    for operand in workload.array_inputs:
        before = mailbox.fetch(workload, "inputs")
        judge.nudge(operand.name)
        after = mailbox.fetch(workload, "inputs")
        assert sum(map(np.count_nonzero, map(np.not_equal, before, after))) == 1
    roll_into(workload, before, after, 12345)
    names = (operand.name for operand in workload.array_inputs)
    named = dict(zip(names, widened(before, np.float64), strict=True)) | dealt.scalars
    expected = workload.reference(arrays.xp, *(named[each.name] for each in workload.inputs))
    for module in (reference, attention, cross_entropy, swiglu_mlp):
        monkeypatch.setattr(module, "CHUNK_ELEMENTS", 1000)
    mailbox.post(workload, "outputs", [output.value for output in expected])
    assert judge.rule(0, 12345) == referee.Ruling(None, None)
    assert judge.rule(0, 12345) == referee.Ruling(None, True)
    monkeypatch.setattr(judge, "_library", lambda _: [output.value for output in expected])
    last = mailbox.open(workload, "outputs")[-1].reshape(-1)
    last[-1] += 1 + np.abs(last).max()  # In a gated product, 1 may be only a rounding.
    for repeated in (False, None):  # Repeating a wrong answer does not make it right.
        ruling = judge.rule(0, 12345)
        assert ruling.repeated == repeated
        assert re.search("off in 1 of|changed in 1 elements", ruling.complaint)


def test_packed_integers_roll_by_whole_rows():
    class Packed:
        array_inputs = (Operand("w", ("n", "k // 32 * 18"), "uint8"),)

    dealt = np.arange(5 * 18, dtype=np.uint8).reshape(5, 18)
    rolled = np.empty_like(dealt)
    roll_into(Packed(), [rolled], [dealt], 7)
    np.testing.assert_array_equal(rolled, np.roll(dealt, 7, axis=0))


@pytest.mark.parametrize("name", USUAL)
def test_every_case_is_valid_and_the_judge_can_afford_it(name):
    workload = USUAL[name]
    for _ in range(30):
        wishes = cases.wishes(workload, CARD)
        assert cases.affordable(workload, wishes, CARD) == list(
            dict.fromkeys(map(workload.resized, wishes))
        )
    assert set(workload.size_names) <= {axis for o in workload.array_inputs for axis in o.axes}


@pytest.mark.parametrize("name", ["attention", "decode_attention"])
def test_a_kernel_for_two_head_sizes_keeps_the_other_sizes_of_each_case(name, monkeypatch):
    workload = USUAL[name]

    def serves(sizes):
        return workload.valid(sizes) == sizes and sizes["head_dim"] in (64, 128)

    for draw in (lambda limit: limit - 1, lambda limit: limit // 3):
        monkeypatch.setattr(secrets, "randbelow", draw)
        wishes = cases.wishes(workload, CARD)
        found = [cases.nearest(wish, workload.sizes, serves) for wish in wishes]
        assert len(cases.affordable(workload, found, CARD)) >= len(wishes) - 1
        for wish, sizes in zip(wishes, found, strict=True):
            assert serves(sizes)
            assert sizes == wish | {"head_dim": sizes["head_dim"]}


def test_kv_heads_follow_heads_unless_given():
    assert config.default_task("attention", "cuda_triton", heads=6).kv_heads == 6
    assert config.default_task("attention", "cuda_triton", heads=6, kv_heads=2).group == 3


def test_counts_follow_the_mask_the_groups_and_each_operands_dtype():
    causal = USUAL["attention"]
    assert math.isclose(causal.flops / causal.with_option("causal", False).flops, 0.5, rel_tol=0.01)
    assert USUAL["cross_entropy"].bytes == 4096 * 32000 * 2 + 4096 * 8 + 2
    assert USUAL["decode_attention"].bytes == 2 * (8 * 8192 + 32) * 128 * 2 + 4
    assert USUAL["rope"].bytes == (2 * 2 * 32 + 1) * 2048 * 128 * 2


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "shapes", "label_type", "served"),
    [
        ("rope", [(2, 3, 5, 8), (5, 4), (5, 4)], None, True),
        ("rope", [(2, 3, 5, 8), (5, 1), (5, 1)], None, False),
        ("attention", [(1, 6, 5, 8), (1, 2, 5, 8), (1, 2, 5, 8)], None, True),
        ("attention", [(1, 6, 5, 8), (1, 4, 5, 8), (1, 4, 5, 8)], None, False),
        ("attention", [(1, 6, 5, 8), (1, 0, 5, 8), (1, 0, 5, 8)], None, False),
        ("decode_attention", [(1, 6, 1, 8), (1, 2, 5, 8), (1, 2, 5, 8), (1,)], "int32", True),
        ("decode_attention", [(1, 6, 2, 8), (1, 2, 5, 8), (1, 2, 5, 8), (1,)], "int32", False),
        ("cross_entropy", [(3, 5), (3,)], "int64", True),
        ("cross_entropy", [(3, 5), (3,)], "int32", False),
    ],
)
def test_best_py_gives_its_kernel_only_the_tasks_own_inputs(
    name, shapes, label_type, served, monkeypatch
):
    import torch

    guard = "def _accepts(array, dtype):\n    return array.dtype == dtype\n"
    monkeypatch.setattr(CudaTriton, "export_guard", lambda *_: guard)
    library = Kernel.parse("library", '"""A library"""\nimport torch\ndef run(*_): return False')
    monkeypatch.setattr(catalogue, "baselines", lambda *_: [library])
    kernel = Candidate(Kernel.parse("k.py", "def run(*_): return True"), {})
    best = standalone(kernel, USUAL[name], CudaTriton(), CARD)
    inputs = [torch.zeros(shape, dtype=torch.float16) for shape in shapes]
    inputs[-1] = inputs[-1].to(getattr(torch, label_type or "float16"))
    assert Loaded(best.kernel, {}).bind(best, USUAL[name])(*inputs) is served


@pytest.mark.triton
def test_fallbacks_serve_what_kernels_do_not():
    import torch

    def fallback(name):
        framework = catalogue.baselines(CudaTriton(), USUAL[name])[0]
        return Loaded(framework, {}).bind(Candidate(framework, {}), USUAL[name])

    loss = fallback("cross_entropy")(torch.zeros(2, 2**17).half(), torch.zeros(2).int())
    assert float(loss) == pytest.approx(17 * np.log(2), rel=1e-3)
    q, cache = torch.zeros(0, 4, 1, 8), torch.zeros(0, 2, 5, 8)
    assert fallback("decode_attention")(q, cache, cache, torch.zeros(0).int()).shape == q.shape


def test_an_odd_head_has_no_variant_that_rotates_it():
    step = USUAL["attention_step"].with_option("rope", "none").resized({"head_dim": 33})
    assert {variant.rope for variant in step.variants()} == {"none"}


def test_caches_that_a_kernel_changes_count_for_more_memory():
    """At 8 GiB of caches, one checked call of `attention_step` fills an 80 GB card."""
    sizes = {"batch": 2049, "heads": 8, "kv_heads": 8, "seq": 1024, "head_dim": 128}
    changed, read = (
        referee.memory_needed(config.default_task(name, "cuda_triton", **sizes))
        for name in ("attention_step", "decode_attention")
    )
    assert read < 80e9 < changed
