"""Exports, installed by pip or loaded by `kernels`, in processes that cannot import us."""

import dataclasses
import json
import os
import tomllib

import pytest

from autoresearch import catalogue
from autoresearch.cli import config
from autoresearch.export.best import file_text, standalone
from autoresearch.export.destination import MANIFEST
from autoresearch.kernel import Candidate, Kernel
from autoresearch.model.record import Fate, PhaseProof, Placement, Proof
from autoresearch.model.scenario import Scenario
from autoresearch.packages import bundle
from autoresearch.packages.copies import foreign, redirected
from autoresearch.store.folder import RunFolder
from autoresearch.trial import Status, Verdict

from .finished_runs import (
    EMULATED,
    H100,
    HOST,
    Won,
    checks,
    contents,
    export,
    exported,
    finished_run,
    installed,
    spoil,
    without_us,
)
from .support import ROOT

FORMATS = ("q4_k", "q8_0")


def won(backend, task, name, ratio=None, rival="NumPy", /, **settings):
    workload = config.default_task(task, backend, **settings)
    kernels = catalogue.shipped_kernels(config.backends()[backend], task, workload)
    return Won(workload, next(k for k in kernels if k.name == name), ratio, rival)


def c_norm(ratio=2.0, **sizes):
    return won("cpu_c", "rmsnorm", "vectorised.py", ratio, **{"rows": 32, "cols": 256} | sizes)


@pytest.fixture
def run(tmp_path):
    return finished_run(tmp_path / "run", "cpu_c", HOST, c_norm())


def test_a_c_package_installs_tests_and_times_itself_and_fails_when_wrong(tmp_path):
    lost = dataclasses.replace(c_norm(0.5, rows=3, cols=40), lost=True)
    run = finished_run(tmp_path / "my run, ü", "cpu_c", HOST, c_norm(), lost)
    site = installed(out := exported(run, "package", "name=Fast-Norm"), tmp_path / "site")
    quick = "-k", "not awkward"
    outcomes, said = checks(out, site, *quick)
    assert (len(outcomes), set(outcomes.values())) == (4, {"PASSED"}), said
    done = without_us(site, out / "checks/benchmark.py", "--json")
    kernel, framework = map(json.loads, done.stdout.splitlines())
    assert (kernel["baseline"], kernel["recorded"]["time_us"], kernel["notes"]) == ("NumPy", 10, [])
    assert 0.1 < kernel["time_us"] < 1000
    assert (framework["recorded"], "lost" in framework["notes"][0]) == (None, True)

    spoil(site / "fast_norm/_rmsnorm.py", "+ eps", "+ 0 * eps")
    outcomes, said = checks(out, site, *quick)
    assert outcomes["test_hard_values[rmsnorm-rows=32-cols=256-float32]"] == "FAILED"
    assert "`y` is" in said


@pytest.mark.slow
def test_its_test_fails_where_the_framework_would_stand_in(run, tmp_path):
    site = installed(out := exported(run), tmp_path / "site")
    spoil(site / "tuned_rmsnorm/_rmsnorm.py", "array.dtype == dtype", "False")
    failed = [name for name, outcome in checks(out, site)[0].items() if outcome != "PASSED"]
    assert failed == ["test_the_kernel_is_what_runs[rmsnorm-rows=32-cols=256-float32]"]
    done = without_us(site, out / "checks/benchmark.py")
    assert (done.returncode, "does not run on this device" in done.stderr) == (1, True)


def triton_run(path, *, everything):
    def of(task, name, **settings):
        return won("cuda_triton", task, name, 1.5, "torch.compile", **settings)

    step = of("attention_step", "split_cache.py", batch=1, heads=2, kv_heads=1, seq=8, head_dim=32)
    rest = [
        of("add_rmsnorm", "resident.py", rows=8, cols=256),
        of("add_rmsnorm", "streaming.py", rows=2, cols=4096),
        of("cross_entropy", "resident.py", rows=8, cols=256),
        *(of("quant_matmul", f"triton_rows_{f}.py", m=1, n=9, k=256, format=f) for f in FORMATS),
    ]
    return finished_run(path, "cuda_triton", H100, step, *rest * everything)


@pytest.mark.triton
def test_the_kernels_library_loads_an_operation_that_changes_its_inputs(tmp_path):
    pytest.importorskip("kernels")
    out = exported(triton_run(tmp_path / "run", everything=False), "kernels")
    outcomes, said = checks(out, tmp_path / "site", "-k", "what_runs or compiles or gradients")
    assert (len(outcomes), set(outcomes.values())) == (3, {"PASSED"}), said


