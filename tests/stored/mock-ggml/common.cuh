// A stand-in for what an exported file uses of ggml and of CUDA's runtime. It is not ggml's code.
#pragma once
#include <cuda.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iterator>

#define CUDART_VERSION 13000
#define GGML_CUDA_MAX_DEVICES 2
#define GGML_ABORT(...) (fprintf(stderr, __VA_ARGS__), exit(3))

enum ggml_type { GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_Q4_K, GGML_TYPE_Q8_0 };
enum ggml_op { GGML_OP_MUL_MAT, GGML_OP_MUL_MAT_ID };
struct ggml_tensor {
    ggml_type type;
    int64_t ne[4];
    void * data;
    int * buffer;
    bool contiguous = true;
    ggml_op op = GGML_OP_MUL_MAT;
    int32_t op_params[4] = {};
    const ggml_tensor * src[2] = {};
};
inline bool ggml_is_contiguous(const ggml_tensor * tensor) { return tensor->contiguous; }
inline const char * ggml_type_name(ggml_type type) { return type == GGML_TYPE_Q4_K ? "q4_K" : "q8_0"; }
inline int ggml_backend_buffer_get_type(int * buffer) { return *buffer; }
inline int ggml_backend_cuda_buffer_type(int device) { return device; }

struct Info {
    struct { int cc = 900, nsm = 132; } devices[1];
};
inline Info & ggml_cuda_info() { static Info info; return info; }
inline int ggml_cuda_get_device() { return 0; }

struct ggml_backend_cuda_context {
    int device = 0;
    CUstream stream() { return reinterpret_cast<CUstream>(77); }
    int pool() { return 0; }
};
template <class T> struct ggml_cuda_pool_alloc {
    bool taken = false;
    explicit ggml_cuda_pool_alloc(int) {}
    T * alloc(size_t size) { return printf("take %zu\n", size), taken = true, reinterpret_cast<T *>(0x4000000000); }
    ~ggml_cuda_pool_alloc() { if (taken) puts("give back"); }
};

enum cudaError_t { cudaSuccess, cudaEnableDefault = 0 };
inline cudaError_t cudaGetDevice(int *) { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDriverEntryPointByVersion(const char * name, void ** address, unsigned, int);
