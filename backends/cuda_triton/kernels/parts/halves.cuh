// For a T of 16 bits, after ampere.cuh. A u32 holds two, and a uint4 eight.
template <class> constexpr bool IS_BFLOAT = false;
template <> constexpr bool IS_BFLOAT<__nv_bfloat16> = true;

union Eight { uint4 bits; u32 pairs[4]; };

INLINE float2 unpaired(u32 pair) {
  if (IS_BFLOAT<T>) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  return __half22float2((__half2&)pair);
}
INLINE u32 paired(float low, float high) {
  u32 pair;
  if (IS_BFLOAT<T>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// d[16 x 8] += a[16 x 16] b[16 x 8]. Lane 4g + t has rows g (`upper`) and g + 8 of a, and column g
// of b, at the same four places of k; it gets columns 2t and 2t + 1 of those rows of d.
INLINE void mma_halves(float (&d)[4], uint2 upper, uint2 lower, uint2 b) {
#define MMA_HALVES(kind) asm("mma.sync.aligned.m16n8k16.row.col.f32." kind "." kind ".f32" \
    " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) \
    : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y))
  if (IS_BFLOAT<T>) MMA_HALVES("bf16"); else MMA_HALVES("f16");
}
// The order of k is free, so 16 bytes of each operand can go in just as they were loaded.
INLINE void mma_halves(float (&d)[4], uint4 upper, uint4 lower, uint4 b) {
  mma_halves(d, uint2{upper.x, upper.y}, uint2{lower.x, lower.y}, uint2{b.x, b.y});
  mma_halves(d, uint2{upper.z, upper.w}, uint2{lower.z, lower.w}, uint2{b.z, b.w});
}