@pytest.mark.triton
@pytest.mark.slow
def test_a_triton_package_passes_its_tests_until_a_kernel_is_wrong(tmp_path):
    out = exported(triton_run(tmp_path / "run", everything=True))
    outcomes, said = checks(out, site := installed(out, tmp_path / "site"))
    assert (len(outcomes) >= 36, set(outcomes.values())) == (True, {"PASSED"}), said
    done = without_us(site, ROOT / "tests/torch_operations.py")
    assert done.returncode == 0, done.stderr
    spoil(site / "tuned_kernels/_add_rmsnorm.py", "+ eps", "+ 2 * eps")
    outcomes, said = checks(out, site, "-k", "hard_values and add_rmsnorm")
    assert set(outcomes.values()) == {"FAILED"}, said


@pytest.mark.triton
@pytest.mark.slow
def test_two_builds_of_one_name_load_side_by_side_and_an_edited_one_does_not(tmp_path):
    pytest.importorskip("kernels")
    builds = []
    for op in ("sum", "max"):
        winner = won("cuda_triton", "reduce", "resident.py", op=op)
        run = finished_run(tmp_path / op, "cuda_triton", H100, winner)
        builds.append(exported(run, "kernels") / "build/torch-cuda")
    script = (
        "import kernels, pathlib, sys, torch\n"
        "for path in sys.argv[1:]:\n"
        "    print(kernels.get_local_kernel(pathlib.Path(path)).reduce(torch.ones(1, 3)).item())"
    )
    assert without_us(tmp_path / "site", "-c", script, *builds).stdout.split() == ["3.0", "1.0"]
    spoil(builds[0] / "_reduce.py", "import triton\n", "import triton  # Edited.\n")
    assert "do not match the digest" in without_us(tmp_path / "site", "-c", script, *builds).stderr


