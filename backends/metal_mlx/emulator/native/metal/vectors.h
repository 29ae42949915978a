// Vectors. They are classes because clang's own vectors have no constructors, compare to integers
// and reinterpret their bits when cast.
#pragma once

namespace emu {

template <class, int... I>
struct Indices {};
template <int N>
using Count = __make_integer_seq<Indices, int, N>;

template <class T, int N, bool Packed, class = Count<N>>
struct Vector;

}  // namespace emu

namespace metal {

template <class T, int N>
using vec = emu::Vector<T, N, false>;
template <class T, int N>
using packed_vec = emu::Vector<T, N, true>;

}  // namespace metal

namespace emu {

using metal::enable_if_t;
using metal::vec;

// A scalar's width is 1, and that of anything else but a vector is 0.
template <class T>
struct Shape {
  using Element = T;
  static constexpr int width = __is_arithmetic(T) || __is_enum(T);
};
template <class T, int N, bool Packed>
struct Shape<Vector<T, N, Packed>> {
  using Element = T;
  static constexpr int width = N;
};
template <class T>
using Element = typename Shape<T>::Element;
template <class T>
constexpr int width = Shape<T>::width;

// Component I of a vector; a scalar stands for all of them.
template <int I, class T>
constexpr Element<T> component(const T& value) {
  if constexpr (width<T> <= 1) {
    return value;
  } else if constexpr (width<T> > 4) {
    return value._elements[I];
  } else if constexpr (I == 0) {
    return value.x;
  } else if constexpr (I == 1) {
    return value.y;
  } else if constexpr (I == 2) {
    return value.z;
  } else {
    return value.w;
  }
}

// Component I of the arguments laid end to end.
template <int I, class First, class... Rest>
constexpr auto joined(const First& first, const Rest&... rest) {
  if constexpr (I < width<First>) {
    return component<I>(first);
  } else {
    return joined<I - width<First>>(rest...);
  }
}

template <class T, int N>
struct Components {
  T _elements[N];
};
template <class T>
struct Components<T, 2> {
  T x, y;
};
template <class T>
struct Components<T, 3> {
  T x, y, z;
};
template <class T>
struct Components<T, 4> {
  T x, y, z, w;
};

#define EMU_BINARY(op, Result)                                             \
  friend constexpr Result operator op(V a, V b) {                          \
    return Result{Element<Result>(component<I>(a) op component<I>(b))...}; \
  }
#define EMU_ARITHMETIC(op)                                                   \
  EMU_BINARY(op, V)                                                          \
  friend constexpr V& operator op##=(V& a, V b) { return a = V(a) op b; }    \
  friend constexpr Packed& operator op##=(Packed& a, V b) { return a = V(a) op b; }
#define EMU_UNARY(op, Result)                              \
  friend constexpr Result operator op(V a) {               \
    return Result{Element<Result>(op component<I>(a))...}; \
  }

// A base of the packed and the aligned vector alike, so that the two mix.
template <class T, int... I>
struct Operators : Components<T, sizeof...(I)> {
 private:
  using V = vec<T, sizeof...(I)>;
  using Packed = metal::packed_vec<T, sizeof...(I)>;
  using Mask = vec<bool, sizeof...(I)>;

  EMU_ARITHMETIC(+)
  EMU_ARITHMETIC(-)
  EMU_ARITHMETIC(*)
  EMU_ARITHMETIC(/)
  EMU_ARITHMETIC(%)
  EMU_ARITHMETIC(&)
  EMU_ARITHMETIC(|)
  EMU_ARITHMETIC(^)
  EMU_ARITHMETIC(<<)
  EMU_ARITHMETIC(>>)
  EMU_BINARY(==, Mask)
  EMU_BINARY(!=, Mask)
  EMU_BINARY(<, Mask)
  EMU_BINARY(<=, Mask)
  EMU_BINARY(>, Mask)
  EMU_BINARY(>=, Mask)
  EMU_BINARY(&&, Mask)
  EMU_BINARY(||, Mask)
  EMU_UNARY(+, V)
  EMU_UNARY(-, V)
  EMU_UNARY(~, V)
  EMU_UNARY(!, Mask)

