"""Softmax in CUDA C++ with whole rows on the chip: memory is read once and written once.

A row of any length is moved in aligned packs of 16 bytes; the few elements before the first pack
and after the last go one to a thread. Packs stay packed in registers. What those cannot hold waits
in shared memory, or goes to the other blocks of a cluster, so that several blocks still fit on a
multiprocessor and one's loads run under another's arithmetic. Each thread sums against its own
maximum, so the row needs only one exchange.
"""

import torch

from autoresearch.backends.cuda_triton import cuda_kernel

SPACE = {
    "packs": [4, 6, 2, 8],
    "threads": [256, 512, 128, 1024],
    "cluster": [1, 2, 4, 8],
    "overlap": [True, False],
}

SOURCE = r"""
constexpr int PACK = 16 / sizeof(T), WARPS = (WIDTH + 31) / 32, STRIDE = WIDTH * CLUSTER;
constexpr float LOWEST = -3.402823466e38f;  // Finite, so that a thread with only -inf sums to 0.

union Pack { uint4 bits; T values[PACK]; };

float exp_of(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
    return x;
}

template <typename U> float largest(const U (&values)[PACK]) {
    if constexpr (sizeof(U) == 4) {
        return fmaxf(fmaxf(values[0], values[1]), fmaxf(values[2], values[3]));
    } else {
        auto pairs = reinterpret_cast<const PAIR*>(values);
        auto top = __hmax2(__hmax2(pairs[0], pairs[1]), __hmax2(pairs[2], pairs[3]));
        return __hmax(top.x, top.y);
    }
}

// Gives each of LANES lanes their common maximum, and the sum of their powers against it.
template <int LANES> void merge(float& top, float& sum) {
    float own = top;
    for (int step = LANES / 2; step; step /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
    sum *= exp_of(own - top);
    for (int step = LANES / 2; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
}

void merge_row(float& top, float& sum) {
    merge<(WIDTH < 32 ? WIDTH : 32)>(top, sum);
    if constexpr (WARPS * CLUSTER > 1) {
        __shared__ float2 parts[ROWS][WARPS * CLUSTER];
        int lane = threadIdx.x % 32;
        float2* own = &parts[threadIdx.y][blockIdx.x % CLUSTER * WARPS + threadIdx.x / 32];
#if CLUSTER > 1
        asm volatile("barrier.cluster.wait;");  // Every block has started, and can be written to.
        if (lane < CLUSTER)
            asm volatile(
                "{ .reg .u32 place; mapa.shared::cluster.u32 place, %0, %1;"
                "st.shared::cluster.v2.f32 [place], {%2, %3}; }"
                :: "r"(unsigned(__cvta_generic_to_shared(own))), "r"(lane), "f"(top), "f"(sum));
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
        if (lane == 0) *own = {top, sum};
        __syncthreads();
#endif
        top = LOWEST, sum = 0;
        for (int i = lane; i < WARPS * CLUSTER; i += 32) {
            float2 part = parts[threadIdx.y][i];
            float higher = fmaxf(top, part.x);
            sum = sum * exp_of(top - higher) + part.y * exp_of(part.x - higher);
            top = higher;
        }
        merge<32>(top, sum);
    }
}

extern "C" __global__ __launch_bounds__(WIDTH * ROWS)
void softmax(const T* x, T* y, long long rows, int cols) {
    extern __shared__ uint4 staged[];
    long long row = (long long)(blockIdx.x / CLUSTER) * ROWS + threadIdx.y, first = row * cols;
    int member = blockIdx.x % CLUSTER * WIDTH + threadIdx.x;
    if (row >= rows) cols = 0;
    int head = RAGGED ? min(int(-first & (PACK - 1)), cols) : 0, packs = (cols - head) / PACK;
    int loose = member < head ? member : member + packs * PACK;
    bool has_loose = RAGGED && loose < cols;
    const uint4* source = reinterpret_cast<const uint4*>(x + first + head) + member;
    uint4* target = reinterpret_cast<uint4*>(y + first + head) + member;
    int count = (packs - member + STRIDE - 1) / STRIDE;

#if CLUSTER > 1
    asm volatile("barrier.cluster.arrive.relaxed;");
#endif
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
    Pack held[PACKS];
#pragma unroll
    for (int i = 0; i < PACKS; ++i)
        if (i < count) held[i].bits = source[i * STRIDE];
    // A thread reads back only what it has staged itself, so no barrier is needed.
    auto stage = [&](int i) { return &staged[(i - PACKS) * WIDTH + threadIdx.x]; };
    for (int i = PACKS; STAGED && i < count; ++i)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
            :: "r"(unsigned(__cvta_generic_to_shared(stage(i)))), "l"(source + i * STRIDE));
    float single = has_loose ? float(x[first + loose]) : -INFINITY;
    if (STAGED) asm volatile("cp.async.wait_all;" ::: "memory");

    auto for_each_pack = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < PACKS; ++i)
            if (i < count) visit(i, held[i]);
#pragma unroll 2
        for (int i = PACKS; STAGED && i < count; ++i) visit(i, Pack{*stage(i)});
    };
    float top = fmaxf(single, LOWEST);
    for_each_pack([&](int, const Pack& pack) { top = fmaxf(top, largest(pack.values)); });
    float sum = exp_of(single - top);
    for_each_pack([&](int, const Pack& pack) {
        for (int j = 0; j < PACK; ++j) sum += exp_of(float(pack.values[j]) - top);
    });
    merge_row(top, sum);

    float scale = __frcp_rn(sum);
    if (has_loose) y[first + loose] = T(exp_of(single - top) * scale);
    for_each_pack([&](int i, const Pack& pack) {
        Pack result;
        for (int j = 0; j < PACK; ++j)
            result.values[j] = exp_of(float(pack.values[j]) - top) * scale;
        target[i * STRIDE] = result.bits;
    });
}
"""