@pytest.mark.triton
@pytest.mark.slow
def test_an_upgraded_package_does_not_get_the_last_ones_compiled_graph(tmp_path):
    script = (
        "import torch, tuned_reduce\n"
        "compiled = torch.compile(lambda x: torch.ops.tuned_reduce.reduce(x), fullgraph=True)\n"
        "print(compiled(torch.ones(1, 3)).item())"
    )
    for op, answer in (("sum", "3.0"), ("max", "1.0")):
        winner = won("cuda_triton", "reduce", "resident.py", op=op)
        out = exported(finished_run(tmp_path / op, "cuda_triton", H100, winner))
        site = installed(out, tmp_path / f"{op}-site")
        done = without_us(site, "-c", script, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
        assert done.stdout.strip() == answer, done.stderr


CUDA_CPP = """
import torch, tuned_rmsnorm as ops

x, weight = torch.randn(3, 64).half(), torch.randn(64).half()
compiled = torch.compile(ops.rmsnorm, fullgraph=True, backend="aot_eager")
torch.testing.assert_close(compiled(x, weight, 1e-5), torch.rms_norm(x, [64], weight, 1e-5))
built = ops._rmsnorm.compile_cuda('extern "C" __global__ void f(__half*) {}', {}, 90)
assert built.cubin.startswith(b"\\x7fELF")
"""


@pytest.mark.no_gpu
@pytest.mark.slow
def test_without_a_card_cuda_cpp_falls_back_and_its_tests_do_not_pass(tmp_path):
    pytest.importorskip("cuda.bindings")
    winner = won("cuda_triton", "rmsnorm", "cuda_resident.py", 2, "torch.compile")
    out = exported(finished_run(tmp_path / "run", "cuda_triton", H100, winner))
    done = without_us(site := installed(out, tmp_path / "site"), "-c", CUDA_CPP)
    assert done.returncode == 0, done.stderr
    outcomes, said = checks(out, site)
    assert (set(outcomes.values()), "only H100 or its like runs" in said) == ({"FAILED"}, True), (
        said
    )


@pytest.mark.emulator
@pytest.mark.slow
@pytest.mark.parametrize("format", ["package", "kernels"])
def test_metal_kernels_pass_their_tests_until_one_is_wrong(tmp_path, format):
    pytest.importorskip("kernels")
    norm = won("metal_mlx", "add_rmsnorm", "resident.py", rows=8, cols=256)
    product = won(
        "metal_mlx", "quant_matmul", "few_rows_affine4.py", m=1, n=8, k=128, format="affine4"
    )
    out = exported(finished_run(tmp_path / "run", "metal_mlx", EMULATED, norm, product), format)
    site = installed(out, tmp_path / "site") if format == "package" else tmp_path / "site"
    outcomes, said = checks(out, site)
    assert (len(outcomes), set(outcomes.values())) == (8, {"PASSED"}), said
    if format == "package":
        spoil(site / "tuned_kernels/_add_rmsnorm.py", "+ float(eps)", "+ 2 * float(eps)")
        outcomes, said = checks(out, site, "-k", "hard_values and add_rmsnorm")
        assert set(outcomes.values()) == {"FAILED"}, said


@pytest.mark.parametrize(
    ("backend", "device", "task", "kernel", "requires"),
    [
        ("cuda_triton", H100, "rmsnorm", "cuda_resident.py", "torch cuda-bindings cuda-pathfinder"),
        ("cuda_triton", H100, "attention", "gluon_specialised.py", "torch triton"),
        ("metal_mlx", dataclasses.replace(EMULATED, timed=True), "softmax", "resident.py", "mlx"),
    ],
)
def test_it_names_what_it_needs_and_nothing_of_ours(
    tmp_path, backend, device, task, kernel, requires
):
    out = exported(finished_run(tmp_path / "run", backend, device, won(backend, task, kernel, 2)))
    project = tomllib.loads((out / "pyproject.toml").read_text())["project"]
    assert [each.partition(">")[0] for each in project["dependencies"]] == requires.split()
    assert foreign(path.read_text() for path in out.glob("src/*/*.py")) <= {
        *("torch", "triton", "cuda", "mlx")
    }
    assert "autoresearch" not in foreign(path.read_text() for path in out.rglob("*.py"))
    assert not list(out.rglob("emulator"))
    (operation,) = json.loads((out / "record.json").read_text())["operations"]
    assert operation["device"] == dataclasses.asdict(device)
    assert operation["shapes"][0]["measurement"]["speedup"]["ratio"] == 2


@pytest.mark.parametrize("rival", ["Liger", "torch.compile"])
def test_its_checks_need_the_library_that_its_speedup_is_against(tmp_path, monkeypatch, rival):
    monkeypatch.setattr(bundle, "_providers", lambda: {"liger_kernel": ["liger-kernel"]})
    winner = won("cuda_triton", "rmsnorm", "resident.py", 2, rival)
    out = exported(finished_run(tmp_path / "run", "cuda_triton", H100, winner))
    assert ("liger-kernel" in (out / "checks/requirements.txt").read_text()) == (rival == "Liger")
    assert "liger" not in (out / "pyproject.toml").read_text()


def test_only_our_name_as_a_name_is_redirected():
    source = 'import OURS.task as t; é = "autoresearch"\nfrom OURS import a  # autoresearch\n'
    ours, copied = (source.replace("OURS", name) for name in ("autoresearch", "copied_judge"))
    assert redirected(ours) == copied


def test_a_sweeps_runs_get_a_function_each(tmp_path):
    for name, op in (("a", "sum"), ("b", "max"), ("c", "max")):
        winner = won("cuda_triton", "reduce", "resident.py", op=op)
        finished_run(tmp_path / name, "cuda_triton", H100, winner)
    record = json.loads((exported(tmp_path) / "record.json").read_text())
    names = [operation["name"] for operation in record["operations"]]
    assert names == ["reduce_sum", "reduce_max_1", "reduce_max_2"]


def test_an_edited_best_py_is_noticed_and_not_exported(run):
    backend, winner = config.backends()["cpu_c"], c_norm()
    candidate = Candidate(winner.kernel, winner.kernel.defaults)
    kernel = standalone(candidate, winner.workload, backend, HOST)
    (run / "best.py").write_text(file_text(kernel.kernel, backend, ["figures", "", "more"]))
    assert "warning" not in export(f"run={run}", "format=package")[1]
    before = contents(run / "export")
    spoil(run / "best.py", "+ eps", "+ 1")
    assert "best.py was edited" in export(f"run={run}", "format=package")[1]
    assert contents(run / "export") == before


def test_an_edited_source_is_refused(run):
    spoil(next(run.glob("kernels/*.py")), "+ eps", "+ 1")
    status, said = export(f"run={run}", "format=package")
    assert (status, "was changed" in said, (run / "export").exists()) == (2, True, False)


def test_a_winner_that_later_failed_is_left_out(run):
    RunFolder(run).verdicts.append(Verdict(1, "rejected", 0, Status.WRONG, "at last"))
    status, said = export(f"run={run}", "format=package")
    assert (status, "no verified winner" in said, (run / "export").exists()) == (1, True, False)


def test_a_whole_model_gives_its_kernels_but_for_any_that_spoilt_it(tmp_path):
    good, bad = c_norm(), won("cpu_c", "softmax", "vectorised.py", 2)
    run = finished_run(tmp_path / "run", "cpu_c", HOST, good, bad)
    placements = [
        Placement(each.workload.name, {}, each.workload.label, "", fate)
        for each, fate in ((good, Fate.NO_GAIN), (bad, Fate.WRONG))
    ]
    phases = [PhaseProof("forward", 1, placements)]
    RunFolder(run).keep_proof(Proof(1, "cpu_c", HOST, Scenario("model"), phases, [], 0))
    status, said = export(f"run={run}", "format=package")
    assert (status, "outputs were wrong with it" in said, "apply gives" in said) == (0, True, True)
    assert [path.name for path in run.glob("export/package/src/*")] == ["tuned_rmsnorm"]


def test_a_kernels_name_stays_text(tmp_path):
    name = '"""\nraise SystemExit | <b>[x](y)</b> {{ 7 * 7 }}\x1b[2J.py'
    winner = dataclasses.replace(c_norm(), kernel=Kernel.parse(name, c_norm().kernel.source))
    device = dataclasses.replace(HOST, name=name)
    out = exported(finished_run(tmp_path / "run", "cpu_c", device, winner, c_norm(rows=1)))
    row = r'| """ raise SystemExit \| \<b\>\[x\](y)\</b\> {{ 7 \* 7 }}\\x1b\[2J.py |'
    assert row in (out / "README.md").read_text()
    script = "import tuned_rmsnorm as p; print(ascii(p.RECORD['operations'][0]['device']['name']))"
    assert without_us(out / "src", "-c", script).stdout.strip() == ascii(name)


def test_exporting_again_replaces_only_its_own_files(run):
    out = exported(run)
    (out / "NOTES.md").write_text("mine")
    exported(run, "package", "name=other")
    assert {path.parent.name for path in out.glob("src/*/*.py")} == {"other"}
    assert (out / "NOTES.md").read_text() == "mine"


@pytest.mark.slow
def test_an_earlier_exports_build_is_not_installed_with_the_next(run, tmp_path):
    installed(exported(run), tmp_path / "first")
    site = installed(exported(run, "package", "name=other"), tmp_path / "second")
    assert {path.parent.name for path in site.glob("*/*.py")} == {"other"}


def _link(out):
    (out / "src").rename(out.parent / "elsewhere")
    (out / "src").symlink_to(out.parent / "elsewhere")


def _listing(name):
    return lambda out: spoil(out / MANIFEST, '"README.md"', f'"{name}": [], "README.md"')


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out: spoil(out / "README.md", "Kernels", "My kernels"), "was changed since"),
        (lambda out: spoil(out / "src/tuned_rmsnorm/_rmsnorm.py", "eps", "e"), "was changed since"),
        (lambda out: (out / MANIFEST).unlink(), "files that no export wrote"),
        (lambda out: (out / MANIFEST).write_text("{"), "is damaged"),
        (lambda out: spoil(out / MANIFEST, '"format": 1', '"format": 2'), "a newer autoresearch"),
        (lambda out: (out / "src/other/__init__.py").mkdir(parents=True), "is not an export's"),
        (_listing("../../run.json"), "lies outside"),
        (_link, "reached by a link"),
    ],
)
def test_what_is_not_its_own_is_left_untouched(run, change, message):
    change(exported(run))
    before = contents(run)
    status, said = export(f"run={run}", "format=package", "name=other")
    assert (status, message in said, contents(run)) == (2, True, before), said


