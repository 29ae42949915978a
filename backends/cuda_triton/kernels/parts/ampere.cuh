// Instructions that every card has from capability 80, and hints that only later ones take.
typedef unsigned u32;
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define PTX(...) asm volatile(__VA_ARGS__ : "memory")

template <class Value> INLINE Value* shared_memory() {
  extern __shared__ uint4 shared_chunks[];
  return (Value*)shared_chunks;
}

// Keeps a value in its register, where the compiler would work it out again at each use.
INLINE u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}
template <class Value> INLINE Value* opaque(Value* address) {
  asm volatile("" : "+l"(address));
  return address;
}

// Sixteen bytes. Given `bytes`, only that many are read, and zeros follow them.
INLINE void copy_chunk(void* to, const void* from) {
  PTX("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
      ::"r"((u32)__cvta_generic_to_shared(to)), "l"(from));
}
INLINE void copy_chunk(void* to, const void* from, int bytes) {
  PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;"
      ::"r"((u32)__cvta_generic_to_shared(to)), "l"(from), "r"(bytes));
}
INLINE void commit_copies() { PTX("cp.async.commit_group;" ::); }
template <int PENDING> INLINE void await_copies() { PTX("cp.async.wait_group %0;" ::"n"(PENDING)); }

// d[16 x 8] += a[16 x k] b[k x 8]: signed bytes with k = 32 or 16, and tf32 with k = 8.
INLINE void mma_bytes(int (&d)[4], uint2 upper, uint2 lower, uint2 b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
}
INLINE void mma_bytes(int (&d)[4], u32 upper, u32 lower, u32 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(upper), "r"(lower), "r"(b));
}
INLINE void mma_tf32(float (&d)[4], uint2 upper, uint2 lower, uint2 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
}
INLINE u32 to_tf32(float value) {
  u32 rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}
INLINE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// An overlapped launch may prefetch into L2 at once, but touches no tensor before `await_previous`.
#if __CUDA_ARCH__ >= 900
#define FROM_HOPPER(...) PTX(__VA_ARGS__)
#else
#define FROM_HOPPER(...)
#endif
INLINE void await_previous() { FROM_HOPPER("griddepcontrol.wait;" ::); }
INLINE void release_next() { FROM_HOPPER("griddepcontrol.launch_dependents;" ::); }
INLINE void prefetch_sector(const void* at) { FROM_HOPPER("prefetch.global.L2 [%0];" ::"l"(at)); }
INLINE void prefetch_chunks(const void* from, int bytes) {
  FROM_HOPPER("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}
