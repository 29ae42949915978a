"""The export to ggml, applied to a mock checkout whose backend and driver print what they do."""

import json
import os
import shutil
import subprocess

import pytest

from autoresearch import catalogue
from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.backends.cuda_triton.ggml import LOG, OFF
from autoresearch.backends.cuda_triton.ggml.checkout import Checkout
from autoresearch.cli import config
from autoresearch.cli.main import main
from autoresearch.errors import UsageError
from autoresearch.kernel import Kernel
from autoresearch.tasks.quant_formats import GGUF

from . import scripted_judge
from .finished_runs import H100, Won, contents, export, finished_run, spoil
from .support import ROOT

HEAD = "from autoresearch.backends.cuda_triton import cuda_kernel\n\nSPACE = {'width': [4]}\n"
BUSY = (
    HEAD
    + r'''SOURCE = r"""
#define TWICE(value) \
  (2 * (value))
constexpr int NOTHING = 0;
extern "C" __global__ void pack_ppi(const float* x, float* to, int count) {
  to[count] = TWICE(*x) * WIDTH + NOTHING;
}
extern "C" __global__ void product_mppif(const __grid_constant__ TensorMap w, float* y,
                                         const float* packed, int m, float scale) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  y[m] = *packed * scale;
}
"""


def supports(case, params):
    return case.m != 6


def run(x, w, width):
    (m, k), n = x.shape, w.shape[0]
    counts = x.new_full((3,), 1.0)
    y, packed = x.new_empty((m, n)), x.new_empty((m, k))
    cuda_kernel(SOURCE, "pack_ppi", WIDTH=width)(m, 64, x[:, 8:], packed.data_ptr(), m * k)
    product = cuda_kernel(SOURCE, "product_mppif", WIDTH=width)
    tiles = product.tensor_map(w, (8, 64), swizzle=64)
    product((2, -(-m // 4)), 128, tiles, y, packed[m - 1], m, 0.5, shared=60000, cluster=2,
            overlap=True)
    return y
'''
)
PLAIN = (
    HEAD
    + """SOURCE = 'extern "C" __global__ void plain_p(float* y) { *y = 1; }'
KEPT = {}


def run(x, w, width):
    y = x.new_empty((x.shape[0], w.shape[0]))
    cuda_kernel(SOURCE, "plain_p")(1, 32, y)
    return y
"""
)
TRITON = """import triton


@triton.jit
def kernel(x):
    pass


def run(x, w):
    kernel[(1,)](x)
"""


def store_run(path, *entries, backend="cuda_triton"):
    """Each entry is a kernel, its speedup over ggml's 20 µs (or torch's), and the settings."""
    winners = []
    for source, ratio, changes in entries:
        settings = {"m": 1, "n": 64, "k": 256, "dtype": "float32"} | changes
        workload = config.default_task("quant_matmul", "cuda_triton", **settings)
        rival, ratio = ratio if isinstance(ratio, tuple) else ("ggml", ratio)
        winners.append(Won(workload, Kernel.parse('my "own" \\.py', source), ratio, rival))
    return finished_run(path, backend, H100, *winners)


