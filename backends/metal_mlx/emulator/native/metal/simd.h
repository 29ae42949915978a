// Barriers, and the functions that work across a simdgroup or a quad.
#pragma once

namespace emu {

// Metal has no collectives on bool, bfloat or 64-bit integers. MLX adds some of its own.
template <class T>
using Lane =
    enable_if_t<is_one_of<Element<T>, char, int8_t, uchar, short, ushort, int, uint, half, float>,
                T>;

template <class T>
using IntegerLane = enable_if_t<__is_integral(Element<T>), Lane<T>>;

struct Sum {
  static constexpr int identity = 0;
  template <class T>
  static T of(T a, T b) {
    return a + b;
  }
};
struct Product {
  static constexpr int identity = 1;
  template <class T>
  static T of(T a, T b) {
    return a * b;
  }
};
struct Max {
  template <class T>
  static T of(T a, T b) {
    return metal::max(a, b);
  }
};
struct Min {
  template <class T>
  static T of(T a, T b) {
    return metal::min(a, b);
  }
};
struct And {
  template <class T>
  static T of(T a, T b) {
    return a & b;
  }
};
struct Or {
  template <class T>
  static T of(T a, T b) {
    return a | b;
  }
};
struct Xor {
  template <class T>
  static T of(T a, T b) {
    return a ^ b;
  }
};

// Pairwise, as hardware would, which matters to the rounding of half.
template <class Operation, u32 Width, class T>
void combine_reduce(void* const* lanes) {
  T* partial[simd_width];
  for (u32 lane = 0; lane < simd_width; lane++) partial[lane] = static_cast<T*>(lanes[lane]);
  for (u32 step = 1; step < Width; step *= 2) {
    for (u32 lane = 0; lane < simd_width; lane += 2 * step) {
      T *&left = partial[lane], *right = partial[lane + step];
      if (left && right) *left = Operation::of(*left, *right);
      if (!left) left = right;
    }
  }
  for (u32 lane = 0; lane < simd_width; lane++) {
    if (lanes[lane]) *static_cast<T*>(lanes[lane]) = *partial[lane - lane % Width];
  }
}

template <class Operation, u32 Width, class T>
T reduce(T value) {
  emu_wait_collective(combine_reduce<Operation, Width, T>, &value);
  return value;
}

template <class Operation, u32 Width, bool Inclusive, class T>
void combine_scan(void* const* lanes) {
  T total = T(Operation::identity);
  for (u32 lane = 0; lane < simd_width; lane++) {
    if (lane % Width == 0) total = T(Operation::identity);
    if (!lanes[lane]) continue;
    T &value = *static_cast<T*>(lanes[lane]), before = total;
    total = Operation::of(total, value);
    value = Inclusive ? total : before;
  }
}

template <class Operation, u32 Width, bool Inclusive, class T>
T scan(T value) {
  emu_wait_collective(combine_scan<Operation, Width, Inclusive, T>, &value);
  return value;
}

template <class T>
struct Shuffle {
  T offered[2];
  u32 from_lane;
  bool filling;
  T result;
};

// What comes from an inactive lane is undefined. It is poison, and no fault until it is stored.
template <class T>
void combine_shuffle(void* const* lanes) {
  for (u32 lane = 0; lane < simd_width; lane++) {
    auto* own = static_cast<Shuffle<T>*>(lanes[lane]);
    if (!own) continue;
    if (own->from_lane < simd_width && lanes[own->from_lane]) {
      own->result = static_cast<Shuffle<T>*>(lanes[own->from_lane])->offered[own->filling];
    } else {
      __builtin_memset(&own->result, 0xff, sizeof(T));
    }
  }
}

// `from` counts within the lane's own run of `width` lanes.
template <class T>
T shuffle(T value, T filling, u32 width, u32 from, bool takes_filling) {
  u32 first = emu_lane() / width * width;
  Shuffle<T> share = {{value, filling}, from < width ? first + from : simd_width, takes_filling};
  emu_wait_collective(combine_shuffle<T>, &share);
  return share.result;
}

template <u32 Width>
u32 ballot(bool vote) {
  return reduce<Or, Width>(u32(vote) << emu_lane() % Width);
}

template <class Bits, u32 Width>
struct Vote {
  using vote_t = Bits;
  Bits bits;

  explicit constexpr Vote(Bits bits = 0) : bits(bits) {}
  explicit constexpr operator Bits() const { return bits; }
  bool all() const { return (~u64(bits) << (64 - Width)) == 0; }
  bool any() const { return (u64(bits) << (64 - Width)) != 0; }
};

}  // namespace emu

namespace metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

inline void threadgroup_barrier(mem_flags flags) { emu_wait_threadgroup(uint(flags)); }
inline void simdgroup_barrier(mem_flags flags) { emu_wait_simdgroup(uint(flags)); }

#define EMU_REDUCE(name, Result, Operation, width)    \
  template <class T>                                  \
  emu::Result<T> name(T value) {                      \
    return emu::reduce<emu::Operation, width>(value); \
  }

#define EMU_SCAN(name, Operation, width, inclusive)            \
  template <class T>                                           \
  emu::Lane<T> name(T value) {                                 \
    return emu::scan<emu::Operation, width, inclusive>(value); \
  }

