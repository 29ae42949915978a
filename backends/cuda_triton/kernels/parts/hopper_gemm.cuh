// c[m,n] = a[m,k] b. With GATED, c = silu(a b) * (a b2), and a tile is half of each product.
constexpr int CONSUMERS = BLOCK_M / 64, CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int OUT_N = BLOCK_N >> GATED;
constexpr int A_BYTES = BLOCK_M * 128, STAGE_BYTES = A_BYTES + BLOCK_N * 128;
constexpr int OUT_PITCH = 2 * BLOCK_N + 16, OUT_BYTES = 8 * OUT_PITCH;  // Eight rows a warp.

// Tiles go in bands of GROUP clusters' rows, to and fro, so that their operands stay in L2.
struct Tiles {
  int high, wide, rank;
  INLINE Tiles(int m, int n)
      : high((m - 1) / (BLOCK_M * CLUSTER_M) + 1), wide((n - 1) / (OUT_N * CLUSTER_N) + 1),
        rank(blockIdx.x % CLUSTER) {}
  INLINE int2 corner(int tile) const {
    int band = tile / (GROUP * wide), place = tile % (GROUP * wide);
    int height = min(GROUP, high - band * GROUP), across = place / height;
    return {((band * GROUP + place % height) * CLUSTER_M + rank % CLUSTER_M) * BLOCK_M,
            ((band % 2 ? wide - 1 - across : across) * CLUSTER_N + rank / CLUSTER_M) * OUT_N};
  }
};
#define EACH_TILE \
  for (int tile = blockIdx.x / CLUSTER; tile < tiles.high * tiles.wide; tile += gridDim.x / CLUSTER)

// The eight elements that start `shift` elements into these sixteen.
INLINE uint4 shifted(uint4 low, uint4 high, int shift) {
  u32 w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  UNROLL for (int i = 0; i < 6; i++) w[i] = shift & 4 ? w[i + 2] : w[i];
  UNROLL for (int i = 0; i < 5; i++) w[i] = shift & 2 ? w[i + 1] : w[i];
  UNROLL for (int i = 0; i < 4; i++) w[i] = __funnelshift_r(w[i], w[i + 1], shift % 2 * 16);
  return {w[0], w[1], w[2], w[3]};
}

