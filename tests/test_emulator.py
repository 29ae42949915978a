"""The emulator as a stand-in for `mx.fast.metal_kernel`: dispatch, limits, counts and the cache."""

import functools
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from autoresearch.backends.metal_mlx import emulator as package
from autoresearch.backends.metal_mlx.emulator import install

mx = pytest.importorskip("mlx.core")
pytestmark = pytest.mark.emulator

ROOT = Path(__file__).parent.parent
THREAD = "uint i = thread_position_in_grid.x;\n"


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="emulator-")


@functools.cache
def shared():
    """One emulator for all its tests, so that the runtime and the preamble are built once."""
    return package.Emulator(Path(_folder().name))


def call(source, header="", *, inputs, shape=(64,), dtype=None, make=None, **options):
    """Calls a kernel with the given inputs, by name, and one output called `out`."""
    flags = {k: options.pop(k) for k in ("atomic_outputs", "ensure_row_contiguous") if k in options}
    kernel = (make or shared().metal_kernel)("test", list(inputs), ["out"], source, header, **flags)
    options = {"grid": (64, 1, 1), "threadgroup": (64, 1, 1)} | options
    dtypes = [dtype or mx.float32]
    (out,) = kernel(
        inputs=list(inputs.values()), output_shapes=[shape], output_dtypes=dtypes, **options
    )
    return out


def run(source, header="", x=None, **options):
    """64 threads, each numbered `i`, with `x` holding 0 to 63."""
    x = mx.arange(64.0) if x is None else mx.array(x)
    return np.array(call(THREAD + source, header, inputs={"x": x}, **options))


def marked_line(source, header):
    """The part, number and text of the line marked `//!`, in a kernel given to `run`."""
    for part, text in (("source", THREAD + source), ("header", header)):
        for number, line in enumerate(text.split("\n"), 1):
            if "//!" in line:
                return part, number, line.strip()
    raise AssertionError("no line is marked")