def make_checkout(root, layout="ggml/src/ggml-cuda", newline=b"\n"):
    shutil.copytree(ROOT / "tests/stored/mock-ggml", root / layout)
    for path in (root / layout).iterdir():
        path.write_bytes(path.read_bytes().replace(b"\n", newline))
    return root / layout / "ggml-cuda.cu"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """What the export of a sweep said, and a function that runs the rebuilt mock."""
    pathfinder = pytest.importorskip("cuda.pathfinder")
    if not (compiler := shutil.which("c++")):
        pytest.skip("needs a C++ compiler")
    root = tmp_path_factory.mktemp("export")
    store_run(
        root / "sweep/a",
        (BUSY, 3, {"m": 8}),
        (PLAIN, 1.5, {}),
        (PLAIN, 1.05, {"format": "q8_0"}),
        (PLAIN, ("torch", 3), {"m": 32}),
        (PLAIN, ("torch", 3), {"n": 320}),
        (PLAIN, ("torch", 0.2), {"m": 33}),
        (
            PLAIN.replace('"plain_p")', '"plain_p", ODD=x.shape[0] % 2)').replace("= 1;", "= ODD;"),
            1.2,
            {"m": 22},
        ),
        (PLAIN, 0.9, {"m": 64}),
        (PLAIN, 1, {"m": 65}),
        (PLAIN, 2, {"dtype": "float16"}),
        (TRITON, 2, {"m": 512}),
    )
    store_run(root / "sweep/b", (BUSY, 1.2, {}))
    hooked = make_checkout(root / "my ${llama}, v2")
    status, said = export(f"run={root}/sweep", "format=ggml", f"checkout={root}/my ${{llama}}, v2")
    assert status == 0, said
    headers = pathfinder.find_nvidia_header_directory("cudart")
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-pthread", "-isystem", headers]
    subprocess.run([compiler, *flags, "-xc++", hooked, "-o", root / "mock"], check=True)

    def multiply(*words, **variables):
        command = [root / "mock", *map(str, words)]
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=True)

    return said, multiply


@pytest.mark.triton
class TestRebuilt:
    def test_it_says_what_became_of_each_winner(self, exported):
        for line in (
            "3.00× ggml, serves some of m=3 to 8\n",
            "1.05× ggml, serves m=1, but for where ggml fuses",
            "not timed against ggml, serves m=32\n",
            "not timed against ggml, serves m=1, but for where ggml fuses",
            "m=33 n=64 k=256 format=q4_k float32: left out: it is slower than torch",
            "1.20× ggml, serves some of m=20 to 22\n",
            "m=64 n=64 k=256 format=q4_k float32: left out: it is slower than ggml",
            "m=65 n=64 k=256 format=q4_k float32: left out: it ties with ggml",
            "float16: left out: ggml's activations are float32",
            "m=512 n=64 k=256 format=q4_k float32: left out: it launches Triton",
            "left out: another run's winner is faster",
        ):
            assert line in exported[0]

    @pytest.mark.parametrize("m", [3, 4, 5, 7, 8])
    def test_it_does_what_the_kernel_file_does(self, exported, m):
        done, scratch = exported[1](m), 0x4000000000
        tiles = "map(type 0 rank 2 at 2000000000 shape 144 64 stride 144 box 64 8 swizzle 2)"
        last_row = scratch + 256 + 1024 * (m - 1)
        assert done.stdout.splitlines() == [
            f"take {256 + 1024 * m}",
            f"fill {scratch:x} with 3 of 3f800000 on 77",
            f"pack_ppi grid {m} 1 block 64 shared 0 on 77: 1000000020 {scratch + 256:x} {256 * m}",
            f"product_mppif grid 2 {-(-m // 4)} block 128 shared 60000 on 77 attribute 4=2 "
            f"attribute 6=1: {tiles} 3000000000 {last_row:x} {m} 0.5",
            "give back",
        ]
        assert done.stderr == "product_mppif: attribute 8 is 60000\n"

    def test_all_else_is_left_to_ggml(self, exported):
        changes = "other-n other-k half batched misaligned strided split precise q8_0"
        for word in f"{changes} other-architecture smaller-card old-driver".split():
            assert exported[1](8, word).stdout == "ggml multiplies\n", word
        for m in (2, 6, 9, 19, 21, 31, 64, 65, 512):
            assert exported[1](m).stdout == "ggml multiplies\n", m
        assert "cannot load" in exported[1](8, "old-driver").stderr

    def test_ggml_fuses_unless_our_kernel_gains_more(self, exported):
        multiply = exported[1]
        assert multiply(1, "neighbour").stdout.startswith("plain_p")
        assert multiply(1, "q8_0").stdout.startswith("plain_p")
        for word in ("q8_0", "other-n", "old-driver"):
            assert multiply(1, "neighbour", word).stdout == "ggml fuses\n"

    def test_variables_show_the_kernels_and_switch_them_off(self, exported):
        multiply, line = exported[1], 'autoresearch: my "own" \\.py serves q4_K m=7 n=64 k=256'
        assert line in multiply(7, **{LOG: "1"}).stderr
        assert line not in multiply(7, **{LOG: "0"}).stderr
        assert multiply(7, **{OFF: "1"}).stdout == "ggml multiplies\n"
        assert multiply(1, "neighbour", **{OFF: "1"}).stdout == "ggml fuses\n"


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("32, y)", "32, KEPT.setdefault(0, x.new_empty(4)))", "keeps memory from one call"),
        ("w.shape[0]))", "w.shape[0] + 8))[:, 8:]", "not one whole, contiguous allocation"),
        ("{ *y = 1; }", "{ static int calls; *y = ++calls; }", "keeps a variable on the card"),
        ("    return y", "    return y + 1", "leaves work to the library"),
        ("    return y", "    return x.new_empty((9, 9))[::2].zero_()", "a fill that is strided"),
    ],
)
def test_a_call_that_cannot_be_replayed_is_left_out(tmp_path, old, new, reason):
    run = store_run(tmp_path / "run", (PLAIN.replace(old, new), 2, {}))
    make_checkout(tmp_path / "llama")
    before = contents(tmp_path)
    status, said = export(f"run={run}", "format=ggml", f"checkout={tmp_path}/llama")
    assert (status, contents(tmp_path)) == (1, before), said
    assert reason in said


