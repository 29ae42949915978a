// Attention of up to 8 HEADS of size DIM to tokens that WARPS share out, after halves.cuh.
constexpr int PAIRS = DIM / 2, ITEMS = HEADS * PAIRS;
constexpr int KEY_CHUNKS = (DIM + 31) / 32, VALUE_CHUNKS = (DIM + 63) / 64;
constexpr float LOWEST = -1e30f;  // A running maximum of -inf would give NaN.

// Two elements of a head's result over some tokens, weighted by 2 ^ (score - top).
struct alignas(16) Sum {
  float x, y, top, total;

  INLINE u32 mean() const {
    const float share = __fdividef(1, total);
    return paired(x * share, y * share);
  }
};

INLINE float power(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <int COUNT, class Part> INLINE Sum merged(Part part) {
  Sum parts[COUNT], sum{0, 0, LOWEST, 0};
  UNROLL for (int i = 0; i < COUNT; i++) parts[i] = part(i), sum.top = max(sum.top, parts[i].top);
  UNROLL for (const Sum& each : parts) {
    const float weight = power(each.top - sum.top);
    sum.x += each.x * weight, sum.y += each.y * weight, sum.total += each.total * weight;
  }
  return sum;
}

INLINE u32 transposed(u32 matrix) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// Sixteen tokens. Lane 4g + t has keys g and g + 8, and values 2t, 2t + 1, 2t + 8 and 2t + 9.
struct Tile {
  uint4 keys[2][KEY_CHUNKS];
  Eight values[4][VALUE_CHUNKS];

  // Calls `visit(chunk, token, which chunk of its row, whether a value)` for each.
  template <class Visit> INLINE void each(Visit visit) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    UNROLL for (int i = 0; i < 2; i++)
      UNROLL for (int c = 0; c < KEY_CHUNKS; c++)
        if (DIM % 32 == 0 || 4 * c + t < DIM / 8) visit(keys[i][c], g + 8 * i, 4 * c + t, 0);
    UNROLL for (int i = 0; i < 4; i++)
      UNROLL for (int c = 0; c < VALUE_CHUNKS; c++)
        if (DIM % 64 == 0 || 8 * c + g < DIM / 8)
          visit(values[i][c].bits, 2 * t + i % 2 + i / 2 * 8, 8 * c + g, 1);
  }
};

struct WarpSums {
  float2 results[WARPS][ITEMS], weights[WARPS][HEADS];

  INLINE Sum of(int item) const {
    return merged<WARPS>([&](int i) {
      const float2 result = results[i][item], weight = weights[i][item / PAIRS];
      return Sum{result.x, result.y, weight.x, weight.y};
    });
  }
};

// A warp's sums so far. Tokens, and then elements, are the rows of the products. A lane's columns
// are two heads.
struct Running {
  float tops[2] = {LOWEST, LOWEST}, totals[2] = {}, results[VALUE_CHUNKS][4][4] = {};

  // Lane 4g + t has chunks t, t + 4, ... of query g. `live` has a bit for each token that counts.
  INLINE void add(const Tile& tile, const uint4 (&queries)[KEY_CHUNKS], u32 live, float scale) {
    live >>= threadIdx.x % 32 / 4;
    float scores[4] = {}, decays[2];
    UNROLL for (int c = 0; c < KEY_CHUNKS; c++)
      mma_halves(scores, tile.keys[0][c], tile.keys[1][c], queries[c]);
    UNROLL for (int h = 0; h < 2; h++) {
      float &upper = scores[h], &lower = scores[2 + h];
      upper = live & 1 ? upper * scale : -INFINITY;
      lower = live & 256 ? lower * scale : -INFINITY;
      float top = max(tops[h], max(upper, lower));
      UNROLL for (int i = 4; i < 32; i *= 2) top = max(top, __shfl_xor_sync(~0u, top, i));
      upper = power(upper - top), lower = power(lower - top), decays[h] = power(tops[h] - top);
      totals[h] = totals[h] * decays[h] + upper + lower, tops[h] = top;
    }
    const uint2 powers{transposed(paired(scores[0], scores[1])),
                       transposed(paired(scores[2], scores[3]))};
    UNROLL for (int c = 0; c < VALUE_CHUNKS; c++)
      UNROLL for (int j = 0; j < 4; j++) {
        auto across_tokens = [&](u32 pick) {
          return uint2{__byte_perm(tile.values[0][c].pairs[j], tile.values[1][c].pairs[j], pick),
                       __byte_perm(tile.values[2][c].pairs[j], tile.values[3][c].pairs[j], pick)};
        };
        UNROLL for (int i = 0; i < 4; i++) results[c][j][i] *= decays[i % 2];
        mma_halves(results[c][j], across_tokens(0x5410), across_tokens(0x7632), powers);
      }
  }

  INLINE void store(WarpSums& sums, int warp) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    UNROLL for (int h = 0; h < 2; h++) {
      UNROLL for (int i = 4; i < 32; i *= 2) totals[h] += __shfl_xor_sync(~0u, totals[h], i);
      const int head = 2 * t + h;
      if (head < HEADS && g == 0) sums.weights[warp][head] = {tops[h], totals[h]};
      UNROLL for (int c = 0; c < VALUE_CHUNKS; c++)
        UNROLL for (int j = 0; j < 4; j++)
          if (head < HEADS && 8 * c + g < DIM / 8)
            sums.results[warp][head * PAIRS + 32 * c + 4 * g + j] = {results[c][j][h],
                                                                     results[c][j][2 + h]};
    }
  }
};
