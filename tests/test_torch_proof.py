"""The profile and the proof of real PyTorch models."""

import collections
import json
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from autoresearch import catalogue  # noqa: E402
from autoresearch.backends.cuda_triton.backend import CudaTriton  # noqa: E402
from autoresearch.backends.cuda_triton.model.adapter import TorchAdapter  # noqa: E402
from autoresearch.backends.cuda_triton.model.compiling import Way, inference  # noqa: E402
from autoresearch.backends.cuda_triton.model.launches import device_times  # noqa: E402
from autoresearch.backends.cuda_triton.model.loading import Source  # noqa: E402
from autoresearch.backends.cuda_triton.model.profiling import Tally  # noqa: E402
from autoresearch.errors import UsageError  # noqa: E402
from autoresearch.kernel import Kernel  # noqa: E402
from autoresearch.model.record import Check, Error, Fate, PhaseProof, Placement  # noqa: E402
from autoresearch.model.scenario import DECODE, PREFILL, Scenario  # noqa: E402
from autoresearch.proof.prove import prove  # noqa: E402
from autoresearch.search.progress import Observer  # noqa: E402
from autoresearch.trial import Peer, Speedup  # noqa: E402

from .scripted_model import InProcess  # noqa: E402
from .support import ROOT, environment  # noqa: E402
from .torch_models import ABSENT, BACKEND, HOST, LLAMA, library_kit, scenario  # noqa: E402

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def products(site):
    """The rows, outputs and inputs of each linear layer within one call."""
    v = SimpleNamespace(**site.values)
    match site.task:
        case "gemm" | "fused_linear":
            return [(v.m, v.n, v.k)] * (1 + site.values.get("gate", False))
        case "fused_qkv":
            return [(v.m, n, v.k) for n in (v.n_q, v.n_kv, v.n_kv)]
        case "swiglu_mlp":
            return [(v.m, v.hidden, v.dim)] * 2 + [(v.m, v.dim, v.hidden)]
    return []


@pytest.mark.parametrize("phase", [DECODE, pytest.param(PREFILL, marks=pytest.mark.slow)])
def test_the_shapes_that_are_found_in_a_real_model_are_its_own(tmp_path, phase):
    wanted = Scenario(SMOL, prompt=37, generate=11, phases=[phase])
    try:
        model = Source(wanted, HOST).load()
    except UsageError as error:
        if "cannot be reached" not in str(error):
            raise
        pytest.skip(str(error))
    made = collections.Counter()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(
                lambda layer, x: made.update([(x[0].shape[1], *layer.weight.shape)])
            )
    with torch.no_grad():
        model(torch.arange(1 if phase == DECODE else 37)[None], logits_to_keep=1)
    (found,) = TorchAdapter(wanted, HOST).survey(tmp_path / "trace").phases
    assert collections.Counter(p for s in found.sites for p in products(s) * s.calls) == made
    if phase == PREFILL:
        return
    assert max(each.calls for each in found.rest) < model.config.num_hidden_layers
    (attention,) = (site for site in found.sites if "attention" in site.task)
    own = model.config
    assert [attention.values[key] for key in ("heads", "kv_heads", "head_dim", "seq")] == [
        own.num_attention_heads,
        own.num_key_value_heads,
        own.head_dim,
        37 + 11,
    ]
    assert (attention.calls, attention.values["dtype"]) == (own.num_hidden_layers, "bfloat16")
    assert set(attention.names) <= dict(model.named_modules()).keys()


def test_a_planted_wrong_kernel_is_found_and_dropped(tmp_path, monkeypatch):
    wanted = scenario(tmp_path, phases=[DECODE], dtype="bfloat16")
    models = SimpleNamespace(adapter=lambda own: TorchAdapter(own, HOST), imports={}, versions={})
    monkeypatch.setattr(CudaTriton, "models", lambda _: models)
    monkeypatch.setattr("autoresearch.proof.stage.Child", InProcess)
    survey = TorchAdapter(wanted, HOST).survey(tmp_path / "trace")
    sites = {site.task: site.workload for site in survey.phases[0].sites}
    honest, planted = (
        catalogue.baselines(BACKEND, sites[task])[0] for task in ("attention_step", "fused_qkv")
    )
    swapping = "\n\nright = run\n\n\ndef run(*inputs, norm, bias):\n"
    swapping += "    q, k, v = right(*inputs, norm=norm, bias=bias)\n    return q, v, k\n"
    champions = {
        sites[task]: SimpleNamespace(exported=kernel, findings=SimpleNamespace(measurement=None))
        for task, kernel in (
            ("attention_step", honest),
            ("fused_qkv", Kernel.parse("planted", planted.source + swapping)),
        )
    }
    (proof,) = prove(BACKEND, ABSENT, wanted, survey, champions, 60, Observer()).phases
    kept, dropped = (
        next(each for each in proof.placements if each.task == task)
        for task in ("attention_step", "fused_qkv")
    )
    assert (proof.failure, kept.fate, kept.calls) == (None, Fate.KEPT, 2)
    assert (dropped.fate, "with it, the error is" in dropped.reason) == (Fate.WRONG, True)
    assert 0 < proof.checks[0].error.overall < 2 * proof.checks[0].own_error.overall


