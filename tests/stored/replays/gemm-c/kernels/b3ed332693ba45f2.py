"""Packed 6x16 AVX2 product under fused Strassen; badly scaled inputs take the classical path."""

import numpy as np

from autoresearch.backends.cpu_c import c_function

SPACE = {"levels": [1, 2], "kc": [512, 256], "nc": [128, 176, 256, 96], "pfd": [6, 3]}

SOURCE = r"""
#include <stdint.h>
#include <string.h>
#include <math.h>
#include <immintrin.h>

#define MC 1536
#define MIN(a,b) ((a)<(b)?(a):(b))
#define INL static inline __attribute__((always_inline))
#define NOINL static __attribute__((noinline))
#define LD _mm256_loadu_ps
#define ST _mm256_storeu_ps
#define BC _mm256_set1_ps
#define FMA _mm256_fmadd_ps
#define PF1(p) _mm_prefetch((const char *)(p), _MM_HINT_T0)
#define PF2(p) _mm_prefetch((const char *)(p), _MM_HINT_T1)

/* A signed sum of blocks of one matrix. */
typedef struct { int n; int64_t off[4]; float s[4]; int add[4]; } Sum;
/* Six rows of two lines to prefetch. */
typedef struct { const float *p; int64_t ld; } Seg;

#define ROW(u,r,t,x,y) \
    "vbroadcastss 32*" #r "+4*" #u "-96(%[a]),%%ymm" #t "\n\t" \
    "vfmadd231ps %%ymm12,%%ymm" #t ",%" #x "\n\t" \
    "vfmadd231ps %%ymm13,%%ymm" #t ",%" #y "\n\t"
#define STEP4(u) \
    "vmovaps 64*" #u "-128(%[b]),%%ymm12\n\t" \
    "vmovaps 64*" #u "-96(%[b]),%%ymm13\n\t" \
    ROW(u,0,14,0,1) ROW(u,1,15,2,3) ROW(u,2,14,4,5) ROW(u,3,15,6,7)
#define STEP6(u) STEP4(u) ROW(u,4,14,8,9) ROW(u,5,15,10,11)
#define BODY(T) do { \
    __asm__ volatile(T(0) T(1) T(2) T(3) T(4) T(5) T(6) T(7) \
        : "+x"(c0), "+x"(c1), "+x"(c2), "+x"(c3), "+x"(c4), "+x"(c5), \
          "+x"(c6), "+x"(c7), "+x"(c8), "+x"(c9), "+x"(c10), "+x"(c11) \
        : [a] "r"(a), [b] "r"(b) : "xmm12", "xmm13", "xmm14", "xmm15", "memory"); \
    a += 48; b += 128; } while (0)
#define ACC(r,x,y) if (rows == 6 || r < mr) { \
    __m256 u = FMA(x, s, LD(o)), v = FMA(y, s, LD(o + 8)); ST(o, u); ST(o + 8, v); o += ldc; }
#define SET(r,x,y) if (rows == 6 || r < mr) { ST(o, x * s); ST(o + 8, y * s); o += ldc; }
#define ALL(F) F(0,c0,c1) F(1,c2,c3) F(2,c4,c5) F(3,c6,c7) if (rows == 6) { F(4,c8,c9) F(5,c10,c11) }

INL void tile(const int rows, int64_t mr, const float *a, const float *b, float *c, int64_t ldc,
              int64_t k8, const Sum *C, const Seg *sg, int64_t ns) {
    __m256 c0 = _mm256_setzero_ps(), c1 = c0, c2 = c0, c3 = c0, c4 = c0, c5 = c0,
           c6 = c0, c7 = c0, c8 = c0, c9 = c0, c10 = c0, c11 = c0;
    a += 24; b += 32;
    _Pragma("GCC unroll 1")
    for (; ns > 0 && k8 >= 3; ns--, sg++, k8 -= 3) {
        const float *p = sg->p;
        int64_t ld = sg->ld;
        _Pragma("GCC unroll 1")
        for (int q = 0; q < 3; q++) {
            PF2(p); PF2(p + 16); p += ld;
            PF2(p); PF2(p + 16); p += ld;
            if (rows == 6) BODY(STEP6); else BODY(STEP4);
        }
    }
    _Pragma("GCC unroll 1")
    for (; k8 > 0; k8--) { if (rows == 6) BODY(STEP6); else BODY(STEP4); }
    int nd = C->n;
    _Pragma("GCC unroll 1")
    for (int d = 0; d < nd; d++) {
        float *o = c + C->off[d];
        __m256 s = BC(C->s[d]);
        if (C->add[d]) { ALL(ACC) } else { ALL(SET) }
    }
}

NOINL void tile6(const float *a, const float *b, float *c, int64_t ldc, int64_t k8,
                 const Sum *C, const Seg *sg, int64_t ns) {
    tile(6, 6, a, b, c, ldc, k8, C, sg, ns);
}
NOINL void tile4(int64_t mr, const float *a, const float *b, float *c, int64_t ldc, int64_t k8,
                 const Sum *C, const Seg *sg, int64_t ns) {
    tile(4, mr, a, b, c, ldc, k8, C, sg, ns);
}

#define TERMS(X) \
    const int64_t o0 = X->off[0], o1 = X->off[1], o2 = X->off[2], o3 = X->off[3]; \
    const __m256 s1 = BC(X->s[1]), s2 = BC(X->s[2]), s3 = BC(X->s[3]);
/* The first term of an operand always has sign +1. */
#define GET(p) ({ __m256 v_ = LD((p) + o0); \
    if (N > 1) v_ = FMA(LD((p) + o1), s1, v_); \
    if (N > 2) { v_ = FMA(LD((p) + o2), s2, v_); v_ = FMA(LD((p) + o3), s3, v_); } v_; })
#define PFS(p) do { PF1((p) + o0); if (N > 1) PF1((p) + o1); \
    if (N > 2) { PF1((p) + o2); PF1((p) + o3); } } while (0)

/* Ragged depths and widths occur only in the classical path, with one term at offset 0. */
INL void pack_a_n(const int N, const Sum *A, const float *a, int64_t lda, float *d, int64_t mr, int64_t kc) {
    TERMS(A)
    for (int64_t r = 0; r < 6; r++) {
        float *o = d + r * 8;
        int64_t p = 0;
        if (r >= mr) {
            for (; p < kc; p += 8, o += 48) ST(o, _mm256_setzero_ps());
            continue;
        }
        const float *s = a + r * lda;
        _Pragma("GCC unroll 4")
        for (; p + 8 <= kc; p += 8, o += 48) ST(o, GET(s + p));
        if (p < kc) for (int u = 0; u < 8; u++) o[u] = p + u < kc ? s[p + u] : 0.f;
    }
}
NOINL void pack_a(const Sum *A, const float *a, int64_t lda, float *d, int64_t mr, int64_t kc) {
    if (A->n == 1) pack_a_n(1, A, a, lda, d, mr, kc);
    else if (A->n == 2) pack_a_n(2, A, a, lda, d, mr, kc);
    else pack_a_n(4, A, a, lda, d, mr, kc);
}

INL void pack_b_n(const int N, const Sum *B, const float *b, int64_t ldb, float *d,
                  int64_t nc, int64_t kc, int64_t kp, int64_t sb) {
    TERMS(B)
    const int64_t ahead = (N > 2 ? (PFD + 1) / 2 : PFD) * ldb;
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
            ST(o, x); ST(o + 8, y);
        }
        PFS(s + ahead + nc - 1);
        if (j < nc) for (int u = 0; u < 16; u++) o[u] = j + u < nc ? s[j + u] : 0.f;
    }
}
NOINL void pack_b(const Sum *B, const float *b, int64_t ldb, float *d,
                  int64_t nc, int64_t kc, int64_t kp, int64_t sb) {
    if (B->n == 1) pack_b_n(1, B, b, ldb, d, nc, kc, kp, sb);
    else if (B->n == 2) pack_b_n(2, B, b, ldb, d, nc, kc, kp, sb);
    else pack_b_n(4, B, b, ldb, d, nc, kc, kp, sb);
}

static const Sum ONE = {1, {0}, {1.f}, {0}};

NOINL void product(const float *a, const float *b, float *c, float *work, int64_t m, int64_t n, int64_t k,
                   int64_t lda, int64_t ldb, const Sum *A, const Sum *B, const Sum *C0) {
    float *bp = (float *)(((uintptr_t)work + 63) & ~(uintptr_t)63);
    float *ap = bp + (KC + 1) * NC;
    float tmp[96] __attribute__((aligned(64)));
    Seg sg[KC / 8 + 32];
    const int keep = n > NC;   /* packed A is needed again */
    for (int64_t ic = 0; ic < m; ic += MC) {
        int64_t mc = MIN(MC, m - ic);
        for (int64_t pc = 0; pc < k; pc += KC) {
            int64_t kc = MIN(KC, k - pc), k8 = (kc + 7) / 8, kp = k8 * 8, sb = (kp + 1) * 16;
            Sum C = *C0;
            if (pc) for (int d = 0; d < 4; d++) C.add[d] = 1;
            const float *as = a + ic * lda + pc;
            for (int64_t jc = 0; jc < n; jc += NC) {
                int64_t nc = MIN(NC, n - jc), nt = (nc + 15) / 16;
                pack_b(B, b + pc * ldb + jc, ldb, bp, nc, kc, kp, sb);
                int64_t total = jc ? (kp + 31) / 32 : A->n * (kc / 32 + 1);
                int64_t per = (total + nt - 1) / nt;
                int sh = A->n >> 1, mask = A->n - 1;
                for (int64_t i = 0; i < mc; i += 6) {
                    int64_t mr = MIN(6, mc - i), g = i + 6 < mc ? 0 : total;
                    float *ai = keep ? ap + i * kp : ap;
                    if (jc == 0) pack_a(A, as + i * lda, lda, ai, mr, kc);
                    for (int64_t t = 0; t < nt; t++) {
                        int64_t nr = MIN(16, nc - t * 16), ns = 0, e = MIN(total, g + per);
                        float *ct = c + (ic + i) * ldb + jc + t * 16;
                        const float *bt = bp + t * sb;
                        _Pragma("GCC unroll 1")
                        for (; ns < C.n; ns++) sg[ns] = (Seg){ct + C.off[ns], ldb};
                        if (jc == 0)
                            for (; g < e; g++)
                                sg[ns++] = (Seg){as + (i + 6) * lda + A->off[g & mask] + (g >> sh) * 32, lda};
                        else
                            for (; g < e; g++) sg[ns++] = (Seg){ai + 6 * kp + g * 192, 32};
                        if (nr == 16 && mr == 6) tile6(ai, bt, ct, ldb, k8, &C, sg, ns);
                        else if (nr == 16 && mr <= 4) tile4(mr, ai, bt, ct, ldb, k8, &C, sg, ns);
                        else {
                            tile6(ai, bt, tmp, 16, k8, &ONE, sg, ns);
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

/* Strassen mixes rows and columns, so it needs all of them to be of like size. cols % 32 == 0. */
NOINL int well_scaled(const float *x, int64_t rows, int64_t cols, float *cs) {
    const __m256 mask = _mm256_castsi256_ps(_mm256_set1_epi32(0x7fffffff));
    __m256 top = _mm256_setzero_ps();
    float low = INFINITY;
    memset(cs, 0, cols * sizeof(float));
    for (int64_t i = 0; i < rows; i++, x += cols) {
        __m256 s = _mm256_setzero_ps();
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
        if (!(mean < 1e15f)) return 0;
        low = MIN(low, mean);
    }
    for (int64_t j = 0; j < cols; j++) { float mean = cs[j] / rows; low = MIN(low, mean); }
    for (int u = 0; u < 8; u++) if (!(top[u] <= 12.f * low)) return 0;
    return low > 1e-15f;
}

/* Each product: two (quadrant, sign) pairs; sign 0 means no second term. */
static const int TA[7][4] = {{0,1,3,1},{2,1,3,1},{0,1,0,0},{3,1,0,0},{0,1,1,1},{2,1,0,-1},{1,1,3,-1}};
static const int TB[7][4] = {{0,1,3,1},{0,1,0,0},{1,1,3,-1},{2,1,0,-1},{3,1,0,0},{0,1,1,1},{2,1,3,1}};
static const int TC[7][4] = {{0,1,3,1},{2,1,3,-1},{1,1,3,1},{0,1,2,1},{0,-1,1,1},{3,1,0,0},{0,1,0,0}};

static Sum split(Sum x, const int *t, int64_t down, int64_t right) {
    Sum y = {0};
    for (int i = 0; i < x.n; i++)
        for (int j = 0; j < 4; j += 2)
            if (t[j + 1]) {
                y.off[y.n] = x.off[i] + (t[j] >> 1) * down + (t[j] & 1) * right;
                y.s[y.n++] = x.s[i] * t[j + 1];
            }
    return y;
}

void gemm(const float *a, const float *b, float *c, float *work, int64_t m, int64_t n, int64_t k) {
    int fast = m >= 512 && n >= 512 && k >= 512 && (m | n | k) % 64 == 0 && n <= 8192 && k <= 8192;
    if (!(fast && well_scaled(a, m, k, work) && well_scaled(b, k, n, work))) {
        product(a, b, c, work, m, n, k, k, n, &ONE, &ONE, &ONE);
        return;
    }
    int64_t seen[16];
    int nseen = 0;
    for (int p = 0; p < (LEVELS == 1 ? 7 : 49); p++) {
        Sum A = ONE, B = ONE, C = ONE;
        for (int l = 1; l <= LEVELS; l++) {
            int q = l == LEVELS ? p % 7 : p / 7;
            A = split(A, TA[q], (m >> l) * k, k >> l);
            B = split(B, TB[q], (k >> l) * n, n >> l);
            C = split(C, TC[q], (m >> l) * n, n >> l);
        }
        for (int d = 0; d < C.n; d++) {
            for (int s = 0; s < nseen; s++) if (seen[s] == C.off[d]) C.add[d] = 1;
            if (!C.add[d]) seen[nseen++] = C.off[d];
        }
        product(a, b, c, work, m >> LEVELS, n >> LEVELS, k >> LEVELS, k, n, &A, &B, &C);
    }
}
"""


def supports(case, params):
    if params["levels"] == 2 and params["kc"] != 256:
        return False
    return 32768 <= params["kc"] * params["nc"] <= 98304


def run(a, b, *, levels, kc, nc, pfd):
    (m, k), n = a.shape, b.shape[1]
    c = np.empty((m, n), np.float32)
    work = np.empty((kc + 1) * nc + (min(m, 1536) + 12) * kc + 1024, np.float32)
    c_function(SOURCE, "gemm", LEVELS=levels, KC=kc, NC=nc, PFD=pfd)(a, b, c, work, m, n, k)
    return c
