// Floating-point functions. fast:: and precise:: both give the C library's result.
//
// Scalar overloads are not templates, so that max(1.0f, 1) is ambiguous, as it is in Metal. Each is
// built on a __metal_ function, which is also what MLX's overloads for bfloat call.
#pragma once

#define __METAL_MAYBE_FAST_MATH__ 0
#define __METAL_FAST_MATH__ 0
#define __METAL_PRECISE_MATH__ 0

namespace emu {

// Metal converts a bfloat to float but not back, so such a call has only one candidate there.
template <class... Arguments>
using Widened =
    enable_if_t<(is_one_of<Arguments, float, bfloat> && ...) && is_one_of<bfloat, Arguments...>,
                float>;

inline float turns(float x) { return __builtin_fmodf(x, 2.0f) * M_PI_F; }
inline float clamp(float x, float low, float high) {
  return __builtin_fminf(__builtin_fmaxf(x, low), high);
}
// It stays under 1 in the caller's type, and a NaN stays one.
inline float fraction(float x, float most) {
  float part = x - __builtin_floorf(x);
  return part > most ? most : part;
}
inline float smooth(float t) { return t * t * (3 - 2 * t); }

}  // namespace emu

#define EMU_LIBM_1(F, name) F(1, name, __builtin_##name##f(a))
#define EMU_LIBM_2(F, name) F(2, name, __builtin_##name##f(a, b))

// F(number of arguments, name, value in terms of a, b and c)
#define EMU_MATHS(F)                                                          \
  EMU_LIBM_1(F, acos)                                                         \
  EMU_LIBM_1(F, acosh)                                                        \
  EMU_LIBM_1(F, asin)                                                         \
  EMU_LIBM_1(F, asinh)                                                        \
  EMU_LIBM_1(F, atan)                                                         \
  EMU_LIBM_1(F, atanh)                                                        \
  EMU_LIBM_1(F, ceil)                                                         \
  EMU_LIBM_1(F, cos)                                                          \
  EMU_LIBM_1(F, cosh)                                                         \
  EMU_LIBM_1(F, exp)                                                          \
  EMU_LIBM_1(F, exp2)                                                         \
  EMU_LIBM_1(F, fabs)                                                         \
  EMU_LIBM_1(F, floor)                                                        \
  EMU_LIBM_1(F, log)                                                          \
  EMU_LIBM_1(F, log10)                                                        \
  EMU_LIBM_1(F, log2)                                                         \
  EMU_LIBM_1(F, rint)                                                         \
  EMU_LIBM_1(F, round)                                                        \
  EMU_LIBM_1(F, sin)                                                          \
  EMU_LIBM_1(F, sinh)                                                         \
  EMU_LIBM_1(F, sqrt)                                                         \
  EMU_LIBM_1(F, tan)                                                          \
  EMU_LIBM_1(F, tanh)                                                         \
  EMU_LIBM_1(F, trunc)                                                        \
  EMU_LIBM_2(F, atan2)                                                        \
  EMU_LIBM_2(F, copysign)                                                     \
  EMU_LIBM_2(F, fdim)                                                         \
  EMU_LIBM_2(F, fmax)                                                         \
  EMU_LIBM_2(F, fmin)                                                         \
  EMU_LIBM_2(F, fmod)                                                         \
  EMU_LIBM_2(F, pow)                                                          \
  F(1, abs, __builtin_fabsf(a))                                               \
  F(1, cospi, __builtin_cosf(emu::turns(a)))                                  \
  F(1, sinpi, __builtin_sinf(emu::turns(a)))                                  \
  F(1, tanpi, __builtin_tanf(emu::turns(a)))                                  \
  F(1, exp10, __builtin_powf(10, a))                                          \
  F(1, fract, emu::fraction(a, 0x1.fffffep-1f))                               \
  F(1, rsqrt, 1 / __builtin_sqrtf(a))                                         \
  F(1, saturate, emu::clamp(a, 0, 1))                                         \
  F(1, sign, a > 0 ? 1 : a < 0 ? -1 : a == 0 ? a : 0)                         \
  F(2, divide, a / b)                                                         \
  F(2, max, __builtin_fmaxf(a, b))                                            \
  F(2, min, __builtin_fminf(a, b))                                            \
  F(2, powr, a < 0 ? NAN : __builtin_powf(a, b))                              \
  F(2, step, b < a ? 0 : 1)                                                   \
  F(3, clamp, emu::clamp(a, b, c))                                            \
  F(3, fma, __builtin_fmaf(a, b, c))                                          \
  F(3, fmax3, __builtin_fmaxf(__builtin_fmaxf(a, b), c))                      \
  F(3, fmin3, __builtin_fminf(__builtin_fminf(a, b), c))                      \
  F(3, fmedian3, emu::clamp(c, __builtin_fminf(a, b), __builtin_fmaxf(a, b))) \
  F(3, max3, __metal_fmax3(a, b, c))                                          \
  F(3, min3, __metal_fmin3(a, b, c))                                          \
  F(3, median3, __metal_fmedian3(a, b, c))                                    \
  F(3, mix, a + (b - a) * c)                                                  \
  F(3, smoothstep, emu::smooth(emu::clamp((c - a) / (b - a), 0, 1)))