#define EMU_SHUFFLE(name, width, from)                     \
  template <class T>                                       \
  emu::Lane<T> name(T value, ushort by) {                  \
    uint lane = emu_lane() % width;                        \
    return emu::shuffle(value, value, width, from, false); \
  }

#define EMU_SHUFFLE_AND_FILL(name, width, sign)                                 \
  template <class T>                                                            \
  emu::Lane<T> name(T value, T filling, ushort by, ushort modulo = width) {     \
    uint from = emu_lane() % modulo sign by;                                    \
    return emu::shuffle(value, filling, modulo, from % modulo, from >= modulo); \
  }

#define EMU_COLLECTIVES(prefix, width)                                                            \
  EMU_REDUCE(prefix##_sum, Lane, Sum, width)                                                      \
  EMU_REDUCE(prefix##_product, Lane, Product, width)                                              \
  EMU_REDUCE(prefix##_max, Lane, Max, width)                                                      \
  EMU_REDUCE(prefix##_min, Lane, Min, width)                                                      \
  EMU_REDUCE(prefix##_and, IntegerLane, And, width)                                               \
  EMU_REDUCE(prefix##_or, IntegerLane, Or, width)                                                 \
  EMU_REDUCE(prefix##_xor, IntegerLane, Xor, width)                                               \
  EMU_SCAN(prefix##_prefix_inclusive_sum, Sum, width, true)                                       \
  EMU_SCAN(prefix##_prefix_exclusive_sum, Sum, width, false)                                      \
  EMU_SCAN(prefix##_prefix_inclusive_product, Product, width, true)                               \
  EMU_SCAN(prefix##_prefix_exclusive_product, Product, width, false)                              \
  EMU_SHUFFLE(prefix##_shuffle, width, by)                                                        \
  EMU_SHUFFLE(prefix##_broadcast, width, by)                                                      \
  EMU_SHUFFLE(prefix##_shuffle_xor, width, lane ^ by)                                             \
  EMU_SHUFFLE(prefix##_shuffle_down, width, lane + by < width ? lane + by : lane)                 \
  EMU_SHUFFLE(prefix##_shuffle_up, width, lane >= by ? lane - by : lane)                          \
  EMU_SHUFFLE(prefix##_shuffle_rotate_down, width, (lane + by) % width)                           \
  EMU_SHUFFLE(prefix##_shuffle_rotate_up, width, (lane - by) % width)                             \
  EMU_SHUFFLE_AND_FILL(prefix##_shuffle_and_fill_down, width, +)                                  \
  EMU_SHUFFLE_AND_FILL(prefix##_shuffle_and_fill_up, width, -)                                    \
  inline prefix##_vote prefix##_ballot(bool vote) {                                               \
    return prefix##_vote(emu::ballot<width>(vote));                                               \
  }                                                                                               \
  inline prefix##_vote prefix##_active_threads_mask() { return prefix##_ballot(true); }           \
  inline bool prefix##_any(bool vote) { return emu::ballot<width>(vote) != 0; }                   \
  inline bool prefix##_all(bool vote) { return emu::ballot<width>(!vote) == 0; }                  \
  inline bool prefix##_is_first() { return ctz(emu::ballot<width>(true)) == emu_lane() % width; } \
  template <class T>                                                                              \
  emu::Lane<T> prefix##_broadcast_first(T value) {                                                \
    return prefix##_broadcast(value, ctz(emu::ballot<width>(true)));                              \
  }

using simd_vote = emu::Vote<ulong, emu::simd_width>;
using quad_vote = emu::Vote<ushort, 4>;
EMU_COLLECTIVES(simd, emu::simd_width)
EMU_COLLECTIVES(quad, 4)

}  // namespace metal

// What MLX's overloads for bfloat call.
#define __metal_get_simdgroup_size(type) emu::simd_width
#define __metal_simd_broadcast simd_broadcast
#define __metal_simd_max simd_max
#define __metal_simd_min simd_min
#define __metal_simd_prefix_exclusive_product simd_prefix_exclusive_product
#define __metal_simd_prefix_exclusive_sum simd_prefix_exclusive_sum
#define __metal_simd_prefix_inclusive_product simd_prefix_inclusive_product
#define __metal_simd_prefix_inclusive_sum simd_prefix_inclusive_sum
#define __metal_simd_product simd_product
#define __metal_simd_shuffle simd_shuffle
#define __metal_simd_shuffle_and_fill_down simd_shuffle_and_fill_down
#define __metal_simd_shuffle_and_fill_up simd_shuffle_and_fill_up
#define __metal_simd_shuffle_down simd_shuffle_down
#define __metal_simd_shuffle_rotate_down simd_shuffle_rotate_down
#define __metal_simd_shuffle_rotate_up simd_shuffle_rotate_up
#define __metal_simd_shuffle_up simd_shuffle_up
#define __metal_simd_shuffle_xor simd_shuffle_xor
#define __metal_simd_sum simd_sum
#define __metal_simd_xor(value) as_type<float>(simd_xor(as_type<uint>(value)))
