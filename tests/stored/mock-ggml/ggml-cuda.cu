// A stand-in for ggml's CUDA backend and the driver, which print what they are asked to do.
// Arguments: m, then words that change the product or the card. It is not ggml's code.
#include "common.cuh"

#include <set>
#include <string>

static std::set<std::string> words;

static bool ggml_cuda_should_fuse_mul_mat_vec_q(const ggml_tensor * node) {
    return node->ne[1] == 1;
}

static void ggml_cuda_mul_mat(ggml_backend_cuda_context & context, const ggml_tensor * a,
                              const ggml_tensor * b, ggml_tensor * c) {
    (void) context, (void) a, (void) b, (void) c;
    puts("ggml multiplies");
}

static CUresult load(CUmodule * module, const void * image) {
    *module = (CUmodule) image;
    return memcmp(image, "\177ELF", 4) || words.count("old-driver") ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

static CUresult get(CUfunction * function, CUmodule, const char * name) {
    return *function = (CUfunction) name, CUDA_SUCCESS;
}

static CUresult set(CUfunction function, CUfunction_attribute attribute, int value) {
    return fprintf(stderr, "%s: attribute %d is %d\n", (char *) function, attribute, value), CUDA_SUCCESS;
}

static CUresult fill(CUdeviceptr start, unsigned value, size_t count, CUstream stream) {
    return printf("fill %llx with %zu of %x on %zu\n", start, count, value, (size_t) stream), CUDA_SUCCESS;
}

static CUresult encode(CUtensorMap * map, int element, unsigned rank, void * start, const cuuint64_t * shape,
                       const cuuint64_t * strides, const cuuint32_t * box, const cuuint32_t *, int, int swizzle) {
    snprintf((char *) map, sizeof *map, "map(type %d rank %u at %zx shape %lu %lu stride %lu box %u %u swizzle %d)",
             element, rank, (size_t) start, shape[0], shape[1], strides[0], box[0], box[1], swizzle);
    return CUDA_SUCCESS;
}

// A kernel's name ends in the kinds of its parameters.
static CUresult launch(const CUlaunchConfig * config, CUfunction function, void ** arguments, void **) {
    printf("%s grid %u %u block %u shared %u on %zu", (char *) function, config->gridDimX, config->gridDimY,
           config->blockDimX, config->sharedMemBytes, (size_t) config->hStream);
    for (unsigned i = 0; i < config->numAttrs; i++) {
        printf(" attribute %d=%u", config->attrs[i].id, config->attrs[i].value.clusterDim.x);
    }
    printf(":");
    for (const char * kind = strrchr((char *) function, '_') + 1; *kind; kind++, arguments++) {
        if (*kind == 'p') printf(" %zx", *(size_t *) *arguments);
        if (*kind == 'i') printf(" %d", *(int *) *arguments);
        if (*kind == 'f') printf(" %g", *(float *) *arguments);
        if (*kind == 'm') printf(" %s", (char *) *arguments);
    }
    return puts(""), CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char * wanted, void ** address, unsigned, int) {
    const std::string name = wanted;
    *address = name == "cuModuleLoadData" ? (void *) load : name == "cuModuleGetFunction" ? (void *) get :
               name == "cuFuncSetAttribute" ? (void *) set : name == "cuLaunchKernelEx" ? (void *) launch :
               name == "cuTensorMapEncodeTiled" ? (void *) encode : name == "cuMemsetD32Async" ? (void *) fill :
               (void *) abort;
    return cudaSuccess;
}

int main(int count, char ** given) {
    words.insert(given + 2, given + count);
    const auto has = [](const char * word) { return int(words.count(word)); };
    const int64_t m = atoi(given[1]), n = 64 + has("other-n"), k = 256 << has("other-k");
    int own = 0, split = 9;
    ggml_tensor x = { has("half") ? GGML_TYPE_F16 : GGML_TYPE_F32, { k, m, 1 + has("batched"), 1 },
                      (char *) 0x1000000000 + 4 * has("misaligned"), &own, !has("strided") };
    ggml_tensor w = { has("q8_0") ? GGML_TYPE_Q8_0 : GGML_TYPE_Q4_K, { k, n, 1, 1 }, (char *) 0x2000000000,
                      has("split") ? &split : &own };
    ggml_tensor y = { GGML_TYPE_F32, { n, m, x.ne[2], 1 }, (char *) 0x3000000000, &own };
    y.src[0] = &w, y.src[1] = &x, y.op_params[0] = has("precise");
    ggml_cuda_info().devices[0].cc -= 10 * has("other-architecture");
    ggml_cuda_info().devices[0].nsm -= has("smaller-card");
    ggml_backend_cuda_context context;
    if (has("neighbour") && ggml_cuda_should_fuse_mul_mat_vec_q(&y)) {
        puts("ggml fuses");
    } else {
        ggml_cuda_mul_mat(context, &w, &x, &y);
    }
}