def test_it_reads_the_winners_that_a_search_leaves(scripted_search, tmp_path):
    (tmp_path / "k.py").write_text(scripted_judge.kernel(2).replace("run(x,", "run(x, w,"))
    task = ["task=quant_matmul", "task.m=[1,8]", "task.n=64", "task.k=256", "backend=cuda_triton"]
    assert main([*task, "start=k.py", "run=run"]) == 0
    make_checkout(tmp_path / "llama")
    status, said = export("run=run", "format=ggml", "checkout=llama")
    assert status == 1
    for m in (1, 8):
        assert f"m={m} n=64 k=256 format=q4_k float16: left out: ggml's activations are" in said


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize("format", GGUF)
def test_each_shipped_cuda_kernel_can_be_exported(tmp_path, format):
    backend, entries = CudaTriton(), []
    example = config.default_task("quant_matmul", "cuda_triton", format=format)
    for kernel in catalogue.shipped_kernels(backend, "quant_matmul", example):
        if backend.needs_device(kernel.source):
            case = {"format": format, "n": 1024 * (1 + len(entries)), "k": 4096}
            tokens = 1 if "one_token" in kernel.name else 8 if "stream" in kernel.name else 512
            entries.append((kernel.source, ("torch", 2), case | {"m": tokens}))
    make_checkout(tmp_path / "llama")
    run = store_run(tmp_path / "run", *entries)
    status, said = export(f"run={run}", "format=ggml", f"checkout={tmp_path}/llama")
    assert (status, said.count(" serves ")) == (0, len(entries)), said


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("layout", ["ggml/src/ggml-cuda", "src/ggml-cuda"])
def test_applying_twice_replaces_and_undoing_restores(tmp_path, layout, newline):
    hooked = make_checkout(tmp_path, layout, newline)
    hooked.write_bytes(hooked.read_bytes() + b"// caf\xe9, and no newline")
    hooked.chmod(0o751)
    before = contents(tmp_path)
    Checkout(tmp_path).apply("first\n")
    once, kernels = hooked.read_bytes(), Checkout(tmp_path).kernels
    assert once.count(b"\n") == once.count(newline) == before[hooked].count(b"\n") + 3
    kernels.write_bytes(kernels.read_bytes().replace(b"\n", newline))  # As git might.
    Checkout(tmp_path).apply("second\n")
    assert (hooked.read_bytes(), kernels.read_text().splitlines()[1:]) == (once, ["second"])
    for words in ("Restored", "nothing to undo"):
        status, said = export("format=ggml", f"checkout={tmp_path}", "undo=true")
        assert (status, words in said, contents(tmp_path)) == (0, True, before)
    assert hooked.stat().st_mode & 0o777 == 0o751


