"""What the survey makes of plain PyTorch: its inputs and sizes, its flags, and its refusals."""

import dataclasses
import pickle

import msgspec
import pytest

from autoresearch.backend import blank_inputs
from autoresearch.custom import opening
from autoresearch.errors import UsageError
from autoresearch.export.best import standalone
from autoresearch.judge.guards import differences
from autoresearch.judge.referee import memory_needed
from autoresearch.judge.values import DISTRIBUTIONS, SecretValues
from autoresearch.kernel import Candidate, Kernel
from autoresearch.loader import Loaded
from autoresearch.operations import Blank

from .custom_cases import CASES, Case, function, module
from .support import ROOT

torch = pytest.importorskip("torch")
rig = pytest.importorskip("tests.custom_rig")
rehearse = pytest.importorskip("autoresearch.backends.cuda_triton.custom.rehearsal").rehearse
pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("surveying")]
slow = pytest.mark.slow
X = "r(16, 32)"
CUSTOM_OP = """
@torch.library.custom_op("mine::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2
twice.register_fake(torch.empty_like)
"""


def file(arguments, result, examples=X, before=""):
    return Case(f"{before}\n{function(arguments, f'return {result}')}", examples).source


def signature(workload):
    return f"{', '.join(map(str, workload.inputs))} -> {', '.join(map(str, workload.outputs))}"


def draws(workload, distribution):
    return workload.generate(SecretValues(rig.BACKEND.arrays(), workload.dtype, distribution))