#define EMU_PARAMETERS_1(T) T a
#define EMU_PARAMETERS_2(T) T a, T b
#define EMU_PARAMETERS_3(T) T a, T b, T c
#define EMU_ARGUMENTS(count) EMU_PARAMETERS_##count()

#define EMU_BUILTIN(count, name, value) \
  inline float __metal_##name(EMU_PARAMETERS_##count(float), int = 0) { return value; }
EMU_MATHS(EMU_BUILTIN)

inline float __metal_fract(half a) { return emu::fraction(a, 0x1.ffcp-1f); }
inline float __metal_ldexp(float a, int exponent, int = 0) { return __builtin_ldexpf(a, exponent); }
inline float __metal_frexp(float a, int* exponent) { return __builtin_frexpf(a, exponent); }
inline float __metal_nextafter(float a, float b) { return __builtin_nextafterf(a, b); }

#define EMU_SCALAR(T, count, name) \
  inline T name(EMU_PARAMETERS_##count(T)) { return T(__metal_##name(EMU_ARGUMENTS(count))); }

// fast:: and precise:: have no overloads for half, so there a half gives a float.
#define EMU_FOR_FLOAT(count, name, value) \
  EMU_SCALAR(float, count, name)          \
  EMU_FOR_VECTORS(name)

#define EMU_FOR_FLOAT_AND_HALF(count, name, value)          \
  EMU_SCALAR(float, count, name)                            \
  EMU_SCALAR(half, count, name)                             \
  template <class... Arguments>                             \
  emu::Widened<Arguments...> name(Arguments... arguments) { \
    return name(float(arguments)...);                       \
  }

#define EMU_WITH_TWO_RESULTS(T)                                                 \
  inline T ldexp(T a, int exponent) { return T(__metal_ldexp(a, exponent)); }   \
  inline T frexp(T a, int& exponent) { return T(__metal_frexp(a, &exponent)); } \
  inline T modf(T a, T& whole) { return a - (whole = T(__metal_trunc(a))); }    \
  inline T sincos(T a, T& cosine) { return cosine = T(__metal_cos(a)), T(__metal_sin(a)); }

namespace metal {

// integers.h extends these to vectors, once it has added its own overloads.
EMU_MATHS(EMU_FOR_FLOAT_AND_HALF)
EMU_WITH_TWO_RESULTS(float)
EMU_WITH_TWO_RESULTS(half)
EMU_SCALAR(float, 2, nextafter)
inline int ilogb(float a) { return __builtin_ilogbf(a); }

namespace fast {
EMU_MATHS(EMU_FOR_FLOAT)
EMU_WITH_TWO_RESULTS(float)
}  // namespace fast

namespace precise {
EMU_MATHS(EMU_FOR_FLOAT)
EMU_WITH_TWO_RESULTS(float)
}  // namespace precise

}  // namespace metal
