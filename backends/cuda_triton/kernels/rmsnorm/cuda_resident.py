"""RMS normalisation in CUDA C++ with whole rows in registers: memory is read and written once.

A thread holds a few packs of 16 bytes, or of fewer where the row's length allows no more. Short
rows go several to a block, and within a warp they need no barrier.
"""

import math

import torch

from autoresearch.backends.cuda_triton import cuda_kernel

SPACE = {
    "packs": [4, 2, 8],
    "threads": [256, 128, 512],
    "overlap": [True, False],
}

SOURCE = r"""
constexpr int PACK = sizeof(BITS) / sizeof(T), WARPS = (WIDTH + 31) / 32;

union Pack { BITS bits; T values[PACK]; };

template <int LANES> float across_lanes(float sum) {
    for (int step = LANES / 2; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    return sum;
}

float across_row(float sum) {
    sum = across_lanes<(WIDTH < 32 ? WIDTH : 32)>(sum);
    if constexpr (WARPS > 1) {
        __shared__ float parts[ROWS][WARPS];
        int lane = threadIdx.x % 32;
        if (lane == 0) parts[threadIdx.y][threadIdx.x / 32] = sum;
        __syncthreads();
        sum = across_lanes<32>(lane < WARPS ? parts[threadIdx.y][lane] : 0);
    }
    return sum;
}

extern "C" __global__ __launch_bounds__(WIDTH * ROWS)
void rmsnorm(const BITS* x, const BITS* weight, BITS* y, long long rows, int cols, float eps) {
    long long row = (long long)blockIdx.x * ROWS + threadIdx.y;
    int packs = cols / PACK, count = row < rows ? (packs - threadIdx.x + WIDTH - 1) / WIDTH : 0;
    x += row * packs + threadIdx.x, y += row * packs + threadIdx.x, weight += threadIdx.x;
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif

    // With plain loads, the compiler unpacks each inside its `if`, and so waits for each in turn.
    BITS held[PACKS] = {}, weights[PACKS];
#pragma unroll
    for (int i = 0; i < PACKS; ++i)
        if (i < count) held[i] = __ldca(x + i * WIDTH);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < PACKS; ++i)
        for (float value : Pack{held[i]}.values) squares += value * value;
    // These arrive while the row's threads exchange their sums.
#pragma unroll
    for (int i = 0; i < PACKS; ++i)
        if (i < count) weights[i] = __ldca(weight + i * WIDTH);
    float scale = rsqrtf(across_row(squares) / cols + eps);

#pragma unroll
    for (int i = 0; i < PACKS; ++i) {
        if (i >= count) break;
        Pack pack{held[i]}, gains{weights[i]};
        for (int j = 0; j < PACK; ++j)
            pack.values[j] = float(pack.values[j]) * scale * float(gains.values[j]);
        y[i * WIDTH] = pack.bits;
    }
}
"""
BITS = {16: "uint4", 8: "uint2", 4: "uint32_t", 2: "uint16_t"}


def layout(row_bytes, packs):
    """The bytes of a pack, and the threads for one row."""
    size = math.gcd(row_bytes, 16)
    width = -(-row_bytes // (size * packs))
    return size, width + -width % 32 if width > 32 else 1 << (width - 1).bit_length()


def supports(case, params):
    _, width = layout(case.cols * (4 if case.dtype == "float32" else 2), params["packs"])
    return (
        case.device.capability >= 80
        and (case.device.capability >= 90 or params["overlap"])
        and width <= (1024 if params["packs"] <= 4 else 512)
    )


def run(x, weight, eps, *, packs, threads, overlap):
    rows, cols = x.shape
    y = torch.empty_like(x)
    size, width = layout(cols * x.itemsize, packs)
    height = max(1, threads // width)
    kernel = cuda_kernel(
        SOURCE, "rmsnorm", T=x.dtype, BITS=BITS[size], PACKS=packs, WIDTH=width, ROWS=height
    )
    kernel(-(-rows // height), (width, height), x, weight, y, rows, cols, eps, overlap=overlap)
    return y