FORMS = {
    "keywords, constants and a dict": (
        file(
            "x, *, alpha, dim",
            "{'a': x * alpha, 'b': x.argmax(dim)}",
            f"dict(dim=1, alpha=-0.5, x={X})",
        ),
        "x[x_0,x_1], alpha, dim=1 -> out0[x_0,x_1], out1[x_0] int64",
    ),
    "a module in evaluation": (
        Case("operation = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(32)).eval().half()", X).source,
        "input[input_0,input_1], layer1_weight[input_1], layer1_bias[input_1], "
        "layer1_running_mean[input_1], layer1_running_var[input_1] -> out[input_0,input_1]",
    ),
    "on the card": (
        file(
            "x",
            "x * torch.arange(x.shape[1], device='cuda') * S",
            f"{X}.cuda()",
            "S = torch.ones(1).cuda().half()",
        ),
        "x[x_0,x_1] -> out[x_0,x_1]",
    ),
    "a named tuple": (file("x", "x.max(-1)"), "x[x_0,x_1] -> out0[x_0], out1[x_0] int64"),
    "a default device": (
        file("x", "x * 2", before="torch.set_default_device('cuda')"),
        "x[x_0,x_1] -> out[x_0,x_1]",
    ),
    "compiled": (file("x", "x * 2", before="@torch.compile"), "x[x_0,x_1] -> out[x_0,x_1]"),
    "deferred annotations": (
        "from __future__ import annotations\n" + file("x: Tensor", "x * 2"),
        "x[x_0,x_1] -> out[x_0,x_1]",
    ),
    "NumPy's scalar, and a tensor with no axes": (
        file(
            "x, s, t", "x * s + t", f"{X}, 1 / np.sqrt(8), torch.tensor(2.0)", "import numpy as np"
        ),
        "x[x_0,x_1], s, t[] float32 -> out[x_0,x_1]",
    ),
    "many square inputs": (
        file("a, b, c, d", "a * b + c * d", "[r(8, 8) for _ in range(4)]"),
        "a[a_0,a_1], b[a_0,a_1], c[a_0,a_1], d[a_0,a_1] -> out[a_0,a_1]",
    ),
    "packed weights": (
        file(
            "x, q",
            "x @ (torch.stack([q & 15, q >> 4], -1).flatten(1).to(x.dtype) - 8).T",
            "r(4, 64), torch.randint(256, (16, 32), dtype=torch.uint8)",
        ),
        "x[x_0,2*q_1], q[q_0,q_1] uint8 -> out[x_0,q_0]",
    ),
    "a scatter": (
        file(
            "i, w",
            "w.new_zeros(50).index_add_(0, i, w)",
            "torch.randint(50, (999,)), torch.randn(999)",
        ),
        "i[i_0] int64, w[i_0] -> out[50]",
    ),
    "only integers": (
        file("a, b", "a * b % 7 ^ a", "torch.randint(99, (2, 64)).unbind()"),
        "a[a_0] int64, b[a_0] int64 -> out[a_0] int64",
    ),
    "tensors in a list": (
        Case(
            module("self.c = [torch.arange(32.0).half().cuda()]", "return x * self.c[0]"), X
        ).source,
        "x[x_0,32] -> out[x_0,32]",
    ),
    "tied weights": (
        Case(
            module(
                "self.e, self.o = nn.Embedding(99, 32), nn.Linear(32, 99, False); "
                "self.o.weight = self.e.weight",
                "return self.o(self.e(x))",
            ),
            "torch.randint(99, (16,))",
        ).source,
        "x[x_0] int64, e_weight[e_weight_0,e_weight_1] -> out[x_0,e_weight_0]",
    ),
    "a stride": (
        file("x", "F.avg_pool1d(x, 3, 2)", "r(4, 33)"),
        "x[x_0,x_1] -> out[x_0,(x_1-1)//2]",
    ),
    "a loop over one input's axis": (
        file("a, b", "sum(a[:, t] * b[:, t] for t in range(a.shape[1]))", "r(4, 9), r(4, 9)"),
        "a[a_0,9], b[a_0,9] -> out[a_0]",
    ),
    "an axis that is summed in three groups": (
        file("x", "x.view(len(x), 3, -1).amax(2).sum(1)", "r(4, 9)"),
        "x[x_0,x_1] -> out[x_0]",
    ),
    "a gather": (
        file("x, i", "x.gather(1, i[:, None])", f"{X}, torch.randint(32, (16,))"),
        "x[x_0,x_1], i[x_0] int64 -> out[x_0,1]",
    ),
    "a scatter along rows": (
        file("x, i, y", "x.scatter_add(1, i, y)", f"{X}, torch.randint(32, (16, 2)), r(16, 2)"),
        "x[x_0,x_1], i[x_0,2] int64, y[x_0,2] -> out[x_0,x_1]",
    ),
    "an index for each row": (
        file(
            "x, i", "x[torch.arange(len(i), device=x.device), i]", f"{X}, torch.randint(32, (16,))"
        ),
        "x[x_0,x_1], i[x_0] int64 -> out[x_0]",
    ),
    "a table as long as the input": (
        file("x, table", "x * table[: len(x)]", f"{X}, {X}"),
        "x[x_0,x_1], table[x_0,x_1] -> out[x_0,x_1]",
    ),
    "a longer table": (
        file("x, table", "x * table[: x.shape[1]]", "r(2, 12, 16), r(64, 16)"),
        "x[x_0,x_1,x_2], table[64,x_2] -> out[x_0,x_1,x_2]",
    ),
    "assignment under a mask": (
        Case(
            function("x, m", "y = x[:, :, None] * 2", "y[m] = 0", "return y"), f"{X}, {X} > 0"
        ).source,
        "x[x_0,x_1], m[x_0,x_1] bool -> out[x_0,x_1,1]",
    ),
    "a tuple for keywords, and a shape": (
        file("x, shape, *, eps", "F.rms_norm(x, shape, eps=eps)", f"{X}, torch.Size([32]), 0.1"),
        "x[x_0,32], shape=(32,), eps -> out[x_0,32]",
    ),
    "the bytes of integers": (
        file("q", "q.view(torch.uint8) & 15", "torch.randint(1 << 30, (16, 8), dtype=torch.int32)"),
        "q[q_0,q_1] int32 -> out[q_0,4*q_1] uint8",
    ),
    "beside a configuration and a main": (
        "import torch\nclass Config:\n    cap = 3\ndef capped(x):\n"
        "    return x.tanh() * Config.cap\ndef main():\n    pass\n"
        "example_inputs = torch.randn(16, 32)\n",
        "x[x_0,x_1] -> out[x_0,x_1]",
    ),
    "a cached example": (
        file("x", "x * 2", "cached(16, 32)", "import functools\ncached = functools.cache(r)"),
        "x[x_0,x_1] -> out[x_0,x_1]",
    ),
}