def layout(cols, itemsize, packs, threads, cluster):
    """A block's threads for one row, and the bytes of the row that wait in its shared memory."""
    share = -(-(cols * itemsize // 16) // cluster)
    least = 16 if cols * itemsize % 16 else 1  # A thread for each loose element.
    width = min(threads, max(least, -(-share // packs)))
    width = width + -width % 32 if width > 32 else 1 << (width - 1).bit_length()
    return width, 16 * width * max(0, -(-share // width) - packs)


def supports(case, params):
    itemsize = 4 if case.dtype == "float32" else 2
    packs, threads, cluster = params["packs"], params["threads"], params["cluster"]
    hopper = case.device.capability >= 90
    fills_cluster = case.cols * itemsize > 8 * packs * threads * cluster
    return (
        case.device.capability >= 80
        and (cluster == 1 or (hopper and fills_cluster))
        and (hopper or params["overlap"])
        and layout(case.cols, itemsize, packs, threads, cluster)[1]
        <= case.device.shared_memory - 4096
    )


def run(x, *, packs, threads, cluster, overlap):
    rows, cols = x.shape
    y = torch.empty_like(x)
    width, staged = layout(cols, x.itemsize, packs, threads, cluster)
    height = threads // width if cluster == 1 else 1
    kernel = cuda_kernel(
        SOURCE, "softmax", T=x.dtype, PAIR="__half2" if x.dtype == torch.half else "__nv_bfloat162",
        PACKS=packs, WIDTH=width, ROWS=height, CLUSTER=cluster, STAGED=staged > 0,
        RAGGED=cols * x.itemsize % 16 > 0,
    )  # fmt: skip
    grid, block = -(-rows // height) * cluster, (width, height)
    kernel(grid, block, x, y, rows, cols, shared=staged, cluster=cluster, overlap=overlap)
    return y
