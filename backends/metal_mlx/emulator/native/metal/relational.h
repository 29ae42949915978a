// Classification, select, any and all.
#pragma once

namespace metal {

#define EMU_CLASSIFY(name)                                  \
  inline bool name(float a) { return __builtin_##name(a); } \
  inline bool name(half a) { return __builtin_##name(a); }  \
  inline bool name(bfloat a) { return name(float(a)); }     \
  EMU_FOR_VECTORS(name)
EMU_CLASSIFY(isfinite)
EMU_CLASSIFY(isinf)
EMU_CLASSIFY(isnan)
EMU_CLASSIFY(isnormal)
EMU_CLASSIFY(signbit)

#define EMU_SELECT(T) \
  constexpr T select(T if_false, T if_true, bool choice) { return choice ? if_true : if_false; }
EMU_SELECT(bool)
EMU_SELECT(char)
EMU_SELECT(int8_t)
EMU_SELECT(uchar)
EMU_SELECT(short)
EMU_SELECT(ushort)
EMU_SELECT(int)
EMU_SELECT(uint)
EMU_SELECT(long)
EMU_SELECT(ulong)
EMU_SELECT(half)
EMU_SELECT(bfloat)
EMU_SELECT(float)

template <class A, class B, class Choice, class V = emu::Common<A, B>,
          class Mask = vec<bool, emu::width<V>>,
          enable_if_t<__is_convertible(Choice, Mask), int> = 0>
constexpr V select(A if_false, B if_true, Choice choice) {
  auto scalar = [](auto a, auto b, bool chosen) { return chosen ? b : a; };
  return emu::apply_each(emu::Count<emu::width<V>>(), scalar, V(if_false), V(if_true),
                         Mask(choice));
}

constexpr bool any(bool a) { return a; }
constexpr bool all(bool a) { return a; }

template <int N, bool Packed, int... I>
constexpr bool any(emu::Vector<bool, N, Packed, emu::Indices<int, I...>> mask) {
  return (emu::component<I>(mask) || ...);
}

template <int N, bool Packed, int... I>
constexpr bool all(emu::Vector<bool, N, Packed, emu::Indices<int, I...>> mask) {
  return (emu::component<I>(mask) && ...);
}

}  // namespace metal
