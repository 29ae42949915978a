"""Plain MLX code as a task: its survey, its float64 reference, its tolerance and its baselines."""

import contextlib
import os

import numpy as np
import pytest

from autoresearch.backends.metal_mlx.backend import MetalMlx
from autoresearch.custom.flaws import Trial
from autoresearch.custom.survey import Survey
from autoresearch.custom.tasks import eager_run, example
from autoresearch.operations import Blank

from .custom_cases import function
from .support import ROOT, cli, summary

mx = pytest.importorskip("mlx.core")
pytestmark = pytest.mark.metal

BACKEND = MetalMlx()
HEAD = """import mlx.core as mx
import mlx.nn as nn


def r(*shape, dtype=mx.float16):
    return mx.random.normal(shape, dtype)


"""
EXAMPLE = ["task=custom", f"task.path={ROOT / 'examples/capped_softmax.py'}"]
KERNEL = ROOT / "examples/capped_softmax_metal.py"
MODULE = """class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(32, 48), nn.LayerNorm(48)]

    def __call__(self, x):
        return self.layers[1](self.layers[0](x))"""
ROPE = "mx.fast.rope(x, 16, traditional=False, base=1e4, scale=1.0, offset=3000)"
# Each has its example inputs, and a subtle bug as a replacement in its text.
CASES = {
    "norm": (
        function("x, w, eps", "return mx.fast.rms_norm(x, w, eps) * mx.sigmoid(x), x + w"),
        "r(16, 64), r(64), 1e-2",
        ("w, eps) *", "w, 0.0) *"),
    ),
    "rope": (function("x", f"return {ROPE}"), "r(2, 9, 16, dtype=mx.float32),", ("1e4", "1.001e4")),
    "scalar": (
        function("x", "return x * 1.0039"),  # In bfloat16, MLX multiplies by 1.
        "r(128, 128, dtype=mx.bfloat16),",
        ("1.0039", "1.05"),
    ),
    "module": (MODULE, "r(16, 32, dtype=mx.float32),", ("Norm(48)", "Norm(48, 1e-3)")),
    "scatter": (
        function("x, w, rows", "y = w.at[rows].add(x)", "y[0] = 0", "return {'y': y}"),
        # In float16 MLX rounds after each addition, which only the library's allowance admits.
        "r(16, 32, dtype=mx.float32), r(24, 32, dtype=mx.float32), mx.random.randint(0, 24, (16,))",
        (".add(", ".maximum("),
    ),
}


def define(operation, examples):
    source = f"{HEAD}{operation}\n\n\ndef example_inputs():\n    return {examples}\n"
    with contextlib.chdir(os.getcwd()):
        return Survey(BACKEND).define("op.py", source, None, "float16", None)


def workload_of(operation, examples):
    definition = define(operation, examples)
    assert not isinstance(definition, str), definition
    return example(definition, BACKEND)


def passes(workload, source):
    """With no allowance for the library's own errors."""
    trial = Trial(workload, BACKEND.arrays())
    inputs = trial.draw()
    answer, targets = trial.call(eager_run(source), inputs), trial.targets(inputs, careful=True)
    return all(errors.within() for errors in trial._errors(answer, targets))


@pytest.mark.parametrize("name", CASES)
def test_both_baselines_pass_and_a_subtle_bug_does_not(name, uncompiled, monkeypatch):
    monkeypatch.setattr(mx, "enable_compile", lambda: None)
    operation, examples, (old, new) = CASES[name]
    workload = workload_of(operation, examples)
    eager, compiled = workload.own_baselines
    assert workload.definition.flaws == ()
    assert (eager.count(old), "mx.compile(" in compiled) == (1, True)
    sources = (eager, compiled, eager.replace(old, new))
    assert [passes(workload, source) for source in sources] == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_compiled_baseline_passes_when_it_is_really_compiled(name):
    workload = workload_of(*CASES[name][:2])
    assert passes(workload, workload.own_baselines[1])


def test_a_modules_parameters_are_inputs_and_its_work_is_counted():
    workload = workload_of(*CASES["module"][:2])
    names = [f"layers_{at}_{name}" for at in (0, 1) for name in ("weight", "bias")]
    assert [each.name for each in workload.inputs] == ["x", *names]
    assert sorted(workload.sizes.values()) == [16, 32, 48]
    assert 1 < workload.flops / (2 * 16 * 32 * 48) < 1.2


@pytest.mark.parametrize(
    "step", ["x[rows]", "mx.take_along_axis(x, rows[:, None], 0)", "x.at[rows].add(1)"]
)
def test_an_index_stays_under_its_axis_though_mlx_checks_none(step):
    examples = "r(24, 8), mx.random.randint(0, 20, (24,))"
    workload = workload_of(function("x, rows", f"return {step}"), examples)
    assert "x_0 - 1" in workload.plain.inputs[1].domain.caps
    with pytest.raises(IndexError):
        workload.evaluate([np.ones((3, 8)), np.array([0, 3, 1], np.int32)])


