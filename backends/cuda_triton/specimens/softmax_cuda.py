"""A plain, correct softmax in CUDA C++ for the specimens to edit: one block a row."""

import torch

from autoresearch.backends.cuda_triton import cuda_kernel

SOURCE = r"""
template <typename Combine> float across_block(float value, Combine combine) {
    __shared__ float parts[THREADS];
    __syncthreads();
    parts[threadIdx.x] = value;
    for (int half = THREADS / 2; half; half /= 2) {
        __syncthreads();  // The last level is whole.
        if (threadIdx.x < half)
            parts[threadIdx.x] = combine(parts[threadIdx.x], parts[threadIdx.x + half]);
    }
    __syncthreads();  // So is the result.
    return parts[0];
}

extern "C" __global__ void softmax(const T* x, T* y, int cols) {
    x += (long long)blockIdx.x * cols, y += (long long)blockIdx.x * cols;
    float top = -INFINITY, total = 0;
    for (int i = threadIdx.x; i < cols; i += THREADS) top = fmaxf(top, x[i]);
    top = across_block(top, [](float a, float b) { return fmaxf(a, b); });
    for (int i = threadIdx.x; i < cols; i += THREADS) total += expf(float(x[i]) - top);
    total = across_block(total, [](float a, float b) { return a + b; });
    for (int i = threadIdx.x; i < cols; i += THREADS) y[i] = expf(float(x[i]) - top) / total;
}
"""


def run(x):
    rows, cols = x.shape
    y = torch.empty_like(x)
    kernel = cuda_kernel(SOURCE, "softmax", T=x.dtype, THREADS=256)
    kernel(rows, 256, x, y, cols)
    return y
