// Integer functions.
#pragma once

namespace emu {

template <class T>
using Integer = enable_if_t<__is_integral(T) && !__is_same(T, bool), T>;

template <class T>
constexpr uint bit_count = 8 * sizeof(T);

template <class T>
constexpr u64 unsigned_bits(T value) {
  return metal::make_unsigned_t<T>(value);
}

// It holds any product of two.
template <class T>
using Doubled = metal::conditional_t<__is_signed(T), __int128, unsigned __int128>;

template <class T, class Wide>
constexpr T saturated(Wide value) {
  using Limits = metal::numeric_limits<T>;
  return value < Limits::min() ? Limits::min() : value > Limits::max() ? Limits::max() : T(value);
}

}  // namespace emu

namespace metal {

#define EMU_ORDERING(T)                                                    \
  constexpr T abs(T a) { return a < 0 ? -a : a; }                          \
  constexpr T max(T a, T b) { return a < b ? b : a; }                      \
  constexpr T min(T a, T b) { return b < a ? b : a; }                      \
  constexpr T clamp(T a, T low, T high) { return min(max(a, low), high); } \
  constexpr T max3(T a, T b, T c) { return max(max(a, b), c); }            \
  constexpr T min3(T a, T b, T c) { return min(min(a, b), c); }            \
  constexpr T median3(T a, T b, T c) { return clamp(c, min(a, b), max(a, b)); }
EMU_ORDERING(char)
EMU_ORDERING(int8_t)
EMU_ORDERING(uchar)
EMU_ORDERING(short)
EMU_ORDERING(ushort)
EMU_ORDERING(int)
EMU_ORDERING(uint)
EMU_ORDERING(long)
EMU_ORDERING(ulong)

#define EMU_EXTEND_MATHS(count, name, value) EMU_FOR_VECTORS(name)
EMU_MATHS(EMU_EXTEND_MATHS)

#define EMU_INTEGER(count, name, value)                       \
  template <class T>                                          \
  constexpr emu::Integer<T> name(EMU_PARAMETERS_##count(T)) { \
    return T(value);                                          \
  }                                                           \
  EMU_FOR_VECTORS(name)
EMU_INTEGER(1, popcount, __builtin_popcountl(emu::unsigned_bits(a)))
EMU_INTEGER(1, ctz, a ? __builtin_ctzl(a) : emu::bit_count<T>)
EMU_INTEGER(1, clz, emu::bit_count<T> - (a ? 64 - __builtin_clzl(emu::unsigned_bits(a)) : 0))
EMU_INTEGER(1, reverse_bits, __builtin_bitreverse64(a) >> (64 - emu::bit_count<T>))
EMU_INTEGER(2, absdiff, a < b ? b - a : a - b)
EMU_INTEGER(2, addsat, emu::saturated<T>(__int128(a) + b))
EMU_INTEGER(2, subsat, emu::saturated<T>(__int128(a) - b))
EMU_INTEGER(2, hadd, (__int128(a) + b) >> 1)
EMU_INTEGER(2, rhadd, (__int128(a) + b + 1) >> 1)
EMU_INTEGER(2, mulhi, emu::Doubled<T>(a) * b >> emu::bit_count<T>)
EMU_INTEGER(2, mul24, a* b)
EMU_INTEGER(2, rotate,
            emu::unsigned_bits(a) << b % emu::bit_count<T> |
                emu::unsigned_bits(a) >> -b % emu::bit_count<T>)
EMU_INTEGER(3, mad24, a* b + c)
EMU_INTEGER(3, madhi, mulhi(a, b) + c)
EMU_INTEGER(3, madsat, emu::saturated<T>(emu::Doubled<T>(a) * b + c))

template <class T>
constexpr emu::Integer<T> extract_bits(T value, uint offset, uint bits) {
  using Wide = conditional_t<__is_signed(T), long, ulong>;
  return bits ? T(Wide(ulong(value) << (64 - offset - bits)) >> (64 - bits)) : T(0);
}

template <class T>
constexpr emu::Integer<T> insert_bits(T base, T insert, uint offset, uint bits) {
  ulong mask = bits ? ~0ul >> (64 - bits) << offset : 0;
  return T((base & ~mask) | (ulong(insert) << offset & mask));
}

}  // namespace metal
