"""What the emulator takes for Metal: valid idioms, invalid programs, and what it cannot run."""

import numpy as np
import pytest

from autoresearch.backends.metal_mlx.emulator import CannotEmulate

from .test_emulator import call, marked_line, mx, run

pytestmark = pytest.mark.emulator

i = np.arange(64)
lane, first = i % 32, i // 32 * 32
totals = np.repeat([496, 1520], 32)
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"

# Clang treats the body of a template differently.
TEMPLATES = [
    pytest.param([("T", mx.float32)], id="template"),
    pytest.param([], id="plain", marks=pytest.mark.slow),
]

# Expressions, each with its value in thread `i`. A group is compiled as one kernel.
EXPRESSIONS = {
    "vectors": {
        "float4(1, 2u, 3.0f, x[i]).w": i,
        "float4(float2(1, 2), half2(3, 4)).z": 3,
        "float4(1, v.xyz[2], v.xy).y": 3,
        "float4(7).z + float4().x + float4{}.y": 7,
        "static_cast<int4>(v * 1.5f).z + ((uint4)v).w": 8,
        "vec<half, 4>(v).y + half4(bfloat4(v)).z + bfloat4(2.5f).x * 2.0f": 10,
        "dot(v.wzyx, v) + dot(v.rg, v.ww)": 32,
        "(2 * v - v / 2 + 1).y + (-v).x": 3,
        "((uint2(i, 1) << 2 | 1) % 8).x": (4 * i + 1) % 8,
        "any(v > 3) + 2 * all(v > 3) + 4 * all(!(v < 0) && v == v)": 5,
        "select(v, -v, v > 2.0f).z + select(1.0f, 2.0f, i > 0)": np.where(i, -1, -2),
        "clamp(v, 2.0f, 3.0f).x + max(v, 2.5f).y + fma(v, v, 1).w + abs(int2(-3)).x": 24.5,
        "isnan(float2(1, NAN)).y + fast::exp2(v).z + precise::sqrt(v).w": 11,
        "length(float2(3, 4)) + cross(float3(1, 0, 0), float3(0, 1, 0)).z": 6,
        "as_type<uchar4>(0x04030201u).z + as_type<half2>(0x40003c00).y": 5,
        "((const device packed_float3*)x)[2].y + (((const device packed_float4*)x)[1] + v).w": 18,
        "((const device float4*)x)[i / 4][i % 4] + ((const device float4*)x)[1].zw.x": i + 6,
        "(i < 16 ? ((const device float4*)x)[i] : float4(-1)).x": np.where(i < 16, 4 * i, -1),
        "sizeof(float3) + sizeof(packed_float3) + alignof(half4) + alignof(packed_half4)": 38,
        "(float2x2(1, 2, 3, 4) * float2(1, 1)).y + transpose(float4x4(v, v, v, v))[2].x": 9,
        "vec<float, 8>(3)[7]": 3,
    },
    "scalars": {
        "half(2049.0f) + 1.0h + 0.5bf * 0.0f": 2048,
        "bfloat(256.0f) + bfloat(1.0f)": 256,
        "static_cast<half>(bfloat(3.0f)) + float(bfloat(half(2))) + float((bfloat)1.0h)": 6,
        "sizeof(1.0) + sizeof(exp(1.0h)) + sizeof(exp(1.0bf)) + sizeof(fast::exp(1.0h))": 12,
        "max(bfloat(2.0f), 3.0f) + saturate(bfloat(2.0f))": 4,
        "rsqrt(4.0f) + mix(0.0f, 4.0f, 0.25f) + sign(-2.0f) + fract(1.25f) + rint(2.5f)": 2.75,
        "precise::tanh(x[i] / 64) + log1p(x[i])": np.tanh(i / 64) + np.log1p(i),
        "ldexp(1.0f, 3) + powr(2.0f, 3.0f) + smoothstep(0.0f, 2.0f, 1.0f) + cospi(1.0f)": 15.5,
        "sizeof(1e3 * .5 * 0x1p-2 * 2. * T()) + max(x[i], 0.5)": 4 + np.maximum(i, 0.5),
        "1u << (i + 32)": 2.0**lane,
        "int(x[i] * 1e30f)": np.where(i, 2.0**31, 0),
        "popcount(0xf0u) + clz(ushort(1)) + ctz(8) + reverse_bits(1u << 31) + rotate(3u, 33u)": 29,
        "extract_bits(0xf0, 4, 4) + int(insert_bits(0u, 3u, 1, 2)) + int(mulhi(1u << 31, 8u))": 9,
        "addsat(uchar(200), uchar(100)) + min3(4, 2, 3) + absdiff(2u, 5u)": 260,
        "(madsat(~0ul, ~0ul, 1ul) == ~0ul) + 2 * (mulhi(~0ul, ~0ul) == ~1ul)": 3,
        "madsat(char(-100), char(2), char(1)) + mulhi(-4, 1 << 30)": -129,
        "isnan(fract(NAN + x[i])) + 2 * (fract(-1e-5h) < 1) + 4 * (fract(-1e-9f) < 1)": 7,
        "Limits<half>::finite_max + numeric_limits<char>::lowest()": 65376,
        "(complex64_t(1, 2) * complex64_t(3, 4)).imag + ceildiv(7, 2)": 14,
    },
    "collectives": {
        "simd_sum(x[i])": totals,
        "simd_max(float2(x[i], -x[i])).y + simd_min(int(i))": 0,
        "simd_sum(bfloat(1.0f)) + simd_shuffle(bfloat(x[i]), 3) * 1.0f": 35 + first,
        "simd_product(i % 32 < 3 ? 2 : 1) + simd_or(i) + simd_and(i) + simd_xor(i)": 39 + 2 * first,
        "simd_prefix_inclusive_sum(1) + 100 * simd_prefix_exclusive_sum(1)": 101 * lane + 1,
        "simd_shuffle_xor(x[i], 5)": i ^ 5,
        "simd_shuffle_down(x[i], 4)": np.where(lane < 28, i + 4, i),
        "simd_shuffle_up(long(i), 4)": np.where(lane < 4, i, i - 4),
        "simd_shuffle_rotate_down(i, 1)": first + (lane + 1) % 32,
        "simd_shuffle_and_fill_up(x[i], -x[i], 2)": np.where(lane < 2, -i - 30, i - 2),
        "simd_shuffle_and_fill_down(x[i], -x[i], 1, 8)": np.where(i % 8 == 7, 7 - i, i + 1),
        "simd_broadcast(i, 7) + simd_broadcast_first(i)": 2 * first + 7,
        "simd_any(i == 3) + 2 * simd_all(i > 3) + 4 * simd_is_first()": 1
        + i // 32
        + 4 * (lane == 0),
        "(simd_vote::vote_t)simd_ballot(i % 32 < 3) + simd_active_threads_mask().all()": 8,
        "quad_sum(i) + quad_broadcast(i, 1)": i // 4 * 20 + 7,
        "quad_shuffle_xor(i, 1) + quad_max(i)": (i ^ 1) + (i | 3),
        "i % 2 ? simd_sum(1) : -simd_sum(2)": np.where(i % 2, 16, -32),
    },
}