  friend constexpr V& operator++(V& a) { return a += V(1); }
  friend constexpr V& operator--(V& a) { return a -= V(1); }
  friend constexpr V operator++(V& a, int) {
    V before = a;
    return ++a, before;
  }
  friend constexpr V operator--(V& a, int) {
    V before = a;
    return --a, before;
  }
};

// A swizzle is a property: reading or assigning it calls a method.
#define EMU_SWIZZLE(name, ...)                                          \
  constexpr auto _get_##name() const { return _gather<__VA_ARGS__>(); } \
  template <class Value>                                                \
  void _put_##name(Value value) {                                       \
    _scatter<__VA_ARGS__>(value);                                       \
  }                                                                     \
  __declspec(property(get = _get_##name, put = _put_##name)) T name;

constexpr int padded(int count) { return count == 3 ? 4 : count; }

template <class T, int N, bool Packed, int... I>
struct alignas(sizeof(T) * (Packed ? 1 : padded(N)))
    Vector<T, N, Packed, Indices<int, I...>> : Operators<T, I...> {
  using Base = Operators<T, I...>;

  Vector() = default;
  constexpr Vector(T all) : Base{{(void(I), all)...}} {}
  constexpr Vector(Vector<T, N, !Packed> other) : Base{{component<I>(other)...}} {}

  // Metal converts to bfloat, and between vectors, only when asked to.
  template <class U, enable_if_t<__is_floating_point(U) && !__is_same(T, U) &&
                                     is_one_of<bfloat, T, U> && !__is_same(T, float),
                                 int> = 0>
  explicit constexpr Vector(U all) : Vector(T(float(all))) {}
  template <class U, bool OtherPacked, enable_if_t<!__is_same(T, U), int> = 0>
  explicit constexpr Vector(Vector<U, N, OtherPacked> other)
      : Base{{T(castable(component<I>(other)))...}} {}

  template <class... Parts,
            enable_if_t<(sizeof...(Parts) > 1) && (width<Parts> + ... + 0) == N, int> = 0>
  constexpr Vector(Parts... parts)
      : Vector(metal::bool_constant<sizeof...(Parts) == N>(), parts...) {}

  // The rest are 0. lint.py allows this only in braces.
  template <class... Scalars, enable_if_t<(sizeof...(Scalars) > 1 && sizeof...(Scalars) < N) &&
                                              ((width<Scalars> == 1) && ...),
                                          long> = 0>
  constexpr Vector(Scalars... scalars) : Vector(metal::true_type(), scalars...) {}

  T& operator[](i64 i) { return reinterpret_cast<T*>(this)[checked_index(i, N)]; }
  constexpr const T& operator[](i64 i) const {
    checked_index(i, N);
    if constexpr (N > 4) {
      return this->_elements[i];
    } else if (__builtin_is_constant_evaluated()) {
      if constexpr (N > 3)
        if (i == 3) return this->w;
      if constexpr (N > 2)
        if (i == 2) return this->z;
      return i == 1 ? this->y : this->x;
    } else {
      return (&this->x)[i];
    }
  }

  // dialect.py lists those that the kernel may use: all 680 would be slow to compile.
  EMU_SWIZZLES

 private:
  template <class... Scalars>
  constexpr Vector(metal::true_type, Scalars... scalars) : Base{{T(castable(scalars))...}} {}
  template <class... Parts>
  constexpr Vector(metal::false_type, Parts... parts)
      : Base{{T(castable(joined<I>(parts...)))...}} {}

  template <int... Chosen>
  constexpr auto _gather() const {
    static_assert(((Chosen < N) && ...), "vector component access exceeds the vector's size");
    if constexpr (sizeof...(Chosen) == 1) {
      return component<Chosen...>(*this);
    } else {
      return vec<T, sizeof...(Chosen)>(component<Chosen>(*this)...);
    }
  }

  template <int... Chosen>
  void _scatter(metal::conditional_t<sizeof...(Chosen) == 1, T, vec<T, sizeof...(Chosen)>> value) {
    static_assert(((Chosen < N) && ...), "vector component access exceeds the vector's size");
    static_assert(((1 << Chosen) + ...) == ((1 << Chosen) | ...),
                  "vector is not assignable (contains duplicate components)");
    const T* next = reinterpret_cast<const T*>(&value);
    (((*this)[Chosen] = *next++), ...);
  }
};

// The aligned vector type among the arguments of a function that works on each component. The other
// arguments must convert to it. If there is none, the function is not a candidate.
template <class... Arguments>
struct FirstVector {};
template <class First, class... Rest>
struct FirstVector<First, Rest...> : FirstVector<Rest...> {};
template <class T, int N, bool Packed, class... Rest>
struct FirstVector<Vector<T, N, Packed>, Rest...> {
  using Type = vec<T, N>;
};
template <class... Arguments>
using Common =
    enable_if_t<(__is_convertible(Arguments, typename FirstVector<Arguments...>::Type) && ...),
                typename FirstVector<Arguments...>::Type>;

template <int I, class Function, class... Vectors>
constexpr auto apply_at(Function function, const Vectors&... vectors) {
  return function(component<I>(vectors)...);
}

template <int... I, class Function, class... Vectors>
constexpr auto apply_each(Indices<int, I...>, Function function, Vectors... vectors) {
  using Result = decltype(apply_at<0>(function, vectors...));
  return vec<Result, sizeof...(I)>(apply_at<I>(function, vectors...)...);
}

}  // namespace emu

// Extends the scalar function `name`, declared before it, to vectors.
#define EMU_FOR_VECTORS(name)                                                        \
  template <class... Arguments, class V = emu::Common<Arguments...>,                 \
            class = decltype(name((void(sizeof(Arguments)), emu::Element<V>())...))> \
  constexpr auto name(Arguments... arguments) {                                      \
    auto scalar = [](auto... components) { return name(components...); };            \
    return emu::apply_each(emu::Count<emu::width<V>>(), scalar, V(arguments)...);    \
  }

#define EMU_VECTOR_NAMES(name, T)                   \
  typedef metal::vec<T, 2> name##2;                 \
  typedef metal::vec<T, 3> name##3;                 \
  typedef metal::vec<T, 4> name##4;                 \
  typedef metal::packed_vec<T, 2> packed_##name##2; \
  typedef metal::packed_vec<T, 3> packed_##name##3; \
  typedef metal::packed_vec<T, 4> packed_##name##4;

// Metal has these names both inside its namespace and outside.
#define EMU_ALL_VECTOR_NAMES       \
  EMU_VECTOR_NAMES(bool, bool)     \
  EMU_VECTOR_NAMES(char, char)     \
  EMU_VECTOR_NAMES(uchar, uchar)   \
  EMU_VECTOR_NAMES(short, short)   \
  EMU_VECTOR_NAMES(ushort, ushort) \
  EMU_VECTOR_NAMES(int, int)       \
  EMU_VECTOR_NAMES(uint, uint)     \
  EMU_VECTOR_NAMES(long, long)     \
  EMU_VECTOR_NAMES(ulong, ulong)   \
  EMU_VECTOR_NAMES(half, half)     \
  EMU_VECTOR_NAMES(bfloat, bfloat) \
  EMU_VECTOR_NAMES(float, float)
EMU_ALL_VECTOR_NAMES
namespace metal {
EMU_ALL_VECTOR_NAMES
}