def test_an_export_that_was_cut_short_can_be_repeated(run, monkeypatch):
    out, replace = exported(run), os.replace

    def failing(draft, target):
        if str(target).endswith("record.json"):
            raise OSError(28, "No space left on device")
        replace(draft, target)

    with monkeypatch.context() as patch:
        patch.setattr("os.replace", failing)
        status, said = export(f"run={run}", "format=package", "name=second")
    assert (status, "No space left" in said) == (2, True)
    exported(run, "package", "name=third")
    assert {path.parent.name for path in out.glob("src/*/*")} == {"third"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "format=kernels",
            "format=kernels is for cuda_triton and metal_mlx; it has format=package",
        ),
        ("format=package checkout=x", "takes no checkout="),
        ("format=package undo=true", "takes no undo="),
        ("format=package name=numpy", "would hide the module"),
        ("format=package name=json", "would hide the module"),
        ("format=package name=../x", "cannot be imported"),
        ("format=package name=class", "cannot be imported"),
        ("format=package out=run", "files that no export wrote"),
        ("format=package out=run/run.json", "cannot write to"),
    ],
)
def test_bad_usage_is_named(run, monkeypatch, words, message):
    monkeypatch.chdir(run.parent)
    before = contents(run.parent)
    status, said = export("run=run", *words.split())
    assert (status, message in said, contents(run.parent)) == (2, True, before), said