def test_groups_at_the_edge_of_the_grid_are_smaller():
    source = """
        uint3 at = thread_position_in_grid, size = threads_per_threadgroup;
        uint3 group = threadgroup_position_in_grid, own = thread_position_in_threadgroup;
        uint facts[] = {size.x, size.y, size.z, group.x, group.y, group.z, own.x, own.y, own.z,
            thread_index_in_threadgroup, simdgroup_index_in_threadgroup, thread_index_in_simdgroup,
            simdgroups_per_threadgroup, dispatch_threads_per_threadgroup.z, threadgroups_per_grid.x,
            threads_per_grid.y, simd_sum(1u)};
        for (int k = 0; k < 17; k++) out[((at.z * 7 + at.y) * 13 + at.x) * 17 + k] = facts[k];"""
    grid, full = np.array((13, 7, 3)), np.array((8, 4, 3))
    out = call(source, inputs={}, shape=(3, 7, 13, 17), grid=(13, 7, 3), threadgroup=(8, 4, 5))
    for z, y, x in np.ndindex(3, 7, 13):
        group, own = np.divmod((x, y, z), full)
        size = np.minimum(full, grid - group * full)
        index, count = own[0] + size[0] * (own[1] + size[1] * own[2]), size.prod()
        lanes = min(32, count - index // 32 * 32)
        expected = [*size, *group, *own, index, *divmod(index, 32), -(-count // 32), 3, 2, 7, lanes]
        assert out[z, y, x].tolist() == expected


def test_an_empty_grid_runs_nothing():
    assert run("out[i] = x[i];", grid=(0, 1, 1), shape=(0,)).shape == (0,)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_short_floats_round_as_mlx_does(name):
    dtype = getattr(mx, name)
    every = np.array(mx.arange(1 << 16).astype(mx.uint16).view(dtype).astype(mx.float32))
    finite = np.sort(every[np.isfinite(every)])
    ties = finite[:-1] / 2 + finite[1:] / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (np.inf, -np.inf)]
    x = mx.array(np.concatenate([finite, ties, *near, [np.inf, -np.inf, 65520, 3.4e38]]))
    options = {"grid": (x.size, 1, 1), "shape": x.shape, "template": [("T", dtype)]}
    out = call(THREAD + "T v = T(x[i]); out[i] = v;", inputs={"x": x}, **options)
    assert mx.array_equal(out, x.astype(dtype).astype(mx.float32))


def test_scalars_templates_and_several_outputs():
    source = "if (ON) a[0] = T(scale * N + count); b[0] = flag; c[0] = small[2];"
    kernel = shared().metal_kernel(
        "mix", ["scale", "count", "flag", "small"], ["a", "b", "c"], source
    )
    a, b, c = kernel(
        inputs=[0.5, 3, True, mx.array([1, 2, 1 << 40], mx.int64)],
        template=[("T", mx.bfloat16), ("N", -4), ("ON", True)],
        output_shapes=[(2,), (), [1]],
        output_dtypes=[mx.bfloat16, mx.bool_, mx.int64],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
        init_value=7,
    )
    assert (a.dtype, a.tolist(), b.item(), c.tolist()) == (mx.bfloat16, [1, 7], True, [1 << 40])


def test_an_input_of_under_eight_elements_is_constant():
    source = "const device float* p = x; out[i] = p[0];"
    assert run(source, x=np.ones(8)).all()
    with pytest.raises(RuntimeError, match=r"Unable to build(.|\n)*constant float"):
        run(source, x=np.ones(7))


@pytest.mark.parametrize("copied", [True, False])
def test_strided_inputs(copied):
    source = (
        THREAD
        + "out[i] = x[elem_to_loc(long(i), x_shape, x_strides, x_ndim)] + 1000 * x_strides[1];"
    )
    whole = mx.arange(256).reshape(16, 16).astype(mx.bfloat16)
    whole = whole.astype(mx.float32) if copied else whole
    views = {2: whole[8:, ::2], 16: whole[:8, :8].T, -1: whole[:8, 9:1:-1]}
    views[0] = mx.broadcast_to(whole[:8, :1], (8, 8))
    for stride, x in views.items():
        body = source.replace("= x[", "= float(x[").replace(")] +", ")]) +")
        out = call(body, inputs={"x": x}, shape=(8, 8), ensure_row_contiguous=copied)
        assert mx.array_equal(out, x.astype(mx.float32) + 1000 * (1 if copied else stride))


def test_mlx_checks_the_arguments():
    kernel = shared().metal_kernel("k", ["x"], ["out"], "out[0] = x[0];")
    options = {"output_shapes": [(1,)], "output_dtypes": [mx.float32], "threadgroup": (1, 1, 1)}
    with pytest.raises(ValueError, match="Expected `inputs` to have size 1 but got size 2"):
        kernel(inputs=[1.0, 2.0], grid=(1, 1, 1), **options)
    with pytest.raises(TypeError):
        kernel(inputs=[1.0], grid=(1, 1), **options)
    with pytest.raises(ValueError, match="at least one output"):
        shared().metal_kernel("k", ["x"], [], "")


@pytest.mark.parametrize("mode", ["metal_kernel", "build_only"])
def test_limits_are_raised_in_mlxs_words(mode):
    make = getattr(shared(), mode)
    source = "threadgroup float a[4096], b[N], unused[9];\na[i] = b[i] = 1;\nout[i] = a[i];"
    assert run(source, template=[("N", 4096)], make=make).shape == (64,)
    with pytest.raises(RuntimeError, match=r"^\[metal::Device\] Unable to load kernel .*\n.*32772"):
        run(source, template=[("N", 4097)], make=make)
    with pytest.raises(ValueError, match=r"^Thread group size \(1056\) is greater than"):
        run(source, template=[("N", 4096)], threadgroup=(33, 32, 1), make=make)
    with pytest.raises(RuntimeError, match=r"^\[metal::Device\] Unable to build metal library"):
        run("out[i] = y;", make=make)


def test_build_only_evaluates_and_launches_nothing():
    shared().reset()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    huge = (1 << 20, 1 << 20)
    source = THREAD + "threadgroup half s[10];\ns[i] = 1;\nout[i] = x[i];"
    out = call(source, inputs={"x": mx.zeros(huge)}, shape=huge, make=shared().build_only)
    assert (out.shape, out.dtype) == (huge, mx.float32)
    assert mx.get_peak_memory() - before < 1 << 20
    assert shared().counts == package.Counts(threadgroup_bytes=20)


def test_counts_are_exact():
    source = """
        uint lane = thread_index_in_simdgroup, group = threadgroup_position_in_grid.x;
        threadgroup Four tile[16];
        if (lane < 16) tile[lane] = ((const device Four*)a)[lane];
        threadgroup_barrier(mem_flags::mem_threadgroup);
        simdgroup_half8x8 left, right;
        simdgroup_float8x8 sum(0);
        simdgroup_load(left, (threadgroup half*)tile);
        simdgroup_load(right, b);
        for (int k = 0; k < 3; k++) simdgroup_multiply_accumulate(sum, left, right, sum);
        simdgroup_barrier(mem_flags::mem_none);
        sum.thread_elements() += simd_max(float(b[lane]));
        simdgroup_store(sum, out + group * 64);"""
    ones = mx.ones(64, mx.float16)
    shared().reset()
    for _ in range(2):
        header = "struct Four { half values[4]; };\n"
        out = call(
            source, header, inputs={"a": ones, "b": ones}, shape=(128,), threadgroup=(32, 1, 1)
        )
    assert out.tolist() == [25] * 128
    assert shared().counts == package.Counts(
        launches=2,
        bytes_loaded={"a": 4 * 128, "b": 4 * (128 + 64), "out": 0},
        bytes_stored={"a": 0, "b": 0, "out": 4 * 256},
        loads={"a": 4 * 16, "b": 4 * 64, "out": 0},
        matrix_multiplies=4 * 3,
        matrix_loads=4 * 2,
        simd_collectives=4,
        simdgroup_barriers=4,
        barriers=4,
        threadgroup_bytes=128,
    )


def test_a_call_leaves_no_thread_or_process():
    before = threading.active_count(), psutil.Process().children()
    assert run("out[i] = x[i] + 41;")[1] == 42
    assert (threading.active_count(), psutil.Process().children()) == before


def test_the_manuals_example(monkeypatch):
    monkeypatch.setattr(
        package, "Emulator", lambda _, made=package.Emulator: made(Path(_folder().name))
    )
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/emulator.md").read_text(), re.S)
    names = {}
    exec(example, names)
    assert names["y"].tolist() == list(range(0, 128, 2))


ELSEWHERE = """
import subprocess, sys, pathlib
import mlx.core as mx
from autoresearch.backends.metal_mlx.emulator import Emulator
cache, mode = sys.argv[1:]
if mode == "metal_kernel":
    subprocess.run = None
kernel = getattr(Emulator(pathlib.Path(cache)), mode)("k", ["x"], ["y"], "y[0] = half(exp2(x));")
(y,) = kernel(inputs=[3.0], output_shapes=[(1,)], output_dtypes=[mx.float16], grid=(1, 1, 1),
              threadgroup=(1, 1, 1))
print(y.tolist())
"""


def test_one_process_builds_with_no_system_tools_and_another_launches(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (tmp_path / "mlx").mkdir()  # As in a checkout of MLX.
    environment = {
        "PATH": str(home),
        "HOME": str(home),
        "TMPDIR": str(home),
        "PYTHONPATH": str(ROOT),
    }
    for mode in ("build_only", "metal_kernel"):
        command = [sys.executable, "-c", ELSEWHERE, tmp_path / "cache", mode]
        printed = subprocess.check_output(command, env=environment, cwd=tmp_path)
    assert json.loads(printed) == [8]
    assert not os.listdir(home)
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} == {".so", ".json", ".pch"}


def test_asking_what_is_missing_loads_neither_package():
    script = (
        "import sys; from autoresearch.backends.metal_mlx.emulator.install import missing;"
        "print(missing(), 'mlx' in sys.modules, 'ziglang' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b"None False False\n"
    )


def test_a_missing_package_is_named_with_its_mend(monkeypatch, tmp_path):
    assert set(package.Emulator.versions()) == {"mlx", "ziglang"}
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [name] * (name == "mlx"))
    assert install.missing().endswith("needs ziglang: pip install 'autoresearch[emulator]'")
    with pytest.raises(package.CannotEmulate, match="needs ziglang"):
        package.Emulator(tmp_path)


@pytest.mark.slow
def test_the_runtime_builds_for_the_other_processor(tmp_path):
    from autoresearch.backends.metal_mlx.emulator.toolchain import Toolchain

    other, elf_machine = {"x86_64": ("aarch64", 183), "aarch64": ("x86_64", 62)}[platform.machine()]
    assert Toolchain(tmp_path, other).runtime().read_bytes()[18] == elf_machine