@pytest.mark.parametrize(
    "name", [n if at < 1 else pytest.param(n, marks=slow) for at, n in enumerate(FORMS)]
)
def test_each_form_of_file_is_a_task_that_its_own_code_passes(name):
    source, expected = FORMS[name]
    workload = rig.workload_of(source)
    assert (signature(workload), workload.definition.flaws) == (expected, ())
    assert rig.complaint(workload, rig.fused(workload)) is None


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (file("x", "x.softmax(-1).sum(-1)"), "constant"),
        (file("x", "F.relu(x.clamp(max=0))"), "constant"),
        (file("x", "x * 1e-9"), "tiny"),
        (file("x, b", "(x + b).softmax(-1)", f"{X}, r(16, 1)"), "ignored"),
        (file("x, s", "x * 2", f"{X}, 0.5"), "ignored"),
        (file("x", "F.dropout(x, 0.1)"), "random"),
        (file("x", "x @ W", before="torch.manual_seed(0)\nW = r(32, 32).cuda()"), "random"),
        (file("x", "(-x * x - 1).sqrt()"), "undefined"),
        (file("x", "x * (2 if type(x) is torch.Tensor else 3)"), "disagrees"),
        (file("x", "x * 1e-9", f"{X}.float()"), None),
        (file("x, eps", "x / (x.abs() + 1 + eps)", f"{X}, 1e-9"), None),
    ],
    ids=lambda each: each.split("return ")[2].split("\n")[0] if "\n" in str(each) else each,
)
def test_a_task_that_cannot_tell_right_from_wrong_is_flagged(source, kind):
    assert [flaw.kind for flaw in rig.define(source).flaws] == [kind] * bool(kind)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (file("x", "x.mul_(2)"), "changes an input in place"),
        (file("x", "x.T"), "a view of one"),
        (file("x", "x[x > 0]"), "depends on its inputs' values"),
        (file("x", "x * x.max().item()"), "depends on its inputs' values"),
        (file("x", "x + torch.arange(32)"), "`return x + torch.arange(32)` mixes tensors"),
        (file("x", "x * S", before="S = torch.ones(32)"), "mixes tensors of the host"),
        (file("x", "x.cpu().sin().to(x.device)"), "brings values to the host"),
        (file("x", "x @ x.T", before="@torch.autocast('cuda')"), "write the casts out"),
        (file("x", "x * ones(32)", before="import functools\nones = functools.cache(r)"), "cache"),
        (file("x", "x.view(torch.int16) & 1"), "a float's bits"),
        (Case(function("x", "assert x.is_cuda"), X).source, "`assert x.is_cuda` needs a card"),
        (Case(function("x", "assert x.dim() == 3"), X).source, "`assert x.dim() == 3` fails"),
        (Case("class Model(torch.autograd.Function): pass", X).source, "= Model.apply`"),
        (file("x", "twice(x)", before=CUSTOM_OP), "defines a `torch.library` operation"),
        (file("x", "3.0"), "it returns a float"),
        (file("x", "x * 2", f"{X}.double()"), "add task.dtype=float32"),
        (file("xs", "xs[0] + xs[1]", f"[[{X}, {X}]]"), "`xs` is a list"),
        (file("x", "x * nope"), "line 12: NameError"),
        (file("x", "x * 2", before="import nope"), "nope, which is not installed"),
        (file("x", "x * pi", before="from math import *"), "import *"),
        ("from .rows import RowTask\n", "line 1: the file stands alone"),
        (Case("Model = nn.Linear", X).source, "needs arguments"),
        (Case("def f(x): return -x", X).source, "add task.function=f"),
        ("def operation(x):\n    return -x\n", "no example inputs"),
    ],
    ids=lambda each: "" if "\n" in each else each,
)
def test_what_cannot_be_a_task_is_refused_with_the_cause(source, cause):
    assert cause in rig.define(source)


@pytest.mark.parametrize(
    ("result", "copies"),
    [
        ("x.minimum(torch.tensor(0.0, device=x.device))", True),
        ("x * x.new_tensor([2.0])", True),
        ("x * torch.arange(32).to(x.device)", True),
        ("x * torch.arange(32).cuda()", True),
        ("x[:, [0, 2]]", True),
        ("x[torch.arange(16), 0]", True),
        ("x.minimum(torch.tensor(0.0))", False),
        ("x * torch.arange(32, device='cuda') * torch.as_tensor(x)", False),
        ("x.clone().__setitem__(0, 1.0)", False),
        ("x * ON_CARD", False),
        ("x * torch.ones(32, device='cuda' if torch.cuda.is_available() else 'cpu')", False),
    ],
)
def test_a_copy_that_no_cuda_graph_can_hold_is_named(result, copies):
    source = "import torch\nON_CARD = torch.tensor([1.0] * 32).cuda()\n"
    found = rehearse(f"{source}def run(x):\n    return {result}", [Blank((16, 32), "float32")])
    assert [f"`return {result}` copies" in each for each in found] == [True] * copies


