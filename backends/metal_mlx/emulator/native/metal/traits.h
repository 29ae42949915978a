// Type traits, numeric_limits and array.
#pragma once

namespace metal {

template <class T, T Value>
struct integral_constant {
  using value_type = T;
  using type = integral_constant;
  static constexpr T value = Value;
  constexpr operator T() const { return Value; }
};
template <bool Value>
using bool_constant = integral_constant<bool, Value>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <bool, class T = void>
struct enable_if {};
template <class T>
struct enable_if<true, T> {
  using type = T;
};
template <bool Condition, class T = void>
using enable_if_t = typename enable_if<Condition, T>::type;

template <bool, class T, class U>
struct conditional {
  using type = U;
};
template <class T, class U>
struct conditional<true, T, U> {
  using type = T;
};
template <bool Condition, class T, class U>
using conditional_t = typename conditional<Condition, T, U>::type;

#define EMU_PREDICATE(name)                    \
  template <class T>                           \
  struct name : bool_constant<__##name(T)> {}; \
  template <class T>                           \
  constexpr bool name##_v = __##name(T);
EMU_PREDICATE(is_arithmetic)
EMU_PREDICATE(is_array)
EMU_PREDICATE(is_const)
EMU_PREDICATE(is_floating_point)
EMU_PREDICATE(is_integral)
EMU_PREDICATE(is_pointer)
EMU_PREDICATE(is_reference)
EMU_PREDICATE(is_scalar)
EMU_PREDICATE(is_signed)
EMU_PREDICATE(is_unsigned)
EMU_PREDICATE(is_void)

#define EMU_TRANSFORM(name, builtin) \
  template <class T>                 \
  struct name {                      \
    using type = builtin(T);         \
  };                                 \
  template <class T>                 \
  using name##_t = typename name<T>::type;
EMU_TRANSFORM(make_signed, __make_signed)
EMU_TRANSFORM(make_unsigned, __make_unsigned)
EMU_TRANSFORM(remove_const, __remove_const)
EMU_TRANSFORM(remove_cv, __remove_cv)
EMU_TRANSFORM(remove_extent, __remove_extent)
EMU_TRANSFORM(remove_pointer, __remove_pointer)
EMU_TRANSFORM(remove_reference, __remove_reference_t)

template <class T>
struct remove_addrspace {
  using type = T;
};
template <class T>
struct remove_addrspace<device T> : remove_addrspace<T> {};
template <class T>
struct remove_addrspace<threadgroup T> : remove_addrspace<T> {};
template <class T>
struct remove_addrspace<constant T> : remove_addrspace<const T> {};
template <class T>
using remove_addrspace_t = typename remove_addrspace<T>::type;

template <class A, class B>
constexpr bool is_same_v = __is_same(A, B);
template <class A, class B>
struct is_same : bool_constant<is_same_v<A, B>> {};

template <class... Conditions>
struct _disjunction : bool_constant<(Conditions::value || ...)> {};

template <class From, class To>
constexpr bool is_convertible_v = __is_convertible(From, To);
template <class From, class To>
struct is_convertible : bool_constant<is_convertible_v<From, To>> {};

template <class T>
struct numeric_limits {
  static constexpr bool is_integer = true;
  static constexpr bool is_signed = __is_signed(T);
  static constexpr bool has_infinity = false;
  static constexpr int digits = 8 * sizeof(T) - is_signed;
  static constexpr T max() { return T(~0ul >> (64 - digits)); }
  static constexpr T min() { return is_signed ? T(-max() - 1) : T(0); }
  static constexpr T lowest() { return min(); }
  static constexpr T infinity() { return T(0); }
  static constexpr T quiet_NaN() { return T(0); }
};

#define EMU_FLOAT_LIMITS(T, prefix, precision)                       \
  template <>                                                        \
  struct numeric_limits<T> {                                         \
    static constexpr bool is_integer = false;                        \
    static constexpr bool is_signed = true;                          \
    static constexpr bool has_infinity = true;                       \
    static constexpr int digits = precision;                         \
    static constexpr T max() { return prefix##_MAX; }                \
    static constexpr T min() { return prefix##_MIN; }                \
    static constexpr T lowest() { return -max(); }                   \
    static constexpr T epsilon() { return prefix##_EPSILON; }        \
    static constexpr T denorm_min() { return T(min() * epsilon()); } \
    static constexpr T infinity() { return T(INFINITY); }            \
    static constexpr T quiet_NaN() { return T(NAN); }                \
  };
EMU_FLOAT_LIMITS(float, FLT, 24)
EMU_FLOAT_LIMITS(half, HALF, 11)
EMU_FLOAT_LIMITS(bfloat, BFLT, 8)

}  // namespace metal

namespace emu {

template <class T, class... Choices>
constexpr bool is_one_of = (__is_same(T, Choices) || ...);

// mends.py puts this and the next into a kernel's text.
template <class T>
constexpr T copied(T value) {
  return value;
}

// Clang casts between half and bfloat only by way of float.
template <class T>
constexpr metal::conditional_t<is_one_of<T, half, bfloat>, float, T> castable(T value) {
  return value;
}

constexpr i64 checked_index(i64 index, u64 length) {
  if (u64(index) >= length) emu_bad_index(index, length);
  return index;
}

}  // namespace emu

namespace metal {

// Only a hint to Apple's compiler.
template <class T>
using uniform = T;
template <class T>
constexpr T make_uniform(T value) {
  return value;
}

template <class T, size_t N>
struct array {
  T _elements[N];

  constexpr size_t size() const { return N; }
  constexpr T& operator[](size_t i) { return _elements[emu::checked_index(i, N)]; }
  constexpr const T& operator[](size_t i) const { return _elements[emu::checked_index(i, N)]; }
};

}  // namespace metal
