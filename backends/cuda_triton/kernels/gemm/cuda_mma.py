"""A GEMM in CUDA C++ for Ampere and later: `cp.async`, `ldmatrix` and `mma.sync`.

Copies run several tiles ahead in shared memory, and each warp's fragments one step ahead in
registers. Tiles are swizzled against bank conflicts, and visited in bands of `group` tile rows to
share operands in L2. Ragged edges are copied as zeros, but rows must be multiples of 16 bytes.
"""

import torch

from autoresearch.backends.cuda_triton import cuda_kernel

SPACE = {
    "block_m": [128, 256, 64, 32, 16],
    "block_n": [128, 256, 64, 32],
    "block_k": [32, 64, 128],
    "warps_m": [2, 4, 1],
    "warps_n": [2, 4],
    "stages": [4, 3, 6],
    "group": [8, 16],
}

SOURCE = r"""
constexpr int THREADS = 32 * WARPS_M * WARPS_N, STEPS = BLOCK_K / 16;
constexpr int WARP_M = BLOCK_M / WARPS_M, WARP_N = BLOCK_N / WARPS_N;

// ROWS x COLS elements in shared memory, in chunks of eight.
template <int ROWS, int COLS> struct Tile {
    static constexpr int CHUNKS = COLS / 8, ROWS_A_PASS = THREADS / CHUNKS;
    uint4 chunks[ROWS * CHUNKS];

    // The same chunk of eight rows in a row falls in eight different groups of banks.
    uint4* at(int row, int chunk) {
        return &chunks[row * CHUNKS + (chunk ^ (CHUNKS < 8 ? row / 2 & 3 : row & 7))];
    }

    template <typename Visit> void for_own_chunks(Visit visit) {
#pragma unroll
        for (int pass = 0; pass * ROWS_A_PASS < ROWS; ++pass) {
            unsigned row = pass * ROWS_A_PASS + threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
            if (ROWS % ROWS_A_PASS == 0 || row < ROWS) visit(at(row, chunk), row, 8 * chunk);
        }
    }

    // Start to copy from (top, left) of a matrix of height x width.
    void fetch(const T* matrix, int top, int left, int height, int width) {
        const T* corner = matrix + (long long)top * width + left;
        for_own_chunks([&](uint4* chunk, int row, int col) {
            int bytes = row < height - top && col < width - left ? 16 : 0;
            asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                :: "r"(unsigned(__cvta_generic_to_shared(chunk))),
                   "l"(corner + ((long long)row * width + col)), "r"(bytes));
        });
    }
};

struct Stage {
    Tile<BLOCK_M, BLOCK_K> a;
    Tile<LINEAR ? BLOCK_N : BLOCK_K, LINEAR ? BLOCK_K : BLOCK_N> b;
};

#define LDMATRIX(KIND, r, chunk) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" KIND ".shared.b16 {%0, %1, %2, %3}, [%4];" \
        : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) \
        : "r"(unsigned(__cvta_generic_to_shared(chunk))))

// A warp's operands for 16 values of k, in squares of 16 x 16.
struct Fragments {
    unsigned a[WARP_M / 16][4], b[WARP_N / 16][4];

    void load(Stage& stage, int step, int top, int left) {
        int lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < WARP_M / 16; ++i)
            LDMATRIX("", a[i], stage.a.at(top + 16 * i + lane % 16, 2 * step + lane / 16));
#pragma unroll
        for (int j = 0; j < WARP_N / 16; ++j) {
            int col = left + 16 * j + lane / 16 * 8;
            if (LINEAR) LDMATRIX("", b[j], stage.b.at(col + lane % 8, 2 * step + lane / 8 % 2));
            else LDMATRIX(".trans", b[j], stage.b.at(16 * step + lane % 16, col / 8));
        }
    }
};

void multiply(float* sums, const unsigned* a, const unsigned* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

template <int IN_FLIGHT> void await_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(IN_FLIGHT) : "memory");
    __syncthreads();
}

extern "C" __global__ __launch_bounds__(THREADS)
void gemm(const T* a, const T* b, const T* bias, T* c, int m, int n, int k) {
    extern __shared__ Stage stages[];
    __builtin_assume(k > 0);
    int band_tiles = GROUP * ((n - 1) / BLOCK_N + 1), place = blockIdx.x % band_tiles;
    int band = blockIdx.x / band_tiles * GROUP, height = min(GROUP, (m - 1) / BLOCK_M + 1 - band);
    int top = (band + place % height) * BLOCK_M, left = place / height * BLOCK_N;
    int warp = threadIdx.x / 32, warp_top = warp / WARPS_N * WARP_M;
    int warp_left = warp % WARPS_N * WARP_N;

    auto fetch = [&](int stage, int depth) {
        stages[stage].a.fetch(a, top, depth, m, k);
        if (LINEAR) stages[stage].b.fetch(b, left, depth, n, k);
        else stages[stage].b.fetch(b, depth, left, k, n);
        asm volatile("cp.async.commit_group;");
    };
    for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage, stage * BLOCK_K);
    await_copies<STAGES - 2>();

    float sums[WARP_M / 16][WARP_N / 8][4] = {};
    Fragments fragments[2];
    fragments[0].load(stages[0], 0, warp_top, warp_left);
    for (int depth = 0, reading = 0, spare = STAGES - 1; depth < k; depth += BLOCK_K) {
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            if (step == STEPS - 1) {  // All of this stage is now in registers, so it is free.
                await_copies<STAGES - 2>();
                spare = reading, reading = reading == STAGES - 1 ? 0 : reading + 1;
            }
            Fragments &now = fragments[step % 2], &next = fragments[1 - step % 2];
            next.load(stages[reading], (step + 1) % STEPS, warp_top, warp_left);
            if (step == 0) fetch(spare, depth + (STAGES - 1) * BLOCK_K);
#pragma unroll
            for (int i = 0; i < WARP_M / 16; ++i)
#pragma unroll
                for (int j = 0; j < WARP_N / 8; ++j)
                    multiply(sums[i][j], now.a[i], now.b[j / 2] + j % 2 * 2);
        }
    }

    // A lane holds pairs from many rows. Through shared memory they leave as whole rows.
    await_copies<0>();
    auto& result = *reinterpret_cast<Tile<BLOCK_M, BLOCK_N>*>(stages);
    struct alignas(4) Pair { T x, y; };
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < WARP_N / 8; ++j) {
        int col = left + warp_left + 8 * j + lane % 4 * 2;
        Pair added = bias && col < n ? *reinterpret_cast<const Pair*>(bias + col) : Pair{0.f, 0.f};
#pragma unroll
        for (int i = 0; i < WARP_M / 8; ++i) {
            const float* pair = sums[i / 2][j] + i % 2 * 2;
            uint4* chunk = result.at(warp_top + 8 * i + lane / 4, warp_left / 8 + j);
            reinterpret_cast<Pair*>(chunk)[lane % 4] =
                {pair[0] + float(added.x), pair[1] + float(added.y)};
        }
    }
    __syncthreads();
    result.for_own_chunks([&](uint4* chunk, int row, int col) {
        if (row < m - top && col < n - left)
            *reinterpret_cast<uint4*>(c + (long long)(top + row) * n + left + col) = *chunk;
    });
}
"""


