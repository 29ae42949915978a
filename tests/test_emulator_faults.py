"""Kernels that compile and then go wrong. The line that must be named is marked `//!`."""

import platform

import numpy as np
import pytest

from autoresearch.backends.metal_mlx.emulator import CannotEmulate, KernelFault

from .test_emulator import marked_line, run

pytestmark = pytest.mark.emulator
slow = pytest.mark.slow

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"


def fault(name, words, source, header="", marks=(), **options):
    return pytest.param(words, source, header, options, id=name, marks=marks)


FAULTS = [
    fault(
        "read past the end",
        "out-of-bounds read of `x`: 4 bytes at byte 256, and it has 256 (thread 63 of",
        "out[i] = x[i + 1]; //!",
    ),
    fault(
        "read before the start", "read of `x`: 4 bytes at byte -4", "out[i] = x[int(i) - 1]; //!"
    ),
    fault("index wraps around", "read of `x`", "out[i] = x[i - 1]; //!", marks=slow),
    fault("write past the end", "out-of-bounds write to `out`", "out[i] = 0;\nout[64] = 1; //!"),
    fault(
        "vector over the end",
        "read of `x`: 16 bytes at byte 244",
        "float4 v = *(const device packed_float4*)(x + i); //!\nout[i] = v.x;",
    ),
    fault("shape past its end", "read of `x_shape`", "out[i] = x_shape[1]; //!", marks=slow),
    fault(
        "in a helper",
        "read of `x`",
        "out[i] = at(x, i);",
        "float at(const device float* p, uint i) {\n  return p[2 * i]; //!\n}\n",
    ),
    fault(
        "through a method",
        "read of `x`",
        "out[i] = ((const device float4*)x)[i][2]; //!",
    ),
    fault(
        "threadgroup array",
        "out-of-bounds write to `small`",
        "threadgroup float small[32], next[64];\nnext[i] = 0;\nsmall[i] = 1; //!\nout[i] = 0;",
    ),
    fault(
        "own array",
        "out-of-bounds index 4 into `own`, which has 4 elements (thread 4 of",
        "float own[2][4] = {};\nown[0][i] = 1; //!\nout[i] = own[0][0];",
    ),
    fault(
        "a reference just past an array",
        "index 4 into `own`",
        "float own[4] = {};\nset(own[i]); //!\nout[i] = own[0];",
        "void set(thread float& value) { value = 1; }\n",
    ),
    fault(
        "an address further past an array",
        "index 5 into `own`, which has 4 elements",
        "float own[4] = {};\nout[i] = last(&own[i + 1]); //!",
        "float last(thread float* end) { return end[-1]; }\n",
    ),
    fault(
        "constant array",
        "index 2 into `table`",
        "out[i] = table[i]; //!",
        "constant float table[2] = {1, 2};\n",
        marks=slow,
    ),
    fault("vector index", "index 4 into", "float4 v = 1;\nout[i] = v[i]; //!", marks=slow),
    fault("null", "leads to no buffer", "device float* p = nullptr;\np[i] = 1; //!"),
    fault(
        "misaligned vector",
        "misaligned access to `x`: 16 bytes at byte 4, which is not a multiple of 16",
        "float4 v = *(const device float4*)(x + 1); //!\nout[i] = v.x;",
    ),
    fault("write to input", "write to the input `x`", "((device float*)x)[i] = 0; //!"),
    fault(
        "no barrier",
        "race on `s`: a read of 4 bytes at byte 0 after a write by thread 0",
        "threadgroup float s[64];\ns[i] = x[i];\nout[i] = s[0]; //!",
    ),
    fault(
        "wrong barrier flag",
        "race on `s`",
        "threadgroup float s[64];\ns[i] = x[i];\nthreadgroup_barrier(mem_flags::mem_device);\n"
        "out[i] = s[63 - i]; //!",
    ),
    fault(
        "simdgroup barrier between simdgroups",
        "race on `s`",
        "threadgroup float s[64];\ns[i] = x[i];\nsimdgroup_barrier(mem_flags::mem_threadgroup);\n"
        "out[i] = s[0]; //!",
    ),
    fault(
        "overwritten while read",
        "race on `s`: a write of 4 bytes at byte 0 after a read by thread",
        f"threadgroup float s[64];\ns[i] = x[i];\n{BARRIER}\nout[i] = simd_sum(s[0]);\n"
        "if (i == 63) s[0] = 5; //!",
    ),
    fault("two writers", "race on `out`: a write", "out[i / 2] = x[i]; //!"),
    fault(
        "two threadgroups",
        "after a write by another threadgroup (thread 0 of threadgroup (1, 0, 0))",
        "threadgroup_barrier(mem_flags::mem_device);\nout[i % 32] += x[i]; //!",
        threadgroup=(32, 1, 1),
        init_value=0,
    ),
    fault(
        "half of a word",
        "race on `s`: a read of 2 bytes at byte 2",
        "threadgroup uint s[1];\nif (i == 0) s[0] = 7;\nout[i] = ((threadgroup ushort*)s)[1]; //!",
        marks=slow,
    ),
    fault(
        "atomic against plain",
        "race on `count`",
        "threadgroup atomic_int count;\nif (i == 0) *(threadgroup int*)&count = 0;\n"
        "out[i] = atomic_fetch_add_explicit(&count, 1, memory_order_relaxed); //!",
        marks=slow,
    ),
    fault(
        "barrier skipped",
        "divergent barrier: thread 40 ended without reaching it",
        f"out[i] = 0;\nif (i >= 40) return;\n{BARRIER} //!",
    ),
    fault(
        "one barrier by two calls",
        "divergent barrier: thread 32 waits at another one",
        "if (i < 32) wait();\nelse wait();\nout[i] = 0;",
        f"void wait() {{\n  {BARRIER} //!\n}}\n",
    ),
    fault(
        "padding",
        "uninitialised read of `tile`: 4 bytes at byte 32",
        f"threadgroup float tile[8][9];\ntile[i / 8][i % 8] = x[i];\n{BARRIER}\n"
        "out[i] = tile[0][8]; //!",
    ),
    fault(
        "left by an earlier threadgroup",
        "uninitialised read of `s`",
        f"threadgroup float s;\nif (i == 0) s = 1;\n{BARRIER}\nout[i] = s; //!",
        threadgroup=(32, 1, 1),
    ),
    fault(
        "an initialiser is not relied on",
        "uninitialised read of `s`",
        "threadgroup float s[4] = {0};\nout[i] = s[1]; //!",
        marks=slow,
    ),
    fault(
        "half of a vector",
        "uninitialised read of `s`: 16 bytes",
        "threadgroup float4 s[64];\ns[i].xy = 1;\nfloat4 v = s[i]; //!",
    ),
    fault("output read first", "uninitialised read of `out`", "out[i] += x[i]; //!"),
    fault(
        "atomic without init_value",
        "uninitialised read of `out`",
        "atomic_fetch_add_explicit(&out[i], x[i], memory_order_relaxed); //!",
        atomic_outputs=True,
        marks=slow,
    ),
    fault(
        "accumulator never set",
        "uninitialised value stored in `out`",
        "float sum;\nfor (int k = 0; k < 4; k++) sum += x[k];\nout[i] = sum * 2; //!",
    ),
    fault(
        "matrix never set",
        "uninitialised value stored in `out`",
        "simdgroup_float8x8 a, c;\nsimdgroup_load(a, x);\n"
        "simdgroup_multiply_accumulate(c, a, a, c);\nsimdgroup_store(c, out); //!",
        grid=(32, 1, 1),
        marks=slow,
    ),
    fault(
        "shuffle from an inactive lane",
        "from an inactive lane",
        "out[i] = 0;\nif (i < 16) out[i] = simd_shuffle_down(x[i], 1); //!",
        marks=slow,
    ),
    fault("division", "integer division by zero (thread 3 of", "out[i] = 9 / (int(i) - 3); //!"),
    fault("remainder", "division by zero", "out[i] = (uint2(9) % uint2(i)).x; //!", marks=slow),
    fault(
        "division overflow",
        "division overflows",
        "out[i] = (INT_MIN + int(i)) / int(x[0] - 1); //!",
        marks=[slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps")],
    ),
    fault(
        "matrix past the end",
        "out-of-bounds read of `x`",
        "simdgroup_float8x8 a;\nsimdgroup_load(a, x, 9); //!",
    ),
    fault(
        "matrix in a branch",
        "it needs all 32 lanes, and 16 are active",
        "simdgroup_float8x8 a;\nif (i < 16) simdgroup_load(a, x); //!",
    ),
    fault(
        "matrix address by lane",
        "different addresses",
        "simdgroup_float8x8 a;\nsimdgroup_load(a, x + i, 0); //!",
        marks=slow,
    ),
    fault(
        "no return",
        "without its return",
        "out[i] = f(i);",
        "float f(uint i) { if (i < 9) return 1; } //!\n",
        marks=slow,
    ),
    fault("endless loop", "endless loop", "for (uint k = 8; k >= 0; k--) {} //!"),
]


@pytest.mark.parametrize(("words", "source", "header", "options"), FAULTS)
def test_a_fault_is_found_with_its_line(words, source, header, options):
    with pytest.raises(KernelFault) as caught:
        run(source, header, **options)
    assert words in str(caught.value)
    part, number, text = marked_line(source, header)
    assert f"\n  at {part} line {number}: {text}" in str(caught.value)


def test_a_race_names_both_lines():
    with pytest.raises(KernelFault, match=r"thread 0 at source line 3: s\[i\] = x\[i\];"):
        run("threadgroup float s[64];\ns[i] = x[i];\nout[i] = s[0];")


def test_an_output_that_is_not_all_written():
    with pytest.raises(
        KernelFault, match="`out` was never written in 16 of its 256 bytes, from byte 240"
    ):
        run("if (i < 60) out[i] = 1;")


def test_a_nan_that_came_in_is_not_taken_for_an_unset_variable():
    assert np.isnan(run("out[i] = x[i];", x=np.full(64, -1, np.int32).view(np.float32))).all()


def test_a_launch_after_a_fault_starts_afresh():
    source = f"threadgroup float s[64];\ns[i] = x[i];\n{BARRIER}\nout[i] = s[63 - i];"
    with pytest.raises(KernelFault, match="uninitialised"):
        run(source, grid=(63, 1, 1))
    assert run(source).tolist() == list(range(63, -1, -1))


def test_too_large_a_stack_is_the_emulators_limit():
    with pytest.raises(CannotEmulate, match="more stack"):
        run("float own[100000];\nown[i] = 1;\nout[i] = own[int(x[i])];")


@slow
def test_waiting_for_another_threadgroup_is_the_emulators_limit(monkeypatch):
    monkeypatch.setattr("autoresearch.backends.metal_mlx.emulator.launch.FUEL", 10_000)
    source = """if (i == 63) atomic_store_explicit(out, 1, memory_order_relaxed);
        while (atomic_load_explicit(out, memory_order_relaxed) == 0) {}"""
    with pytest.raises(CannotEmulate, match="waits on an atomic"):
        run(source, atomic_outputs=True, init_value=0, threadgroup=(32, 1, 1))