@pytest.mark.parametrize("group", EXPRESSIONS)
def test_expressions(group):
    cases = EXPRESSIONS[group]
    lines = [f"out[{row} * 64 + i] = float({text});" for row, text in enumerate(cases)]
    out = run(
        "\n".join(["float4 v(1, 2, 3, 4);", *lines]),
        shape=(len(cases), 64),
        template=[("T", mx.float32)],
    )
    for row, (text, expected) in zip(out, cases.items(), strict=True):
        np.testing.assert_allclose(row, expected, rtol=1e-6, err_msg=text)


def idiom(name, expected, source, header="", **options):
    return pytest.param(expected, source, header, options, id=name)


IDIOMS = [
    idiom(
        "assigning to vectors anywhere",
        i + np.tile([11, 9, 2, 5], 16),
        f"""threadgroup float4 s[16];
        if (i < 16) {{
          float4 v = {{0.0f}}, two = {{1, 2}};
          v.zw += two.xy + two.zw;
          v[3]++;
          s[i] = ((const device float4*)x)[i];
          s[i].yx = s[i].xy + 10;
          s[i] += v;
          s[i][2] += 1;
          s[i].a += 2;
        }}
        {BARRIER}
        if (i < 16) *reinterpret_cast<device packed_float4*>(out + 4 * i) = s[i];""",
    ),
    idiom(
        "the address just past an array",
        20,
        """float a[4] = {1, 2, 3, 4}, total = sum(&a[0], &a[4]);
        for (thread float* p = a; p != &a[4]; p++) total += *p;
        out[i] = total + (&a[4] - a) - 4;""",
        """float sum(thread float* p, thread float* end) {
          return p == end ? 0 : p[0] + p[1] + end[-2] + end[-1];
        }
        """,
    ),
    idiom(
        "a postfix step gives the vector as it was",
        2,
        "float2 up = 1e-9f, down = up;\nout[i] = all(up++ == 1e-9f) + all(down-- == 1e-9f);",
    ),
    idiom(
        "structs in any address space",
        4 * (i // 2) + 1 + 3,
        f"""threadgroup Pair<float> s[32];
        if (i < 32) s[i] = ((const device Pair<float>*)x)[i];
        {BARRIER}
        const auto own = s[i / 2];
        out[i] = (own.sum() + s[i / 2].sum()) / 2 + offsets.sum();""",
        """template <typename T> struct Pair {
          T parts[2];
          T sum() const thread { return parts[0] + parts[1]; }
          T sum() const threadgroup { return parts[0] + parts[1]; }
          T sum() const constant { return parts[0] + parts[1]; }
        };
        constant Pair<float> offsets = {{1, 2}};
        """,
    ),
    idiom(
        "the padding inside a struct need not be written",
        i + 3,
        """threadgroup float3 points[64];
        threadgroup Best best[64];
        threadgroup float* rows[2] = {(threadgroup float*)points, (threadgroup float*)best};
        points[i].x = points[i].y = points[i].z = 1;
        best[i].value = x[i];
        best[i].index = 1;
        const float3 point = points[i];
        const Best own = best[i];
        out[i] = point.z + own.value + own.index + rows[0][4 * i];""",
        "struct Best { float value; ushort index; };\n",
    ),
    idiom(
        "helpers and declarations",
        2 * i + 13,
        """DECLARE(s);
        typedef threadgroup float Shared;
        using Source = const device float*;
        Shared* mine = s + i;
        Source from = x;
        threadgroup float *const again = mine;
        alignas(16) threadgroup metal::vec<half, 2> pairs[N * 2];
        static constexpr int STEP = 2;
        array<float, 2> own = {1, 2};
        thread float* last = &own[1];
        *mine = get(from, i) + get(table, 1);
        pairs[i] = 1;
        bump(*last, STEP);
        MLX_MTL_PRAGMA_UNROLL
        for (auto k = 0; k < 1; k++) out[i] = *again + own[1] + pairs[i].y;
        out[i] += pick(s, i) - 8;""",
        """#include <metal_stdlib>
        #include <metal_simdgroup_matrix>
        using namespace metal;
        #define DECLARE(name) threadgroup float name[64]
        constant constexpr float table[] = {4, 8}; // threadgroup float comment[2];
        METAL_FUNC float get(const device float* p, uint i) { return p[i]; }
        METAL_FUNC float get(constant float* p, uint i) { return p[i]; }
        static inline float pick(threadgroup float s[64], uint i) { return s[i]; }
        inline void bump(thread float& value, int by) { value += by; }
        """,
        template=[("N", 32)],
    ),
    idiom(
        "lanes meet again after a branch, in a loop and a helper",
        2 * (32 + np.where(lane < 8, 8, 0)) + 32 + np.where(lane < 4, 0, 28),
        """int total = 0, k = 0;
        while (k++ < 2) {
          total += count();
          if (i % 32 >= 8) continue;
          total += count();
        }
        for (uint n = 0; n < i % 32 / 4 && n < 1; n++) total += count();
        out[i] = total + count();""",
        "int count() { return simd_sum(1); }\n",
    ),
    idiom(
        "a reduction through threadgroup memory, reusing it",
        2016,
        f"""threadgroup float s[32];
        if (i < 32) s[i] = 0;
        {BARRIER}
        s[i / 32] = simd_sum(x[i]);
        {BARRIER}
        if (i < 32) {{
          float total = simd_sum(s[i]);
          if (i == 0) s[1] = total;
        }}
        {BARRIER}
        out[i] = s[1];""",
    ),
    idiom(
        "choosing between threadgroup arrays",
        np.where(i > 3, 2, 1),
        """threadgroup float a[64], b[64];
        threadgroup float* p = x[i] > 3 ? a : b;
        p[i] = 1;
        out[i] = p[i] + (p == a);""",
    ),
    idiom(
        "barriers order their own memory",
        (63 - i) ^ 1,
        """threadgroup float s[64];
        s[i] = x[i];
        simdgroup_barrier(mem_flags::mem_threadgroup);
        out[i] = s[i ^ 1];
        threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup);
        float other = out[63 - i];
        threadgroup_barrier(mem_flags::mem_none);
        out[i] = other;""",
    ),
    idiom(
        "atomics",
        np.r_[2016, 63, 32 * 64, [0] * 61],
        f"""constexpr auto relaxed = memory_order_relaxed;
        threadgroup atomic_uint count;
        if (i % 32 == 0) atomic_store_explicit(&count, 0, relaxed);
        {BARRIER}
        atomic_fetch_add_explicit(&count, 1, relaxed);
        {BARRIER}
        atomic_fetch_add_explicit(out, x[i], relaxed);
        float seen = atomic_load_explicit(out + 1, relaxed);
        while (seen < x[i] &&
               !atomic_compare_exchange_weak_explicit(out + 1, &seen, x[i], relaxed, relaxed)) {{}}
        atomic_fetch_add_explicit(&out[2], atomic_load_explicit(&count, relaxed), relaxed);""",
        atomic_outputs=True,
        init_value=0,
        threadgroup=(32, 1, 1),
    ),
    idiom(
        "the lanes' elements of a matrix",
        np.ravel(
            [(8 * (n // 16 * 4 + n // 2 % 4) + (n & 8) // 2 + n % 2 * 2) + i[:2] for n in i[:32]]
        ),
        """simdgroup_float8x8 m;
        simdgroup_load(m, x);
        ((device float2*)out)[i] = reinterpret_cast<thread float2&>(m.thread_elements());""",
        grid=(32, 1, 1),
    ),
]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(("expected", "source", "header", "options"), IDIOMS)
def test_idioms(expected, source, header, options, template):
    out = run(source, header, **({"template": template} | options))
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    "name", ["bfloat16", *(pytest.param(n, marks=pytest.mark.slow) for n in ("float16", "float32"))]
)
def test_simdgroup_matrices(name):
    source = """
        simdgroup_matrix<T, 8, 8> left, right;
        simdgroup_load(left, a, 16, ulong2(8, 4));
        simdgroup_load(right, a, 16, ulong2(2, 1), true);
        auto sum = make_filled_simdgroup_matrix<float, 8>(0.5f);
        simdgroup_multiply_accumulate(sum, left, right, sum);
        simdgroup_multiply(sum, sum, simdgroup_float8x8(2.0f));
        simdgroup_store(sum, out, 16);
        simdgroup_store(sum, out + 8, 16, 0, true);"""
    a = np.random.default_rng(0).integers(-99, 99, (12, 16))
    dtype = getattr(mx, name)
    inputs = {"a": mx.array(a).astype(dtype)}
    out = call(source, inputs=inputs, shape=(8, 16), grid=(32, 1, 1), template=[("T", dtype)])
    product = 2 * a[4:, 8:] @ a[1:9, 2:10].T + 1
    np.testing.assert_array_equal(out, np.hstack([product, product.T]))


INVALID = [
    ("out[i] = y[i]; //!", "", "undeclared identifier 'y'"),
    ("out[i] = expf(x[i]); //!", "", "undeclared identifier 'expf'"),
    ("out[i] = erf(x[i]); //!", "", "undeclared identifier 'erf'"),
    ("__syncthreads(); //!", "", "undeclared identifier"),
    ("out[i] = std::max(1, 2); //!", "", "'std'"),
    ("out[i] = 1 //!\nout[0] = 2;", "", "expected ';'"),
    ("x[i] = 0; //!", "", "read-only"),
    ("double d = x[i]; //!", "", "'double' is not supported"),
    ("out[i] = (long long)i; //!", "", "'long long' is not supported"),
    ("int half = 32; //!", "", "error"),
    ("float own[i]; //!", "", "variable length array"),
    ("out[i] = max(x[i], 0); //!", "", "ambiguous"),
    ("out[i] = min(i, 5); //!", "", "ambiguous"),
    ("bfloat b = x[i]; //!", "", "cannot implicitly convert"),
    ("half h = bfloat(1); //!", "", "'bfloat'"),
    ("bfloat4 b = bfloat4(1) * x[i]; //!", "", "bfloat"),
    ("half4 h = float4(1); //!", "", "no viable conversion"),
    ("float4 v = float4(1, 2, 3); //!", "", "no matching constructor"),
    ("out[i] = float2(1).z; //!", "", "no member named 'z'"),
    ("out[i] = float2(1).xyz.x; //!", "", "exceeds"),
    ("float2 v;\nv.xx = float2(1); //!", "", "duplicate components"),
    ("if (float2(1) < 2) out[i] = 0; //!", "", "not contextually convertible to 'bool'"),
    ("float2 v;\nthread float* p = &v[0]; //!", "", "cannot bind to a vector element"),
    ("float2 v;\nf(v.x); //!", "void f(thread float& v) {}\n", "cannot bind to a vector element"),
    ("out[i] = as_type<float>(1.0h); //!", "", "same size"),
    ("out[i] = simd_sum(long2(i)).x; //!", "", "no matching function"),
    ("float own;\nfloat* p = &own; //!", "", "explicit address space"),
    ("", "void f(float& v) {} //!\n", "explicit address space"),
    ("out[i] = *(const float*)x; //!", "", "explicit address space"),
    ("thread float* p = out; //!", "", "from the device to the thread address space"),
    ("f(out[i]); //!", "void f(thread float& v) {}\n", "from the device to the thread"),
    ("auto p = (threadgroup float*)out; //!", "", "from the device to the threadgroup"),
    ("threadgroup float s[4];\ndevice float* p = s; //!", "", "cannot initialize"),
    ("f();", "void f() {\n  threadgroup float s[4]; //!\n}\n", "only in a kernel function"),
    ("", "const float scale = 2; //!\n", "must reside in constant address space"),
    ("", "constexpr int TILE = 2; //!\n", "must reside in constant address space"),
    ("constant float c = 1; //!", "", "address space"),
    ("static int calls; //!", "", "cannot be declared static"),
    ("auto f = [](int a) { return a; }; //!", "", "lambda"),
    ("goto end; //!\nend:;", "", "'goto'"),
    ("simdgroup_matrix<float, 16, 16> m; //!", "", "8x8"),
    ("simdgroup_half8x8 m;\nsimdgroup_load(m, x); //!", "", "no matching function"),
    ("float own[64];\nsimdgroup_float8x8 m;\nsimdgroup_load(m, own); //!", "", "no matching"),
    ("threadgroup atomic<half> a; //!", "", "no such atomic type"),
    ("threadgroup_barrier(); //!", "", "no matching function"),
    ("", "#include <cmath> //!\n", "file not found"),
]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(("source", "header", "words"), INVALID)
def test_invalid_programs_are_refused_with_their_line(source, header, words, template):
    with pytest.raises(RuntimeError) as caught:
        run(source, header, template=template)
    assert type(caught.value) is RuntimeError
    opening, error, text = str(caught.value).split("\n")[:3]
    part, number, line = marked_line(source, header)
    assert opening == "[metal::Device] Unable to build metal library from source"
    assert error.startswith(f"{part}:{number}: error: ")
    assert words in error
    assert text.strip() == line


def test_a_header_that_ends_in_a_comment_swallows_the_signature():
    with pytest.raises(RuntimeError, match="Unable to build"):
        run("out[i] = 0;", "// no newline")


def test_too_many_buffers():
    with pytest.raises(RuntimeError, match=r"Unable to build(.|\n)*'buffer' attribute"):
        call("out[0] = 0;", inputs={f"x{n}": 1 for n in range(31)})


BEYOND = [
    ("threadgroup array<float, 4> s;\nthreadgroup float* p = &s[0];", "", "cannot initialize"),
    ("out[i] = ldexp(float2(1), int2(1)).x;", "", "ldexp"),
    ("threadgroup float s = x[0];\nout[i] = s;", "", "initialiser"),
    ("threadgroup float s[4], *p = s;", "", "a pointer declared with a threadgroup variable"),
    ("threadgroup float *p, s[4];", "", "address space"),
    ("float4 v = {x[i]};", "", "use parentheses"),
    ("out[i] = unpack_unorm4x8_to_float(i).x;", "", "unpack_unorm4x8_to_float"),
    ("out[i] = metal::determinant(float2x2(1));", "", "determinant"),
    ("out[i] = reflect(float2(1), float2(1)).x;", "", "reflect"),
    ("", "void f(texture2d<float> t) {}\n", "texture2d"),
    ("", "#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>\n", "does not have"),
    ("", "constant bool on [[function_constant(0)]];\n", "function_constant"),
    ("out[i] = f(1);", 'float f(float) __asm("air.fast_exp.f32");\n', "assembly"),
    ("out[i] = elsewhere(1);", "float elsewhere(float);\n", "undefined symbol"),
    ("out[i] = float(CAST(1.0h));", "#define CAST(h) static_cast<bfloat>(h)\n", "static_cast"),
]


@pytest.mark.parametrize(("source", "header", "words"), BEYOND)
def test_what_is_not_emulated_is_not_called_wrong(source, header, words):
    with pytest.raises(CannotEmulate, match=r"^the emulator cannot run this: ") as caught:
        run(source, header)
    assert words in str(caught.value)


def test_a_launch_cannot_be_traced():
    with pytest.raises(CannotEmulate, match=r"mx\.compile"):
        mx.compile(lambda x: call("out[0] = x[0];", inputs={"x": x}, shape=(1,)))(mx.ones(8))
