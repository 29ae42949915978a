// The conversions that LLVM calls where a processor has no instruction for half or bfloat. They
// round to nearest even and keep a NaN's payload.
#pragma once

#include "../interface.h"

namespace emu {

inline u32 bits(float value) { return __builtin_bit_cast(u32, value); }
inline float from_bits(u32 value) { return __builtin_bit_cast(float, value); }

constexpr u32 float_infinity = 0x7f800000;

inline u16 half_bits(float value) {
  u32 sign = bits(value) >> 16 & 0x8000, magnitude = bits(value) & 0x7fffffff;
  if (magnitude > float_infinity) return sign | 0x7e00 | (magnitude >> 13 & 0x3ff);
  if (magnitude >= bits(65520.0f)) return sign | 0x7c00;
  // Adding 0.5 leaves a subnormal half, correctly rounded, in the low bits.
  if (magnitude < bits(0x1p-14f)) return sign | (bits(from_bits(magnitude) + 0.5f) - bits(0.5f));
  return sign | (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

inline float half_value(u16 half) {
  u32 sign = u32(half & 0x8000) << 16, magnitude = half & 0x7fff;
  if (magnitude >= 0x7c00) return from_bits(sign | float_infinity | magnitude << 13);
  if (magnitude < 0x400) return from_bits(sign | bits(float(magnitude) * 0x1p-24f));
  return from_bits(sign | ((magnitude << 13) + (112 << 23)));
}

inline u16 bfloat_bits(float value) {
  u32 all = bits(value);
  return value != value ? all >> 16 | 0x40 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
}

}  // namespace emu

#pragma GCC visibility push(default)
extern "C" {
float __extendhfsf2(_Float16 value) { return emu::half_value(__builtin_bit_cast(emu::u16, value)); }
_Float16 __truncsfhf2(float value) { return __builtin_bit_cast(_Float16, emu::half_bits(value)); }
// Returned as a half, which travels in the same register: handling a bfloat would call this again.
_Float16 __truncsfbf2(float value) { return __builtin_bit_cast(_Float16, emu::bfloat_bits(value)); }
}
#pragma GCC visibility pop
