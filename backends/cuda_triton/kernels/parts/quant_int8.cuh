// Products of weights and rounded activations on the tensor cores. A quad has a row or a token.

constexpr int MAGIC_BITS = 0x4B400000;

// A unit of eight tokens, laid out so that a lane gets each pair of groups in two loads.
struct Record {
  uint4 codes[4][32];   // [pair][lane]
  float4 steps[4][4];   // [pair][t]: tokens 2t and 2t+1 of the first group, then of the second.
  uint2 sums[32];       // [lane]: groups 2t and 2t+1, in tf32.
};

// A block makes `records[unit][octet]`, with a warp for each token. Spare warps repeat the last.
extern "C" __global__ __launch_bounds__(256) void quantise(
    const T* x, Record* records, int m, int k, int octets) {
  const int unit = blockIdx.x / octets, own = threadIdx.x / 32;
  const int group = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const T* row = x + (long long)min((int)blockIdx.x % octets * 8 + own, m - 1) * k;
  const int at = 256 * unit + threadIdx.x % 32 * 8;
  release_next();
  if (at < k) prefetch_sector(row + at);
  await_previous();
  const Rounded rounded(Activations{row, k, unit});
  Record& record = records[blockIdx.x];
  ((uint2*)&record.codes[group / 2][4 * own + t])[group % 2] = rounded.codes;
  if (t == 0) ((float*)&record.steps[group / 2][own / 2])[group % 2 * 2 + own % 2] = rounded.step;
  if (t == 1 && OFFSETS) ((u32*)record.sums)[8 * own + group] = to_tf32(rounded.sum);
}

// Adds one group of 16 rows times eight columns to `dots`, apart for each of the group's scales.
INLINE void mma_group(int (&dots)[SCALES][4], uint2 upper, uint2 lower, uint2 x) {
  if (SCALES == 1) return mma_bytes(dots[0], upper, lower, x);
  mma_bytes(dots[0], upper.x, lower.x, x.x), mma_bytes(dots[SCALES - 1], upper.y, lower.y, x.y);
}

// A lane's share of 16 rows: row `quad` and the one eight below.
struct Strip {
  Unit rows[2];
  template <class AnySlab> INLINE Strip(const AnySlab& slab, const Rows& all, int top, int unit)
      : rows{slab.unit(all, top + threadIdx.x % 32 / 4, unit),
             slab.unit(all, top + threadIdx.x % 32 / 4 + 8, unit)} {}

  // All eight groups' offsets times their sums are one product.
  INLINE void add_offsets(float (&sums)[4], uint2 group_sums) const {
    const int group = threadIdx.x % 4 * 2;
    uint2 offsets[2];
    UNROLL for (int r = 0; r < 2; r++)
      offsets[r] = {to_tf32(rows[r].offset(group)), to_tf32(rows[r].offset(group + 1))};
    mma_tf32(sums, offsets[0], offsets[1], group_sums);
  }
};

// A pair of a strip's groups, decoded once for any number of records.
struct Pair {
  uint2 codes[2][2];  // [group][row]
  float scales[2][2][SCALES], excess[2][2];
  INLINE Pair(const Strip& strip, int pair) {
    UNROLL for (int g = 0; g < 2; g++) UNROLL for (int r = 0; r < 2; r++) {
      codes[g][r] = strip.rows[r].codes(2 * pair + g, threadIdx.x % 4);
      UNROLL for (int s = 0; s < SCALES; s++) {
        scales[g][r][s] = strip.rows[r].scale(2 * pair + g, s);
        excess[g][r] = s ? fmaf(-MAGIC, scales[g][r][s], excess[g][r]) : -MAGIC * scales[g][r][s];
      }
    }
  }
  INLINE void multiply(float (&sums)[4], uint4 x, float4 steps) const {
    UNROLL for (int g = 0; g < 2; g++) {
      int dots[SCALES][4];
      UNROLL for (int i = 0; i < 4 * SCALES; i++) dots[i / 4][i % 4] = MAGIC_BITS;
      mma_group(dots, codes[g][0], codes[g][1], g ? uint2{x.z, x.w} : uint2{x.x, x.y});
      UNROLL for (int i = 0; i < 4; i++) {
        float dot = excess[g][i / 2];
        UNROLL for (int s = 0; s < SCALES; s++)
          dot = fmaf(__int_as_float(dots[s][i]), scales[g][i / 2][s], dot);
        sums[i] = fmaf(dot, g ? (i % 2 ? steps.w : steps.z) : (i % 2 ? steps.y : steps.x), sums[i]);
      }
    }
  }
};