INLINE uint4 gated(uint4 gates, uint4 ups) {
  const T *gate = (const T*)&gates, *up = (const T*)&ups;
  float v[8];
  UNROLL for (int i = 0; i < 8; i++)
    v[i] = __fdividef((float)gate[i], 1 + __expf(-(float)gate[i])) * (float)up[i];
  return {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
}

// A warp's 16 rows of a finished tile, which leave two at a time while the next tile is summed.
// Eight wait in shared memory and eight in registers.
struct Outbox {
  T* c;
  int m, n;
  u32 staging;
  int row = 0, col = 0, sent = 16, lane = threadIdx.x % 32;
  u32 held[BLOCK_N / 8];

  INLINE void stage() {
    __syncwarp();
    UNROLL for (int i = 0; i < BLOCK_N / 32; i++)
      store_matrices(staging + lane % 8 * OUT_PITCH + lane / 8 * 16 + i * 64, held + 4 * i);
    __syncwarp();
  }
  INLINE void take(float (&sums)[BLOCK_N / 2], int first_row, int first_col) {
    row = first_row, col = first_col, sent = 0;
    UNROLL for (int i = 0; i < BLOCK_N / 8; i++) held[i] = pack(sums[4 * i], sums[4 * i + 1]);
    stage();
    UNROLL for (int i = 0; i < BLOCK_N / 8; i++) held[i] = pack(sums[4 * i + 2], sums[4 * i + 3]);
  }
  template <int ROWS> INLINE void send() {
    constexpr int AT_ONCE = ALIGNED && OUT_N <= 128 ? 2 : 1, LANES = 32 / AT_ONCE;
    const int part = lane % LANES, width = min(OUT_N, n - col), first = sent + lane / LANES;
    const u32 from = staging + first % 8 * OUT_PITCH, own = from + 16 * min(part, OUT_N / 8 - 1);
    if (sent == 8) stage();
    uint4 values[ROWS], partners[ROWS];
    UNROLL for (int i = 0; i < ROWS; i += AT_ONCE) {
      values[i] = shared_at<uint4>(own + i * OUT_PITCH);
      if (GATED || !ALIGNED)
        partners[i] = shared_at<uint4>(own + i * OUT_PITCH + (GATED ? BLOCK_N : 16));
    }
    UNROLL for (int i = 0; i < ROWS; i += AT_ONCE) {
      T* to = c + (long long)(row + first + i) * n + col;
      const int head = ALIGNED ? 0 : -(int)((u64)to / 2) & 7;  // Before a 16-byte boundary.
      if (GATED) values[i] = gated(values[i], partners[i]);
      if (!ALIGNED) values[i] = shifted(values[i], partners[i], head);
      const bool inside = row + first + i < m;
      if (inside && head + 8 * part + 8 <= width) ((uint4*)(to + head))[part] = values[i];
      const int edge = part < head ? part : part + (max(width - head, 0) & ~7);
      if (!ALIGNED && inside && edge < width)
        to[edge] = shared_at<T>(from + i * OUT_PITCH + 2 * edge);
    }
    sent += ROWS;
  }
  INLINE void flush() {
    while (sent % 8) send<2>();
    while (sent < 16) send<8>();
  }
};

extern "C" __global__ __launch_bounds__(128 * (CONSUMERS + 1), 1) void gemm(
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
    const __grid_constant__ TensorMap b2, const T* bias, T* c, int m, int n, int k) {
  const u32 stages = shared_base(), staging = stages + STAGES * STAGE_BYTES;
  const int warp = warp_index(), lane = threadIdx.x % 32, steps = (k + 63) / 64;
  const Tiles tiles(m, n);
  Ring<STAGES> ring(staging + 4 * CONSUMERS * OUT_BYTES);
  if (threadIdx.x == 0) ring.init(4 * CONSUMERS * CLUSTER), publish_barriers();
  if (threadIdx.x == 32) prefetch(a), prefetch(b), prefetch(b2);
  __syncthreads();
  if (CLUSTER > 1) cluster_meet();

  if (warp >= 4 * CONSUMERS) {
    if (CONSUMERS > 1) give_registers<40>();
    if (warp == 4 * CONSUMERS && elected()) {
      // A cluster is a pair that shares one operand. Each block loads half of it for both.
      const int down = tiles.rank % CLUSTER_M, across = tiles.rank / CLUSTER_M;
      await_inputs();
      EACH_TILE {
        const int2 at = tiles.corner(tile);
        for (int step = 0; step < steps; step++, ring.advance()) {
          const u32 stage = stages + ring.slot * STAGE_BYTES, a_row = across * BLOCK_M / CLUSTER_N;
          ring.claim(STAGE_BYTES);
          share_box<CLUSTER_N>(stage + a_row * 128, a, ring.full(), at.x + a_row, step * 64);
          UNROLL for (int i = 0; i < BLOCK_N / B_ROWS / CLUSTER_M; i++) {
            const int line = (i * CLUSTER_M + down) * B_ROWS;
            share_box<CLUSTER_M>(
                stage + A_BYTES + line * 128, line < OUT_N ? b : b2, ring.full(),
                LINEAR ? at.y + line % OUT_N : step * 64 + line % 64,
                LINEAR ? step * 64 : at.y + line / 64 * 64);
          }
        }
      }
    }
    __syncwarp();
  } else {
    if (CONSUMERS > 1) take_registers<232>();
    Outbox outbox{c, m, n, staging + warp * OUT_BYTES};
    float sums[BLOCK_N / 2];
    auto release = [&](u32 barrier) {
      if (lane < CLUSTER) CLUSTER > 1 ? arrive(barrier, lane) : arrive(barrier);
    };
    await_inputs();
    EACH_TILE {
      const int2 at = tiles.corner(tile);
      u32 in_use = 0;
      _Pragma("unroll 1") for (int step = 0; step < steps; step++, ring.advance()) {
        const u32 stage = stages + ring.slot * STAGE_BYTES;
        const u64 left = operand(stage + warp / 4 * 8192), right = operand(stage + A_BYTES, 8192);
        ring.await_full();
        mma_begin();
        UNROLL for (int i = 0; i < 4; i++)
          Mma<BLOCK_N>::run<0, !LINEAR>(
              sums, left + i * ALONG_ROW, right + i * (LINEAR ? ALONG_ROW : DOWN_ROWS), step | i);
        mma_commit();
        mma_await<1>();
        if (step) release(in_use);
        in_use = ring.free();
        if (outbox.sent < 16) outbox.send<2>();
      }
      outbox.flush();
      mma_await<0>();
      pin(sums);
      release(in_use);
      if (BIASED) {
        UNROLL for (int i = 0; i < BLOCK_N / 2; i++)
          sums[i] += (float)bias[min(n - 1, at.y + i / 4 * 8 + lane % 4 * 2 + i % 2)];
      }
      outbox.take(sums, at.x + warp * 16, at.y);
    }
    outbox.flush();
  }
  if (CLUSTER > 1) cluster_meet();  // No block may leave while another can still signal it.
}