def test_best_py_gives_the_framework_a_float_that_was_not_judged():
    workload = rig.workload_of(file("x, s, p", "(x * s) ** p", f"{X}.float(), -3.0, 2.0"))
    assert signature(workload) == "x[x_0,x_1], s, p=2.0 -> out[x_0,x_1]"
    kernel = Candidate(Kernel.parse("k", "def run(x, s, p):\n    return 'kernel'\n"), {})
    best = standalone(kernel, workload, rig.CudaTriton(), rig.BACKEND.describe()).kernel
    loaded, x = Loaded(best, {}), torch.ones(16, 32)
    loaded.function("kernel_for").__globals__["_best_accepts"] = lambda *_: True
    run = loaded.function("run")
    assert [run(x, s, 2.0) for s in (-1.5, -3.0, -6)] == ["kernel"] * 3
    assert run(*blank_inputs(workload, lambda *_: x)) == "kernel"
    for s, p in [(3.0, 2.0), (0.0, 2.0), (-7.0, 2.0), (-3.0, 3.0)]:
        assert run(x, s, p)[0, 0] == s**p


@pytest.mark.parametrize("value", ["nan", pytest.param("inf", marks=slow)])
def test_a_kernel_must_deal_with_what_is_not_finite_in_the_example(value):
    cleaned = "x.nan_to_num(1, 9)"
    examples = f"{X}.index_fill(1, torch.tensor([3]), torch.{value})"
    workload = rig.workload_of(file("x", f"{cleaned} * 2", examples))
    assert rig.complaint(workload, rig.fused(workload)) is None
    assert rig.complaint(workload, rig.fused(workload, cleaned, "x"))
    (x,) = draws(workload, "normal")
    assert [differences(torch, x, y) > 0 for y in (x.clone(), x.nan_to_num())] == [False, True]


@slow
def test_a_kernel_may_not_leave_out_a_cast_to_8_bits():
    cast = ".to(torch.float8_e4m3fn)"
    workload = rig.workload_of(file("x", f"(x.float().tanh() * 99){cast}.bfloat16()"), "bfloat16")
    assert workload.definition.flaws == ()
    assert rig.complaint(workload, rig.fused(workload)) is None
    assert rig.complaint(workload, rig.fused(workload, cast, ""))


@slow
@pytest.mark.parametrize(
    "write",
    [
        "x.index_copy(0, i, y)",
        "x.index_put((i,), y)",
        "x.clone().scatter_(0, i[:, None].expand_as(y), y)",
    ],
)
def test_any_of_the_values_that_are_written_to_one_place_may_stay(write):
    workload = rig.workload_of(file("x, i, y", write, f"r(50, 32), torch.randperm(50)[:16], {X}"))
    run = rig.eager(workload)
    assert workload.definition.flaws == ()
    assert rig.complaint(workload, lambda x, i, y: run(x, i.flip(0), y.flip(0))) is None
    assert rig.complaint(workload, lambda x, i, y: run(x, i.flip(0), y))


def test_work_is_counted_at_any_size_and_dtype():
    source = file("x, w", "(x @ w.T).exp()", "torch.randn(16, 32), torch.randn(8, 32) / 8")
    workload = rig.workload_of(source, "bfloat16").resized({"x_0": 100, "x_1": 7, "w_0": 3})
    assert workload.flops == 2 * 100 * 7 * 3 + 100 * 3
    assert workload.bytes == 2 * (100 * 7 + 3 * 7 + 100 * 3)
    assert pickle.loads(pickle.dumps(workload)) == workload


def test_a_reference_that_cannot_be_chunked_needs_more_memory():
    rows, columns = (rig.workload_of(file("x", f"x.softmax({axis})")) for axis in (1, 0))
    sizes = {"x_0": 1000, "x_1": 1000}
    assert memory_needed(rows.resized(sizes)) < 33e6 < 140e6 < memory_needed(columns.resized(sizes))


def test_a_miniature_keeps_its_rows_beside_fixed_weights_and_has_few_short_ones():
    source = file("x, w", "x @ w.view(150, 150)", "r(16, 150), r(150 * 150) / 12")
    assert rig.workload_of(source).miniature().sizes == {"x_0": 16}
    short = rig.workload_of(file("x", "x.exp()")).resized({"x_0": 70001, "x_1": 3})
    assert short.miniature().sizes == {"x_0": 131, "x_1": 3}