@pytest.mark.parametrize(
    ("applied", "damage", "message"),
    [
        (False, lambda c: c.hooked.unlink(), "is not a checkout of llama.cpp or ggml"),
        (False, lambda c: spoil(c.hooked, "* c)", "* c, int d)"), "ggml_cuda_mul_mat is not as"),
        (False, lambda c: spoil(c.hooked, "vec_q(const", "vec(const"), "vec_q is not as expected"),
        (False, lambda c: spoil(c.hooked.with_name("common.cuh"), "nsm", "sms"), "it has no nsm"),
        (True, lambda c: c.kernels.unlink(), "kernels.cu is gone"),
        (True, lambda c: spoil(c.kernels, "ours", "mine"), "is not as an export wrote it"),
        (
            True,
            lambda c: spoil(c.hooked, "if (autoresearch::m", "if (0 && autoresearch::m"),
            "half",
        ),
        (True, lambda c: spoil(c.hooked, "return; } // added by", "return; } //"), "half-changed"),
        (True, lambda c: c.hooked.write_text("// As git has it.\n"), "has lost it"),
    ],
)
def test_a_checkout_that_is_not_understood_is_left_untouched(tmp_path, applied, damage, message):
    run = store_run(tmp_path / "run", (PLAIN, 2, {}))
    make_checkout(root := tmp_path / "llama")
    if applied:
        Checkout(root).apply("ours\n")
    damage(Checkout(root))
    before = contents(root)
    for action in [f"run={run}"] + ["undo=true"] * applied:
        status, said = export("format=ggml", f"checkout={root}", action)
        assert (status, contents(root)) == (2, before)
        assert message in said
        assert "Nothing was changed" in said


@pytest.mark.parametrize(
    ("options", "message"),
    [({"_target_": "this.X"}, "no setting '_target_'"), ({"format": "${oc.env:PATH}"}, "oc.env")],
)
def test_a_runs_summary_stays_data(tmp_path, options, message):
    file = store_run(tmp_path / "run", (PLAIN, 2, {})) / "summary.json"
    summary = json.loads(file.read_text())
    summary["workloads"][0]["options"] |= options
    file.write_text(json.dumps(summary))
    make_checkout(tmp_path / "llama")
    status, said = export(f"run={file.parent}", "format=ggml", f"checkout={tmp_path}/llama")
    assert (status, message in said) == (2, True), said


def test_a_version_from_before_fusion_gets_no_hook_for_it(tmp_path):
    hooked = make_checkout(tmp_path)
    spoil(hooked, "ggml_cuda_should_fuse_mul_mat_vec_q", "unrelated")
    Checkout(tmp_path).apply("ours\n")
    assert hooked.read_text().count("added by autoresearch") == 2


def test_a_failed_write_changes_neither_file(tmp_path, monkeypatch):
    hooked, replace = make_checkout(tmp_path), os.replace
    before = contents(tmp_path)

    def failing(draft, target):
        if target == hooked.resolve():
            raise OSError(28, "No space left on device")
        replace(draft, target)

    monkeypatch.setattr("pathlib.Path.replace", failing)
    with pytest.raises(UsageError, match="No space left"):
        Checkout(tmp_path).apply("ours\n")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run=run checkout=llama", "export needs a format: format="),
        ("run=run checkout=llama format=gguf", "did you mean 'ggml'"),
        ("format=ggml checkout=llama", "export needs a run"),
        ("format=ggml run=run", "needs checkout=PATH"),
        ("format=ggml run=llama checkout=llama", "holds no run"),
        ("format=ggml run=c checkout=llama", "is a run of backend=cpu_c"),
        ("format=ggml checkout=llama undo=yes", "must be true or false"),
        ("format=ggml checkout=llama unod=true", "did you mean 'undo'"),
    ],
)
def test_bad_usage_is_named(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    store_run(tmp_path / "run", (PLAIN, 2, {}))
    store_run(tmp_path / "c", (PLAIN, 2, {}), backend="cpu_c")
    make_checkout(tmp_path / "llama")
    status, said = export(*words.split())
    assert (status, message in said) == (2, True), said