def test_attention_whose_heads_share_keys_can_be_estimated():
    q, k = (torch.empty(2, heads, 10, 16, device="meta").half() for heads in (8, 2))
    tally, counted = Tally(PREFILL), []

    def step():
        with tally.flops:
            torch.ops.aten._scaled_dot_product_flash_attention(q, k, k)
        counted.append(tally.flops.get_total_flops())

    tally.estimate(step)
    assert counted == [2 * 2 * (2 * 8 * 10 * 10 * 16)]


@pytest.mark.slow
def test_a_deep_model_is_compiled_without_its_calls_being_printed(tmp_path, monkeypatch):
    """Their text doubles several times a layer."""
    from torch._inductor.lowering import lowerings

    wanted = scenario(tmp_path, LLAMA | {"num_hidden_layers": 16}, phases=[DECODE])
    adapter, printed = TorchAdapter(wanted, HOST), []
    kit = library_kit(adapter.survey(tmp_path / "trace"))
    monkeypatch.setattr(
        "torch._inductor.ir.ExternKernel.__str__", lambda _: printed.append(1) or ""
    )
    monkeypatch.setattr("torch._inductor.graph.log.info", lambda _, *args: list(map(str, args)))
    for name in [each for each in lowerings if str(each).startswith("autoresearch.")]:
        monkeypatch.delitem(lowerings, name)  # Only the first meeting with each is logged.
    settings = {"cpp.vec_isa_ok": False, "force_disable_caches": True}  # Probing takes a minute.
    # Not by monkeypatch, whose undoing deletes the setting for later tests.
    with inference(), torch._inductor.config.patch(settings):
        adapter._bench.build(DECODE, Way.of_kit(kit, DECODE, inductor=True)).step()
    assert (sum(piece.calls for piece in kit.pieces.values()), printed) == (5 * 16 + 1, [])


def test_work_on_the_card_goes_to_the_range_that_launched_it_however_late_it_runs(tmp_path):
    def event(cat, ts, dur, name="", **args):
        return {"cat": cat, "ts": ts, "dur": dur, "name": name, "args": args}

    events = [
        {"ph": "M"},
        event("user_annotation", 0, 100, "step"),
        *(event("user_annotation", ts, 10, "product") for ts in (10, 50)),
        event("user_annotation", 30, 10, "view"),
        event("gpu_user_annotation", 200, 900, "product"),
        event("cuda_driver", 55, 1, correlation=2),
        event("cuda_runtime", 12, 1, correlation=1),
        event("cuda_runtime", 70, 1, correlation=3),
        event("cuda_runtime", 120, 1, correlation=4),
        event("kernel", 31, 5, correlation=1),
        event("kernel", 300, 7, correlation=2),
        event("gpu_memcpy", 400, 2, correlation=3),
        event("kernel", 500, 90, correlation=4),
    ]
    (trace := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    assert device_times(trace) == {"step": 14, "product": 12, "view": 0}


def test_the_benchmarks_table_reads_a_proofs_own_fields(tmp_path):
    rivals = [
        Peer(name, us, Speedup(us / 900, 1.2, 3.5)) for name, us in (("a|b", 1260), ("eager", 2700))
    ]
    check = Check(None, Error(0.01, 0.02), Error(0.012, 0.02), {})
    placements = [Placement("gemm", {}, "gemm", None, fate) for fate in (Fate.KEPT, Fate.WRONG)]
    phase = msgspec.to_builtins(PhaseProof(DECODE, 1, placements, [check], None, 900, rivals))
    use = {"prompt": 77, "calls": {"a": 5, "b": 0}, "generated": 9, "agreeing": [8, 7]}
    record = {"row": "llama", "ended": "", "device": {"name": "card"}, "phases": [phase]}
    (path := tmp_path / "r.jsonl").write_text(json.dumps(record | {"uses": [use]}))
    command = [sys.executable, ROOT / "benchmarks/model.py", "table", path]
    shown = subprocess.check_output(command, env=environment(), text=True)
    assert r"0.900 | 2.700 | 1.260 (a\|b) | 1.40× (1.20 to 3.50) | 1 of 2 | 0.01 (0.012)" in shown
    assert "| llama | 77 | 5, by 1 of 2 |  | 8 (7) of 9 |" in shown