def shared_bytes(block_m, block_n, block_k, stages):
    return 2 * max((block_m + block_n) * block_k * stages, block_m * block_n)


def supports(case, params):
    m, n, k = params["block_m"], params["block_n"], params["block_k"]
    warp_m, warp_n = m // params["warps_m"], n // params["warps_n"]
    warps = params["warps_m"] * params["warps_n"]
    return (
        case.device.capability >= 80
        and case.dtype != "float32"
        and case.n % 8 == 0
        and case.k % 8 == 0
        and shared_bytes(m, n, k, params["stages"]) <= case.device.shared_memory
        and 16 <= warp_m <= 64
        and 16 <= warp_n <= 64
        and warps <= 8
    )


def run(a, b, bias=None, *, layout, block_m, block_n, block_k, warps_m, warps_n, stages, group):
    linear = layout == "linear"
    (m, k), n = a.shape, b.shape[0 if linear else 1]
    c = a.new_empty((m, n))
    kernel = cuda_kernel(
        SOURCE, "gemm", T=a.dtype, TYPE='"f16"' if a.dtype == torch.half else '"bf16"',
        LINEAR=linear, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k, WARPS_M=warps_m,
        WARPS_N=warps_n, STAGES=stages, GROUP=group,
    )  # fmt: skip
    tiles = -(-m // block_m) * -(-n // block_n)
    shared = shared_bytes(block_m, block_n, block_k, stages)
    kernel(tiles, 32 * warps_m * warps_n, a, b, bias, c, m, n, k, shared=shared)
    return c
