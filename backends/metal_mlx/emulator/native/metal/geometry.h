// Geometric functions, and the small matrices such as float4x4.
#pragma once

namespace emu {

template <class... Arguments>
using Real = enable_if_t<__is_floating_point(Element<Common<Arguments...>>), Common<Arguments...>>;

template <class T, int N, int... I>
constexpr T sum_of_components(Vector<T, N, false, Indices<int, I...>> terms) {
  return (... + component<I>(terms));
}

}  // namespace emu

namespace metal {

template <class A, class B, class V = emu::Real<A, B>>
constexpr emu::Element<V> dot(A a, B b) {
  return emu::sum_of_components(V(a) * V(b));
}

template <class A, class V = emu::Real<A>>
emu::Element<V> length_squared(A a) {
  return dot(a, a);
}

template <class A, class V = emu::Real<A>>
emu::Element<V> length(A a) {
  return sqrt(dot(a, a));
}

template <class A, class B, class V = emu::Real<A, B>>
emu::Element<V> distance_squared(A a, B b) {
  return length_squared(V(a) - V(b));
}

template <class A, class B, class V = emu::Real<A, B>>
emu::Element<V> distance(A a, B b) {
  return length(V(a) - V(b));
}

template <class A, class V = emu::Real<A>>
V normalize(A a) {
  return V(a) * rsqrt(dot(a, a));
}

template <class A, class B, class V = emu::Real<A, B>, enable_if_t<emu::width<V> == 3, int> = 0>
V cross(A a, B b) {
  return V(a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x);
}

#define EMU_GEOMETRY using metal::distance, metal::length, metal::normalize;
namespace fast {
EMU_GEOMETRY
}
namespace precise {
EMU_GEOMETRY
}

template <class T, int Columns, int Rows = Columns>
struct matrix {
  using Column = vec<T, Rows>;
  using Row = vec<T, Columns>;
  Column columns[Columns];

  matrix() = default;

  explicit matrix(T diagonal) : columns{} {
    for (int i = 0; i < Columns && i < Rows; i++) columns[i][i] = diagonal;
  }

  template <class U>
  explicit matrix(matrix<U, Columns, Rows> other) {
    for (int i = 0; i < Columns; i++) columns[i] = Column(other[i]);
  }

  template <class... Parts, enable_if_t<sizeof...(Parts) == Columns - 2, int> = 0>
  constexpr matrix(Column first, Column second, Parts... rest) : columns{first, second, rest...} {}

  template <class... Parts, enable_if_t<sizeof...(Parts) == Columns * Rows, long> = 0>
  matrix(Parts... scalars) {
    int i = 0;
    ((columns[i / Rows][i % Rows] = T(scalars), i++), ...);
  }

  Column& operator[](long i) { return columns[emu::checked_index(i, Columns)]; }
  constexpr const Column& operator[](long i) const {
    return columns[emu::checked_index(i, Columns)];
  }

  friend matrix operator+(matrix a, matrix b) {
    for (int i = 0; i < Columns; i++) a[i] += b[i];
    return a;
  }

  friend matrix operator*(matrix a, T scale) {
    for (int i = 0; i < Columns; i++) a[i] *= scale;
    return a;
  }

  friend Column operator*(matrix a, Row b) {
    Column result = a[0] * b[0];
    for (int i = 1; i < Columns; i++) result += a[i] * b[i];
    return result;
  }

  friend Row operator*(Column a, matrix b) {
    Row result;
    for (int i = 0; i < Columns; i++) result[i] = dot(a, b[i]);
    return result;
  }

  template <int Others>
  friend matrix<T, Others, Rows> operator*(matrix a, matrix<T, Others, Columns> b) {
    matrix<T, Others, Rows> result;
    for (int i = 0; i < Others; i++) result[i] = a * b[i];
    return result;
  }

  friend matrix operator*(T scale, matrix a) { return a * scale; }
  friend matrix operator-(matrix a, matrix b) { return a + b * T(-1); }
  friend matrix& operator+=(matrix& a, matrix b) { return a = a + b; }
  friend matrix& operator-=(matrix& a, matrix b) { return a = a - b; }
  friend matrix& operator*=(matrix& a, T scale) { return a = a * scale; }
};

template <class T, int Columns, int Rows>
matrix<T, Rows, Columns> transpose(matrix<T, Columns, Rows> a) {
  matrix<T, Rows, Columns> result;
  for (int column = 0; column < Columns; column++) {
    for (int row = 0; row < Rows; row++) result[row][column] = a[column][row];
  }
  return result;
}

#define EMU_MATRIX_NAMES(columns, rows)                         \
  typedef matrix<float, columns, rows> float##columns##x##rows; \
  typedef matrix<half, columns, rows> half##columns##x##rows;
EMU_MATRIX_NAMES(2, 2)
EMU_MATRIX_NAMES(2, 3)
EMU_MATRIX_NAMES(2, 4)
EMU_MATRIX_NAMES(3, 2)
EMU_MATRIX_NAMES(3, 3)
EMU_MATRIX_NAMES(3, 4)
EMU_MATRIX_NAMES(4, 2)
EMU_MATRIX_NAMES(4, 3)
EMU_MATRIX_NAMES(4, 4)

}  // namespace metal
