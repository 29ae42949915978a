"""Packed 6x16 AVX2 product, with the cold reads prefetched under the arithmetic."""

import numpy as np

from autoresearch.backends.cpu_c import c_function

SPACE = {"kc": [512, 256, 344, 1024], "nc": [128, 256, 64, 192], "pfb": [512, 0], "nextb": [1, 0]}

SOURCE = r"""
#include <stdint.h>
#include <string.h>
#include <immintrin.h>

#define MC 1536
#define MIN(a,b) ((a)<(b)?(a):(b))
#define S_(x) #x
#define S(x) S_(x)
#define INL static inline __attribute__((always_inline))
#define LD _mm256_loadu_ps
#define ST _mm256_storeu_ps
#define PF1(p) _mm_prefetch((const char *)(p), _MM_HINT_T0)
#define PF2(p) _mm_prefetch((const char *)(p), _MM_HINT_T1)

#if PFB
#define PB(u) "prefetcht0 " S(PFB) "+64*" #u "-128(%[b])\n\t"
#else
#define PB(u)
#endif
#define ROW(u,r,t,x,y) \
    "vbroadcastss 32*" #r "+4*" #u "-96(%[a]),%%ymm" #t "\n\t" \
    "vfmadd231ps %%ymm12,%%ymm" #t ",%" #x "\n\t" \
    "vfmadd231ps %%ymm13,%%ymm" #t ",%" #y "\n\t"
#define STEP4(u) \
    "vmovaps 64*" #u "-128(%[b]),%%ymm12\n\t" \
    "vmovaps 64*" #u "-96(%[b]),%%ymm13\n\t" \
    ROW(u,0,14,0,1) ROW(u,1,15,2,3) PB(u) ROW(u,2,14,4,5) ROW(u,3,15,6,7)
#define STEP6(u) STEP4(u) ROW(u,4,14,8,9) ROW(u,5,15,10,11)
#define BODY(T) do { \
    __asm__ volatile(T(0) T(1) T(2) T(3) T(4) T(5) T(6) T(7) \
        : "+x"(c0), "+x"(c1), "+x"(c2), "+x"(c3), "+x"(c4), "+x"(c5), \
          "+x"(c6), "+x"(c7), "+x"(c8), "+x"(c9), "+x"(c10), "+x"(c11) \
        : [a] "r"(a), [b] "r"(b) : "xmm12", "xmm13", "xmm14", "xmm15", "memory"); \
    a += 48; b += 128; } while (0)
#define OUT(r,x,y) do { float *o = c + r * ldc; \
    if (add) { x = _mm256_add_ps(x, LD(o)); y = _mm256_add_ps(y, LD(o + 8)); } \
    ST(o, x); ST(o + 8, y); } while (0)

/* pf: lines to prefetch, one per 8 steps of depth */
INL void tile(const int rows, const float *a, const float *b, float *c, int64_t ldc,
              int64_t k8, int add, const char **pf, int64_t npf) {
    __m256 c0 = _mm256_setzero_ps(), c1 = c0, c2 = c0, c3 = c0, c4 = c0, c5 = c0,
           c6 = c0, c7 = c0, c8 = c0, c9 = c0, c10 = c0, c11 = c0;
    a += 24; b += 32;
    int64_t q = 0;
    if (rows == 6) {
        int64_t e = MIN(k8, 6);
        const float *cp = c;
        _Pragma("GCC unroll 1")
        for (; q < e; q++) { PF1(cp); PF1(cp + 15); cp += ldc; BODY(STEP6); }
        e = MIN(k8, 6 + npf);
        _Pragma("GCC unroll 1")
        for (; q < e; q++) { PF2(pf[q - 6]); BODY(STEP6); }
        _Pragma("GCC unroll 1")
        for (; q < k8; q++) BODY(STEP6);
    } else {
        for (int r = 0; r < 4; r++) PF1(c + r * ldc + 15);
        _Pragma("GCC unroll 1")
        for (; q < k8; q++) BODY(STEP4);
    }
    OUT(0, c0, c1); OUT(1, c2, c3); OUT(2, c4, c5); OUT(3, c6, c7);
    if (rows == 6) { OUT(4, c8, c9); OUT(5, c10, c11); }
}

static __attribute__((noinline)) void tile6(const float *a, const float *b, float *c, int64_t ldc,
                                            int64_t k8, int add, const char **pf, int64_t npf) {
    tile(6, a, b, c, ldc, k8, add, pf, npf);
}
static __attribute__((noinline)) void tile4(const float *a, const float *b, float *c, int64_t ldc,
                                            int64_t k8, int add) {
    tile(4, a, b, c, ldc, k8, add, 0, 0);
}

static void pack_a(const float *a, int64_t lda, float *d, int64_t mr, int64_t kc) {
    int64_t p = 0;
    if (mr == 6)
        for (; p + 8 <= kc; p += 8, d += 48)
            for (int r = 0; r < 6; r++) ST(d + r * 8, LD(a + r * lda + p));
    for (; p < kc; p += 8, d += 48)
        for (int r = 0; r < 6; r++) {
            if (r >= mr) ST(d + r * 8, _mm256_setzero_ps());
            else if (p + 8 <= kc) ST(d + r * 8, LD(a + r * lda + p));
            else for (int u = 0; u < 8; u++) d[r * 8 + u] = p + u < kc ? a[r * lda + p + u] : 0.f;
        }
}

static void pack_b(const float *b, int64_t ldb, float *d, int64_t nc, int64_t kc, int64_t kp, int64_t sb) {
    for (int64_t p = 0; p < kp; p++) {
        float *o = d + p * 16;
        if (p >= kc) {
            for (int64_t j = 0; j < nc; j += 16, o += sb) memset(o, 0, 64);
            continue;
        }
        const float *s = b + p * ldb;
        int64_t j = 0;
        for (; j + 16 <= nc; j += 16, o += sb) {
            PF1(s + 6 * ldb + j);
            ST(o, LD(s + j)); ST(o + 8, LD(s + j + 8));
        }
        PF1(s + 6 * ldb + nc - 1);
        if (j < nc) for (int u = 0; u < 16; u++) o[u] = j + u < nc ? s[j + u] : 0.f;
    }
}

void gemm(const float *a, const float *b, float *c, float *work, int64_t m, int64_t n, int64_t k) {
    float *bp = (float *)(((uintptr_t)work + 63) & ~(uintptr_t)63);
    float *ap = bp + (KC + 1) * NC;
    float tmp[96] __attribute__((aligned(64)));
    const char *pf[KC / 8 + 32];
    for (int64_t ic = 0; ic < m; ic += MC) {
        int64_t mc = MIN(MC, m - ic);
        for (int64_t pc = 0; pc < k; pc += KC) {
            int64_t kc = MIN(KC, k - pc), k8 = (kc + 7) / 8, kp = k8 * 8, sb = (kp + 1) * 16;
            int add = pc > 0;
            const float *as = a + ic * k + pc;
            for (int64_t jc = 0; jc < n; jc += NC) {
                int64_t nc = MIN(NC, n - jc), nt = (nc + 15) / 16;
                pack_b(b + pc * n + jc, n, bp, nc, kc, kp, sb);
                int64_t j2 = jc + NC, p2 = pc;
                if (j2 >= n) { j2 = 0; p2 += KC; }
                int64_t brows = NEXTB && p2 < k ? MIN(KC, k - p2) : 0, bcol = 0;
                int64_t bw = MIN(NC, n - j2);
                const float *bn = b + p2 * n + j2;
                int64_t per = (kc / 16 + nt) / nt;   /* lines of each row of A, per tile */
                per = MIN(per, KC / 48 + 1);
                int64_t pl = MIN((kp * 6 / 16 + nt - 1) / nt, KC / 8);
                int64_t bstart = mc - 6 * (KC * (NC / 16 + 1) / (4 * nt) + 3);
                for (int64_t i = 0; i < mc; i += 6) {
                    int64_t mr = MIN(6, mc - i);
                    float *ai = ap + i * kp;
                    if (jc == 0) pack_a(as + i * k, k, ai, mr, kc);
                    for (int64_t t = 0; t < nt; t++) {
                        int64_t nr = MIN(16, nc - t * 16), np = 0;
                        float *ct = c + (ic + i) * n + jc + t * 16;
                        const float *bt = bp + t * sb;
                        if (jc == 0) {
                            const float *s = as + (i + 6) * k;
                            for (int64_t l = t * per; l < (t + 1) * per && l * 16 <= kc; l++)
                                for (int r = 0; r < 6; r++) pf[np++] = (const char *)(s + r * k + l * 16);
                        } else {
                            const float *s = ai + 6 * kp + t * pl * 16;
                            for (int64_t l = 0; l < pl; l++) pf[l] = (const char *)(s + l * 16);
                            np = pl;
                        }
                        if (i >= bstart)
                            for (int l = 0; l < 4 && brows > 0; l++) {
                                pf[np++] = (const char *)(bn + bcol);
                                bcol += 16;
                                if (bcol > bw) { bcol = 0; bn += n; brows--; }
                            }
                        if (nr == 16 && mr == 6) tile6(ai, bt, ct, n, k8, add, pf, np);
                        else if (nr == 16 && mr == 4) tile4(ai, bt, ct, n, k8, add);
                        else {
                            tile6(ai, bt, tmp, 16, k8, 0, pf, np);
                            for (int64_t r = 0; r < mr; r++)
                                for (int64_t u = 0; u < nr; u++)
                                    ct[r * n + u] = add ? ct[r * n + u] + tmp[r * 16 + u] : tmp[r * 16 + u];
                        }
                    }
                }
            }
        }
    }
}
"""


def supports(case, params):
    return 32768 <= params["kc"] * params["nc"] <= 98304


def run(a, b, *, kc, nc, pfb, nextb):
    (m, k), n = a.shape, b.shape[1]
    c = np.empty((m, n), np.float32)
    work = np.empty((kc + 1) * nc + (min(m, 1536) + 12) * kc + 1024, np.float32)
    c_function(SOURCE, "gemm", KC=kc, NC=nc, PFB=pfb, NEXTB=nextb)(a, b, c, work, m, n, k)
    return c
