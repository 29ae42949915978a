"""5x16 AVX2 tile that moves work to the add pipes with Winograd's inner-product identity.

Badly scaled inputs take the classical path.
"""

import numpy as np

from autoresearch.backends.cpu_c import c_function

SPACE = {"wr": [5, 4, 3, 0], "levels": [1, 0], "kc": [512, 256], "nc": [96, 128, 64], "group": [1, 4]}

SOURCE = r"""
#include <stdint.h>
#include <string.h>
#include <math.h>
#include <immintrin.h>

#define MC 1540
#define MIN(a,b) ((a)<(b)?(a):(b))
#define INL static inline __attribute__((always_inline))
#define NOINL static __attribute__((noinline))
#define LD _mm256_loadu_ps
#define ST _mm256_storeu_ps
#define BC _mm256_set1_ps
#define FMA _mm256_fmadd_ps
#define FNMA _mm256_fnmadd_ps
#define ZERO _mm256_setzero_ps()
#define PF1(p) _mm_prefetch((const char *)(p), _MM_HINT_T0)
#define PF2(p) _mm_prefetch((const char *)(p), _MM_HINT_T1)

/* A signed sum of blocks of one matrix. */
typedef struct { int n; int64_t off[2]; float s[2]; int add[2]; } Sum;
/* Five rows of two lines to prefetch. */
typedef struct { const float *p; int64_t ld; } Seg;

/* Two steps of depth. ymm10, 11: B's first row for accumulators x, y; ymm12, 13: its second row.
   The halves of the tile swap the roles x and y at every pair, to shorten the chains. */
#define LOADB(u,ox,oy) \
    "vmovaps 64*" #u "+" #ox "-128(%[b]),%%ymm10\n\t" \
    "vmovaps 64*" #u "+" #oy "-64(%[b]),%%ymm13\n\t" \
    "vmovaps 64*" #u "+" #ox "-64(%[b]),%%ymm12\n\t" \
    "vmovaps 64*" #u "+" #oy "-128(%[b]),%%ymm11\n\t"
#define LOADA(u,r) \
    "vbroadcastss 32*" #r "+4*" #u "-64(%[a]),%%ymm14\n\t" \
    "vbroadcastss 32*" #r "+4*" #u "-60(%[a]),%%ymm15\n\t"
#define PROW(u,r,x,y) LOADA(u,r) \
    "vfmadd231ps %%ymm10,%%ymm14,%" #x "\n\t" \
    "vfmadd231ps %%ymm11,%%ymm14,%" #y "\n\t" \
    "vfmadd231ps %%ymm12,%%ymm15,%" #x "\n\t" \
    "vfmadd231ps %%ymm13,%%ymm15,%" #y "\n\t"
#define WROW(u,r,x,y) LOADA(u,r) \
    "vfmadd231ps %%ymm10,%%ymm14,%" #x "\n\t" \
    "vaddps %%ymm13,%%ymm14,%%ymm14\n\t" \
    "vfmadd231ps %%ymm12,%%ymm15,%" #x "\n\t" \
    "vaddps %%ymm11,%%ymm15,%%ymm15\n\t" \
    "vfmadd231ps %%ymm14,%%ymm15,%" #y "\n\t"
#if WR >= 5
#define R1 WROW
#else
#define R1 PROW
#endif
#if WR >= 4
#define R3 WROW
#else
#define R3 PROW
#endif
#define ISW(r) (r == 1 ? WR >= 5 : r == 3 ? WR >= 4 : 1)
#define EVEN(u,P,Q,R) LOADB(u,0,32) P(u,0,0,1) Q(u,1,2,3) P(u,2,4,5) R(u,3,6,7) P(u,4,8,9)
#define ODD(u,P,Q,R) LOADB(u,32,0) P(u,0,1,0) Q(u,1,3,2) P(u,2,5,4) R(u,3,7,6) P(u,4,9,8)
#define BODY(P,Q,R) \
    __asm__ volatile(EVEN(0,P,Q,R) ODD(2,P,Q,R) EVEN(4,P,Q,R) ODD(6,P,Q,R) \
        : "+x"(c0), "+x"(c1), "+x"(c2), "+x"(c3), "+x"(c4), \
          "+x"(c5), "+x"(c6), "+x"(c7), "+x"(c8), "+x"(c9) \
        : [a] "r"(a), [b] "r"(b) : "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "memory")
#define EIGHT do { if (wino) { BODY(WROW,R1,R3); } else { BODY(PROW,PROW,PROW); } \
    a += 40; b += 128; } while (0)
#define INIT(r,x,y) if (ISW(r)) { x = BC(a[2 * r]) + LD(b); y = BC(a[2 * r + 1]) + LD(b + 8); }
#define ACC(r,x,y) { __m256 u = FMA(x, s, LD(o)), v = FMA(y, s, LD(o + 8)); \
    ST(o, u); ST(o + 8, v); o += ldc; }
#define SET(r,x,y) { ST(o, x * s); ST(o + 8, y * s); o += ldc; }
#define ALL(F) F(0,c0,c1) F(1,c2,c3) F(2,c4,c5) F(3,c6,c7) F(4,c8,c9)

/* Each panel starts with 16 floats that hold its correction terms. */
INL void tile(const int wino, const float *a, const float *b, float *c, int64_t ldc,
              int64_t k8, const Sum *C, const Seg *sg, int64_t ns) {
    __m256 c0 = ZERO, c1 = c0, c2 = c0, c3 = c0, c4 = c0, c5 = c0, c6 = c0, c7 = c0, c8 = c0, c9 = c0;
    if (wino) { ALL(INIT) }
    a += 16 + 16; b += 16 + 32;
    _Pragma("GCC unroll 1")
    for (; ns > 0 && k8 >= 5; ns--, sg++, k8 -= 5) {
        const float *p = sg->p;
        int64_t ld = sg->ld;
        _Pragma("GCC unroll 1")
        for (int q = 0; q < 5; q++) { PF2(p); PF2(p + 16); p += ld; EIGHT; }
    }
    _Pragma("GCC unroll 1")
    for (; k8 > 0; k8--) EIGHT;
    int nd = C->n;
    _Pragma("GCC unroll 1")
    for (int d = 0; d < nd; d++) {
        float *o = c + C->off[d];
        __m256 s = BC(C->s[d]);
        if (C->add[d]) { ALL(ACC) } else { ALL(SET) }
    }
}
NOINL void tile_w(const float *a, const float *b, float *c, int64_t ldc, int64_t k8,
                  const Sum *C, const Seg *sg, int64_t ns) { tile(1, a, b, c, ldc, k8, C, sg, ns); }
NOINL void tile_p(const float *a, const float *b, float *c, int64_t ldc, int64_t k8,
                  const Sum *C, const Seg *sg, int64_t ns) { tile(0, a, b, c, ldc, k8, C, sg, ns); }

#define TERMS(X) const int64_t o0 = X->off[0], o1 = X->off[1]; const __m256 s1 = BC(X->s[1]);
#define GET(p) (N > 1 ? FMA(LD((p) + o1), s1, LD((p) + o0)) : LD((p) + o0))
#define PFS(p) do { PF1((p) + o0); if (N > 1) PF1((p) + o1); } while (0)

/* Ragged depths and widths occur only in the classical path, with one term at offset 0. */
INL void pack_a_n(const int N, const Sum *A, const float *a, int64_t lda, float *d, int64_t mr, int64_t kc) {
    TERMS(A)
    for (int64_t r = 0; r < 5; r++) {
        float *o = d + r * 8;
        int64_t p = 0;
        if (r >= mr) {
            for (; p < kc; p += 8, o += 40) ST(o, ZERO);
            continue;
        }
        const float *s = a + r * lda;
        _Pragma("GCC unroll 4")
        for (; p + 8 <= kc; p += 8, o += 40) ST(o, GET(s + p));
        if (p < kc) for (int u = 0; u < 8; u++) o[u] = p + u < kc ? s[p + u] : 0.f;
    }
}
NOINL void pack_a(const Sum *A, const float *a, int64_t lda, float *d, int64_t mr, int64_t kc, int wino) {
    if (A->n == 1) pack_a_n(1, A, a, lda, d + 16, mr, kc);
    else pack_a_n(2, A, a, lda, d + 16, mr, kc);
    if (!wino) return;
    __m256 x[5] = {ZERO, ZERO, ZERO, ZERO, ZERO};
    const float *s = d + 16;
    for (int64_t p = 0; p < kc; p += 8, s += 40) {
        _Pragma("GCC unroll 5")
        for (int r = 0; r < 5; r++) {
            __m256 v = LD(s + r * 8);
            x[r] = FNMA(v, _mm256_permute_ps(v, 0xB1), x[r]);
        }
    }
    _Pragma("GCC unroll 5")
    for (int r = 0; r < 5; r++) {
        __m128 h = _mm256_castps256_ps128(x[r]) + _mm256_extractf128_ps(x[r], 1);
        d[2 * r] = h[2];       /* odd pairs: left half */
        d[2 * r + 1] = h[0];   /* even pairs: right half */
    }
}

INL void pack_b_n(const int N, const Sum *B, const float *b, int64_t ldb, float *d,
                  int64_t nc, int64_t kc, int64_t kp, int64_t sb, float scale) {
    TERMS(B)
    const __m256 sc = BC(scale);
    const int64_t ahead = 4 * ldb;
    for (int64_t p = 0; p < kp; p++) {
        float *o = d + p * 16;
        if (p >= kc) {
            for (int64_t j = 0; j < nc; j += 16, o += sb) memset(o, 0, 64);
            continue;
        }
        const float *s = b + p * ldb;
        int64_t j = 0;
        for (; j + 16 <= nc; j += 16, o += sb) {
            PFS(s + ahead + j);
            __m256 x = GET(s + j), y = GET(s + j + 8);
            ST(o, x * sc); ST(o + 8, y * sc);
        }
        PFS(s + ahead + nc - 1);
        if (j < nc) for (int u = 0; u < 16; u++) o[u] = j + u < nc ? s[j + u] : 0.f;
    }
}
NOINL void pack_b(const Sum *B, const float *b, int64_t ldb, float *d,
                  int64_t nc, int64_t kc, int64_t kp, int64_t sb, float scale, int wino) {
    if (B->n == 1) pack_b_n(1, B, b, ldb, d + 16, nc, kc, kp, sb, scale);
    else pack_b_n(2, B, b, ldb, d + 16, nc, kc, kp, sb, scale);
    if (!wino) return;
    for (int64_t j = 0; j < nc; j += 16, d += sb) {
        __m256 l0 = ZERO, l1 = l0, r0 = l0, r1 = l0;
        const float *s = d + 16;
        for (int64_t p = 0; p < kp; p += 8, s += 128) {
            r0 = FNMA(LD(s + 8), LD(s + 24), r0);
            l0 = FNMA(LD(s + 32), LD(s + 48), l0);
            r1 = FNMA(LD(s + 72), LD(s + 88), r1);
            l1 = FNMA(LD(s + 96), LD(s + 112), l1);
        }
        ST(d, l0 + l1); ST(d + 8, r0 + r1);
    }
}

static const Sum ONE = {1, {0}, {1.f}, {0}};

NOINL void product(const float *a, const float *b, float *c, float *work, int64_t m, int64_t n, int64_t k,
                   int64_t lda, int64_t ldb, const Sum *A, const Sum *B, const Sum *C0, float scale, int wino) {
    float *bp = (float *)(((uintptr_t)work + 63) & ~(uintptr_t)63);
    float *ap = bp + (KC + 1) * NC;
    float tmp[80] __attribute__((aligned(64)));
    Seg sg[KC / 8 + 32];
    for (int64_t ic = 0; ic < m; ic += MC) {
        int64_t mc = MIN(MC, m - ic);
        for (int64_t pc = 0; pc < k; pc += KC) {
            int64_t kc = MIN(KC, k - pc), k8 = (kc + 7) / 8, kp = k8 * 8;
            int64_t sb = (kp + 1) * 16, sa = kp * 5 + 16;
            Sum C = *C0;
            for (int d = 0; d < 2; d++) { C.s[d] /= scale; if (pc) C.add[d] = 1; }
            const float *as = a + ic * lda + pc;
            for (int64_t jc = 0; jc < n; jc += NC) {
                int64_t nc = MIN(NC, n - jc), nt = (nc + 15) / 16;
                pack_b(B, b + pc * ldb + jc, ldb, bp, nc, kc, kp, sb, scale, wino);
                int64_t total = jc ? (kp + 31) / 32 : A->n * (kc / 32 + 1);
                int64_t per = (total + nt - 1) / nt;
                int sh = A->n - 1;
                float *ag = ap;
                for (int64_t i0 = 0; i0 < mc; i0 += 5 * GROUP, ag += GROUP * sa) {
                    int64_t i1 = MIN(mc, i0 + 5 * GROUP);
                    float *ai = ag;
                    if (jc == 0)
                        for (int64_t i = i0; i < i1; i += 5, ai += sa)
                            pack_a(A, as + i * lda, lda, ai, MIN(5, mc - i), kc, wino);
                    for (int64_t t = 0; t < nt; t++) {
                        int64_t nr = MIN(16, nc - t * 16), e = MIN(total, (t + 1) * per);
                        const float *bt = bp + t * sb;
                        ai = ag;
                        for (int64_t i = i0; i < i1; i += 5, ai += sa) {
                            int64_t mr = MIN(5, mc - i), ns = C.n, g = i + 5 * GROUP < mc ? t * per : e;
                            float *ct = c + (ic + i) * ldb + jc + t * 16;
                            sg[0] = (Seg){ct + C.off[0], ldb};
                            sg[1] = (Seg){ct + C.off[1], ldb};
                            if (jc == 0)
                                for (; g < e; g++)
                                    sg[ns++] = (Seg){as + (i + 5 * GROUP) * lda + A->off[g & sh] + (g >> sh) * 32, lda};
                            else
                                for (; g < e; g++) sg[ns++] = (Seg){ai + GROUP * sa + g * 160, 32};
                            if (nr == 16 && mr == 5) {
                                (wino ? tile_w : tile_p)(ai, bt, ct, ldb, k8, &C, sg, ns);
                                continue;
                            }
                            (wino ? tile_w : tile_p)(ai, bt, tmp, 16, k8, &ONE, sg, ns);
                            for (int d = 0; d < C.n; d++)
                                for (int64_t r = 0; r < mr; r++) {
                                    float *o = ct + C.off[d] + r * ldb;
                                    for (int64_t u = 0; u < nr; u++)
                                        o[u] = (C.add[d] ? o[u] : 0.f) + C.s[d] * tmp[r * 16 + u];
                                }
                        }
                    }
                }
            }
        }
    }
}

/* The typical magnitude if all rows and columns are of like size, else 0. cols % 32 == 0. */
NOINL float magnitude(const float *x, int64_t rows, int64_t cols, float *cs) {
    const __m256 mask = _mm256_castsi256_ps(_mm256_set1_epi32(0x7fffffff));
    __m256 top = ZERO;
    float low = INFINITY, all = 0;
    memset(cs, 0, cols * sizeof(float));
    for (int64_t i = 0; i < rows; i++, x += cols) {
        __m256 s = ZERO;
        for (int64_t j = 0; j < cols; j += 32) {
            PF1(x + j + 768); PF1(x + j + 784);
            __m256 u = _mm256_and_ps(LD(x + j), mask), v = _mm256_and_ps(LD(x + j + 8), mask);
            __m256 w = _mm256_and_ps(LD(x + j + 16), mask), z = _mm256_and_ps(LD(x + j + 24), mask);
            top = _mm256_max_ps(top, _mm256_max_ps(_mm256_max_ps(u, v), _mm256_max_ps(w, z)));
            s += (u + v) + (w + z);
            ST(cs + j, LD(cs + j) + u); ST(cs + j + 8, LD(cs + j + 8) + v);
            ST(cs + j + 16, LD(cs + j + 16) + w); ST(cs + j + 24, LD(cs + j + 24) + z);
        }
        float mean = (((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]))) / cols;
        if (!(mean < 1e12f)) return 0;
        low = MIN(low, mean);
        all += mean;
    }
    for (int64_t j = 0; j < cols; j++) { float mean = cs[j] / rows; low = MIN(low, mean); }
    for (int u = 0; u < 8; u++) if (!(top[u] <= 12.f * low)) return 0;
    return low > 1e-12f ? all / rows : 0;
}

/* Each Strassen product: two (quadrant, sign) pairs; sign 0 means no second term. */
static const int TA[7][4] = {{0,1,3,1},{2,1,3,1},{0,1,0,0},{3,1,0,0},{0,1,1,1},{2,1,0,-1},{1,1,3,-1}};
static const int TB[7][4] = {{0,1,3,1},{0,1,0,0},{1,1,3,-1},{2,1,0,-1},{3,1,0,0},{0,1,1,1},{2,1,3,1}};
static const int TC[7][4] = {{0,1,3,1},{2,1,3,-1},{1,1,3,1},{0,1,2,1},{0,-1,1,1},{3,1,0,0},{0,1,0,0}};

static Sum split(const int *t, int64_t down, int64_t right) {
    Sum y = {0};
    for (int j = 0; j < 4; j += 2)
        if (t[j + 1]) {
            y.off[y.n] = (t[j] >> 1) * down + (t[j] & 1) * right;
            y.s[y.n++] = t[j + 1];
        }
    return y;
}

void gemm(const float *a, const float *b, float *c, float *work, int64_t m, int64_t n, int64_t k) {
    int fast = (WR || LEVELS) && m >= 512 && n >= 512 && k >= 512 && (m | n | k) % 64 == 0
               && n <= 8192 && k <= 8192;
    float ma = fast ? magnitude(a, m, k, work) : 0;
    float mb = ma > 0 ? magnitude(b, k, n, work) : 0;
    if (!(mb > 0)) {
        product(a, b, c, work, m, n, k, k, n, &ONE, &ONE, &ONE, 1.f, 0);
        return;
    }
    float scale = 1.f;   /* a power of two that brings b to the size of a */
    while (mb * scale > 1.42f * ma) scale *= 0.5f;
    while (mb * scale < 0.70f * ma) scale *= 2.f;
    if (!LEVELS) {
        product(a, b, c, work, m, n, k, k, n, &ONE, &ONE, &ONE, scale, WR > 0);
        return;
    }
    int seen[4] = {0};
    for (int p = 0; p < 7; p++) {
        Sum A = split(TA[p], m / 2 * k, k / 2);
        Sum B = split(TB[p], k / 2 * n, n / 2);
        Sum C = split(TC[p], m / 2 * n, n / 2);
        for (int d = 0; d < C.n; d++) { C.add[d] = seen[TC[p][2 * d]]; seen[TC[p][2 * d]] = 1; }
        product(a, b, c, work, m / 2, n / 2, k / 2, k, n, &A, &B, &C, scale, WR > 0);
    }
}
"""


def supports(case, params):
    if params["kc"] == 256:
        return params["nc"] == 128
    return True


def run(a, b, *, wr, levels, kc, nc, group):
    (m, k), n = a.shape, b.shape[1]
    c = np.empty((m, n), np.float32)
    work = np.empty((kc + 1) * nc + (min(m, 1540) + 10) * (kc + 4) + 1024, np.float32)
    c_function(SOURCE, "gemm", WR=wr, LEVELS=levels, KC=kc, NC=nc, GROUP=group)(a, b, c, work, m, n, k)
    return c