@pytest.mark.parametrize(
    "dtype", ["bool", *(pytest.param(d, marks=slow) for d in ("long", "half"))]
)
def test_a_mask_gets_empty_and_full_rows_along_each_axis(dtype):
    examples = f"r(64, 96), (torch.rand(64, 96) < 0.5).{dtype}()"
    mean = "(x * mask).sum(1) / mask.sum(1).clamp(min=1)"
    workload = rig.workload_of(file("x, mask", mean, examples))
    masks = {each: draws(workload, each)[1] != 0 for each in DISTRIBUTIONS}
    for axis in (0, 1):
        empty = [each for each, mask in masks.items() if not mask.any(axis).all()]
        assert len(empty) == 1
        assert sorted([*empty, *(e for e, mask in masks.items() if mask.all(axis).any())]) == [
            "large",
            "small",
        ]


@slow
def test_a_mask_gets_no_empty_row_where_the_operation_has_no_result():
    examples = "r(64, 96), torch.rand(64, 96) < 0.2"
    weights = "x.masked_fill(mask, -torch.inf).softmax(-1)"
    workload = rig.workload_of(file("x, mask", weights, examples))
    assert not any(draws(workload, each)[1].all(1).any() for each in DISTRIBUTIONS)
    assert workload.plain.inputs[0].domain.low is None


def test_drawn_inputs_keep_what_the_operation_needs_of_them():
    examples = "r(99, 8).abs() + 0.1, torch.randint(99, (64,)), torch.tensor([0, 9, 30, 64])"
    workload = rig.workload_of(
        file("table, ids, ends", "table[ids].log().cumsum(0)[ends[1:] - 1]", examples)
    )
    small = workload.resized({"table_0": 5, "ids_0": 40, "ends_0": 6})
    for distribution in DISTRIBUTIONS:
        table, ids, ends = draws(small, distribution)
        assert table.min() > 0 <= ids.min() < ids.max() <= 4
        assert ends.tolist() == sorted([0, *ends.tolist()[1:-1], 40])


@slow
def test_both_baselines_of_a_module_compute_it_from_the_weights_that_they_are_given():
    workload = rig.workload_of(CASES["conv_block"].source).miniature()
    x, w, b, gain, shift = inputs = draws(workload, "normal")
    functional = torch.nn.functional
    normed = functional.group_norm(functional.conv2d(x, w, b, padding=1), 4, gain, shift)
    wanted = functional.max_pool2d(normed.relu(), 2)
    eager, compiled = workload.own_baselines
    whole = compiled.replace("dynamic=False", "dynamic=False, fullgraph=True, backend='aot_eager'")
    with torch.compiler.set_stance("default"):
        for source in (eager, whole):
            torch.testing.assert_close(rig.eager_run(source)(*inputs), wanted)


@slow
def test_a_copy_of_a_shipped_task_keeps_its_options_and_gets_both_baselines():
    source = (ROOT / "tasks/reduce.py").read_text().replace("from .", "from autoresearch.tasks.")
    assert "give each size a default" in rig.define(source)
    source += "\n    rows: int = 4\n    cols: int = 64\n"
    assert "has no baseline" in rig.define(source)
    source += "import torch\n\ndef baseline(x, op='sum'):\n"
    assert [f.kind for f in rig.define(source + "    return x.mean(-1)").flaws] == ["disagrees"]
    workload = rig.workload_of(source + "    return x.sum(-1) if op == 'sum' else x.amax(-1)")
    assert (workload.definition.flaws, workload.options["op"]) == ((), "sum")
    runs = map(rig.eager_run, workload.own_baselines)
    assert [run(torch.tensor([[1.0, 2.0]]), op="max").item() for run in runs] == [2, 2]


def test_a_stored_definition_may_hold_only_arithmetic(tmp_path):
    definition = rig.define(file("x", "x * 2"))
    (tmp_path / "custom-task.json").write_bytes(msgspec.json.encode(definition))
    assert opening.stored(tmp_path) == definition
    (output,) = definition.plain.outputs
    outputs = (dataclasses.replace(output, axes=("print(1)",)),)
    edited = dataclasses.replace(
        definition, plain=dataclasses.replace(definition.plain, outputs=outputs)
    )
    (tmp_path / "custom-task.json").write_bytes(msgspec.json.encode(edited))
    with pytest.raises(UsageError, match="that no survey gives"):
        opening.stored(tmp_path)