def test_quantised_weights_keep_a_row_of_scales_each():
    workload = workload_of("operation = nn.QuantizedLinear(64, 32)", "r(8, 64, dtype=mx.float32),")
    assert len({each.axes[0] for each in workload.inputs[1:]}) == 1
    assert workload.definition.flaws == ()


@pytest.mark.parametrize(
    ("run", "shapes"),
    [
        (lambda x, w: mx.conv1d(x, w, 2, 1, 3, 2), [(2, 17, 4), (6, 3, 2)]),
        (lambda x, w: mx.conv2d(x, w, (2, 1), padding=(0, 2)), [(2, 7, 6, 3), (4, 3, 2, 3)]),
        (lambda x, w: mx.fast.layer_norm(x, w, w, 0.1), [(3, 9), (9,)]),
        (
            lambda x, f: mx.fast.rope(
                x, 4, traditional=True, base=None, scale=0.5, offset=mx.array([3, 9]), freqs=f + 9
            ),
            [(2, 3, 5, 6), (2,)],
        ),
        (
            lambda x: mx.fast.rope(x, 4, traditional=False, base=50.0, scale=2.0, offset=1),
            [(2, 5, 6)],
        ),
    ],
    ids=["conv1d", "conv2d", "layer_norm", "rope_by_batch", "rope"],
)
def test_fused_operations_are_mlxs_own_but_in_float64(run, shapes):
    inputs = [np.random.default_rng(0).standard_normal(shape) for shape in shapes]
    operation, forms = BACKEND.operations().load(lambda: run), [Blank(s, "float32") for s in shapes]
    [wide] = operation.evaluate(inputs, forms, None)
    np.testing.assert_allclose(wide, np.array(run(*map(mx.array, inputs))), atol=1e-4)
    [near] = operation.evaluate([inputs[0] + 1e-11 * inputs[0] ** 2, *inputs[1:]], forms, None)
    assert 0 < np.abs(near - wide).max() < 1e-9


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (["x += 1", "return x * 2"], "changes an input in place"),
        (["return x * x.max().item()"], "reads a value in Python"),
        (["return x.T[1:]"], "a view of one"),
        (["return mx.abs(mx.fft.rfft(x))"], "complex numbers"),
        (["return x.view(mx.int16) + 1"], "reinterprets"),
        (["return x * 2, 3"], "of type int"),
    ],
)
def test_what_cannot_be_judged_is_refused(lines, reason):
    assert reason in define(function("x", *lines), "r(8, 32),")


@pytest.mark.parametrize(
    ("result", "kind"),
    [
        ("x + y + mx.random.normal(x.shape)", "random"),
        ("x * 2", "ignored"),
        ("(x + y) * 0 + 1", "constant"),
    ],
)
def test_a_task_that_cannot_judge_is_flagged(result, kind):
    definition = define(function("x, y", f"return {result}"), "r(8, 32), r(8, 32)")
    assert [flaw.kind for flaw in definition.flaws] == [kind]


def test_the_example_is_searched_on_the_backend_of_its_framework(tmp_path):
    done = cli(*EXAMPLE, f"start={KERNEL}", "budget.trials=1", "run=r", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert summary(tmp_path / "r")["backend"] == "metal_mlx"
    assert "mx.logsumexp(" in (tmp_path / "r/best.py").read_text()


@pytest.mark.slow
@pytest.mark.emulator
def test_as_on_a_mac_it_is_timed_against_eager_and_mx_compile(tmp_path):
    small = (
        "\n\ndef supports(case, params):\n    return case.logits_0 <= 3 and case.logits_1 <= 40\n"
    )
    (tmp_path / "k.py").write_text(KERNEL.read_text() + small)
    mac = ["backend=metal_mlx", "backend._target_=tests.simulated_mac.SimulatedMac"]
    sizes = ["task.logits_0=3", "task.logits_1=40"]
    done = cli("check", *EXAMPLE, *mac, *sizes, "kernel=k.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "eager" in done.stdout
    assert "mx.compile" in done.stdout
    assert "untimed" not in done.stdout


@pytest.mark.slow
def test_the_examples_kernel_fails_with_its_cap_built_in(tmp_path):
    (tmp_path / "k.py").write_text(KERNEL.read_text().replace("bias, cap],", "bias, 30.0],"))
    done = cli("check", *EXAMPLE, "kernel=k.py", cwd=tmp_path)
    assert (done.returncode, "is off" in done.stdout) == (1, True), done.stdout + done.stderr


@pytest.mark.slow
def test_with_no_kernel_it_says_what_is_needed(tmp_path):
    done = cli(*EXAMPLE, "run=r", cwd=tmp_path)
    assert done.returncode == 2
    assert "nothing generates one on metal_mlx: give start=FILE" in done.stderr
