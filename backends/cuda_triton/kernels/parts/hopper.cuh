// Hopper's instructions. KIND is f16 or bf16. Shared memory goes by 32-bit address.
typedef unsigned u32;
typedef unsigned long long u64;
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define QUOTE(word) #word
#define TEXT(word) QUOTE(word)
#define PTX(...) asm volatile(__VA_ARGS__ : "memory")

INLINE u32 shared_base() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return __cvta_generic_to_shared(dynamic_shared);
}
// Through a shuffle, so that the compiler knows it is the same in all lanes.
INLINE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
// True in one lane. Unlike `lane == 0`, it leaves the copy engine's operands in uniform registers.
INLINE bool elected() {
  u32 chosen;
  PTX("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(chosen) :);
  return chosen;
}
// The launch may start before the kernel ahead of it ends. Touch no tensor until this returns.
INLINE void await_inputs() { PTX("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::); }
INLINE void cluster_sync() { PTX("barrier.cluster.arrive; barrier.cluster.wait;" ::); }
// Orders no memory, so it does not wait for stores to land.
INLINE void cluster_meet() { PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::); }
INLINE u32 in_block(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

INLINE void barrier_init(u32 barrier, int arrivals) {
  PTX("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}
INLINE void publish_barriers() { PTX("fence.mbarrier_init.release.cluster;" ::); }
INLINE void arrive(u32 barrier) { PTX("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier)); }
INLINE void arrive(u32 barrier, int rank) {
  PTX("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank)));
}
INLINE void expect(u32 barrier, int bytes) {
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes));
}
INLINE void await(u32 barrier, u32 phase) {
  PTX("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
      ::"r"(barrier), "r"(phase));
}

// A place in a ring of buffers, each with a barrier for "full" and one for "free".
template <int SIZE> struct Ring {
  u32 barriers, slot = 0, phase = 0;
  INLINE Ring(u32 barriers) : barriers(barriers) {}
  INLINE u32 full() const { return barriers + 16 * slot; }
  INLINE u32 free() const { return full() + 8; }
  INLINE void init(int readers) const {
    for (int i = 0; i < 2 * SIZE; i++) barrier_init(barriers + 8 * i, i % 2 ? readers : 1);
  }
  INLINE void await_full() const { await(full(), phase); }
  INLINE void claim(int bytes) const { await(free(), phase ^ 1), expect(full(), bytes); }
  INLINE void advance() { if (++slot == SIZE) slot = 0, phase ^= 1; }
};

// The copy engine (TMA). `share_box` delivers to each block of a cluster of BLOCKS.
#define COPY(rank) \
  "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"
INLINE void prefetch(const TensorMap& map) { PTX("prefetch.tensormap [%0];" ::"l"(&map)); }
INLINE void load_box(u32 to, const TensorMap& map, u32 barrier, int row, int col) {
  PTX(COPY("2d") " [%0], [%1, {%4, %3}], [%2];"
      ::"r"(to), "l"(&map), "r"(barrier), "r"(row), "r"(col));
}
INLINE void load_box(u32 to, const TensorMap& map, u32 barrier, int plane, int row, int col) {
  PTX(COPY("3d") " [%0], [%1, {%5, %4, %3}], [%2];"
      ::"r"(to), "l"(&map), "r"(barrier), "r"(plane), "r"(row), "r"(col));
}
template <int BLOCKS>
INLINE void share_box(u32 to, const TensorMap& map, u32 barrier, int row, int col) {
  if (BLOCKS == 1) return load_box(to, map, barrier, row, col);
  PTX(COPY("2d") ".multicast::cluster [%0], [%1, {%4, %3}], [%2], %5;"
      ::"r"(to), "l"(&map), "r"(barrier), "r"(row), "r"(col), "h"((short)((1 << BLOCKS) - 1)));
}
// The same for contiguous bytes, in multiples of 16, which need no map.
template <int BLOCKS> INLINE void share_bytes(u32 to, const void* from, int bytes, u32 barrier) {
#define BULK "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
  if (BLOCKS == 1)
    PTX(BULK " [%0], [%1], %2, [%3];" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier));
  else
    PTX(BULK ".multicast::cluster [%0], [%1], %2, [%3], %4;"
        ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"((short)((1 << BLOCKS) - 1)));
}

// Operands lie in slabs: rows of 64 elements, swizzled over 128 bytes. Where k runs down the
// rows (the operand is "transposed"), `slab_bytes` is the way to the next 64 columns.
INLINE u64 operand(u32 address, u32 slab_bytes = 16) {
  return (u64)(1u << 30 | 1024 >> 4) << 32 | (address >> 4 & 0x3FFF | slab_bytes >> 4 << 16);
}
// What to add to an operand for the next 16 of k.
[[maybe_unused]] constexpr int ALONG_ROW = 32 >> 4, DOWN_ROWS = 16 * 128 >> 4;

// wgmma: d[64 x N] = a[64 x 16] b[16 x N], plus d if `add`. `a` is an operand, or registers.
template <int N> struct Mma;
#define LIST4 "%0,%1,%2,%3"
#define LIST8 LIST4 ",%4,%5,%6,%7"
#define LIST16 LIST8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" \
  #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define LIST32 LIST16 ",%16,%17,%18,%19" TEN(2) ",%30,%31"
#define LIST64 LIST32 ",%32,%33,%34,%35,%36,%37,%38,%39" TEN(4) TEN(5) ",%60,%61,%62,%63"
#define LIST96 LIST64 ",%64,%65,%66,%67,%68,%69" TEN(7) TEN(8) ",%90,%91,%92,%93,%94,%95"
#define LIST128 LIST96 ",%96,%97,%98,%99" TEN(10) TEN(11) \
  ",%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS8(i) SUMS4(i), SUMS4(i + 4)
#define SUMS16(i) SUMS8(i), SUMS8(i + 8)
#define SUMS32(i) SUMS16(i), SUMS16(i + 16)
#define SUMS64(i) SUMS32(i), SUMS32(i + 32)
#define SUMS96(i) SUMS64(i), SUMS32(i + 64)
#define SUMS128(i) SUMS64(i), SUMS64(i + 64)
#define WGMMA(N, R) "{ .reg .pred p; setp.ne.b32 p, %" #R ", 0; wgmma.mma_async.sync.aligned." \
  "m64n" #N "k16.f32." TEXT(KIND) "." TEXT(KIND) " {" LIST##R "}, "
#define DEFINE_MMA(N, R, B, TB, A0, A1, A2, A3) template <> struct Mma<N> { \
  template <int FLIP_A, int FLIP_B> static INLINE void run(float (&d)[R], u64 a, u64 b, int add) { \
    asm volatile(WGMMA(N, R) "%" #A0 ", %" #B ", p, 1, 1, %" #A1 ", %" #TB "; }" \
                 : SUMS##R(0) : "r"(add), "l"(b), "n"(FLIP_B), "l"(a), "n"(FLIP_A)); } \
  template <int FLIP_B> static INLINE void run(float (&d)[R], const u32* a, u64 b, int add) { \
    asm volatile(WGMMA(N, R) "{%" #A0 ",%" #A1 ",%" #A2 ",%" #A3 "}, " \
                 "%" #B ", p, 1, 1, %" #TB "; }" \
                 : SUMS##R(0) : "r"(add), "l"(b), "n"(FLIP_B), \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])); } };
DEFINE_MMA(8, 4, 5, 6, 7, 8, 9, 10)
DEFINE_MMA(16, 8, 9, 10, 11, 12, 13, 14)
DEFINE_MMA(32, 16, 17, 18, 19, 20, 21, 22)
DEFINE_MMA(64, 32, 33, 34, 35, 36, 37, 38)
DEFINE_MMA(128, 64, 65, 66, 67, 68, 69, 70)
DEFINE_MMA(192, 96, 97, 98, 99, 100, 101, 102)
DEFINE_MMA(256, 128, 129, 130, 131, 132, 133, 134)
INLINE void mma_begin() { PTX("wgmma.fence.sync.aligned;" ::); }
INLINE void mma_commit() { PTX("wgmma.commit_group.sync.aligned;" ::); }
template <int PENDING> INLINE void mma_await() {
  PTX("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING));
}
// Stops the compiler from moving work on these registers across this point.
template <int N> INLINE void pin(float (&d)[N]) {
  UNROLL for (int i = 0; i < N; i++) PTX("" : "+f"(d[i]) :);
}
template <int N> INLINE void pin(u32 (&d)[N]) {
  UNROLL for (int i = 0; i < N; i++) PTX("" : "+r"(d[i]) :);
}
template <int COUNT> INLINE void take_registers() {
  PTX("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> INLINE void give_registers() {
  PTX("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." TEXT(KIND) "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
// Four 8x8 matrices, in the layout of wgmma's results. Each lane names the address of one row.
INLINE void store_matrices(u32 row, const u32* r) {
  PTX("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
      ::"r"(row), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]));
}
template <class Value> INLINE Value& shared_at(u32 address) {
  return *(Value*)__cvta_shared_to_generic(address);
}
