// Activations as signed bytes, with a float32 step for each 32.
// In a warp, `quad` is one of eight runs of four lanes, and `t` is a lane of it.

// With this added, a small integer and its float have the same low bits: no conversion is needed.
constexpr float MAGIC = 12582912;

// A lane's share of a unit of one token. Quad i holds group i, in the order of `Unit::codes`.
// Groups past the end repeat the last, since their weights are zeros.
struct Activations {
  Four low, high;
  INLINE Activations() {}
  INLINE Activations(const T* token, int k, int unit) {
    const int group = 256 * unit + threadIdx.x % 32 / 4 * 32;
    const Four* at = (const Four*)(token + (ALIGNED ? group : min(group, k - 32)));
    low = at[threadIdx.x % 4], high = at[threadIdx.x % 4 + 4];
  }
};

struct Rounded {
  uint2 codes;
  float step, sum;  // Of the quad's group. `step` is divided by the weights' STEP.
  INLINE Rounded(const Activations& x) {
    float most = 0;
    UNROLL for (int i = 0; i < 4; i++)
      most = max_or_nan(max_or_nan(most, fabsf(x.low.values[i])), fabsf(x.high.values[i]));
    UNROLL for (int i = 1; i < 4; i *= 2) most = max_or_nan(most, __shfl_xor_sync(~0u, most, i));
    const float gap = most * (1.f / 127), inverse = __fdividef(1, fmaxf(gap, 2e-38f));
    codes = {bytes(x.low, inverse), bytes(x.high, inverse)};
    int total = __dp4a((int)codes.x, (int)ONES, __dp4a((int)codes.y, (int)ONES, 0));
    if (OFFSETS) UNROLL for (int i = 1; i < 4; i *= 2) total += __shfl_xor_sync(~0u, total, i);
    step = gap / STEP, sum = gap * total;
  }
  static INLINE u32 bytes(const Four& x, float inverse) {
    u32 b[4];
    UNROLL for (int i = 0; i < 4; i++) b[i] = __float_as_uint(fmaf(x.values[i], inverse, MAGIC));
    return __byte_perm(__byte_perm(b[0], b[1], 0x40), __byte_perm(b[2], b[3], 0x40), 0x5410);
  }
};
