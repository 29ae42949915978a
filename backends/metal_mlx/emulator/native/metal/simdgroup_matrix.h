// 8x8 matrices spread over a simdgroup, two elements to a lane. The runtime does the work.
#pragma once

namespace metal {

template <class T, int Columns, int Rows = Columns>
struct simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8, "a simdgroup_matrix is 8x8");
  static_assert(__is_floating_point(T), "a simdgroup_matrix holds half, bfloat or float");
  using storage_type = vec<T, 2>;
  storage_type _elements;

  simdgroup_matrix() = default;

  template <class U, enable_if_t<__is_arithmetic(U), int> = 0>
  explicit simdgroup_matrix(U diagonal) {
    uint row = emu::matrix_row(emu_lane()), column = emu::matrix_column(emu_lane());
    _elements = {row == column ? T(diagonal) : T(0), row == column + 1 ? T(diagonal) : T(0)};
  }

  storage_type& thread_elements() { return _elements; }
  const storage_type& thread_elements() const { return _elements; }
};

typedef simdgroup_matrix<half, 8> simdgroup_half8x8;
typedef simdgroup_matrix<bfloat, 8> simdgroup_bfloat8x8;
typedef simdgroup_matrix<float, 8> simdgroup_float8x8;

template <class T, int Columns, int Rows = Columns, class U>
simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(U value) {
  simdgroup_matrix<T, Columns, Rows> result;
  result._elements = vec<T, 2>(T(emu::castable(value)));
  return result;
}

// The origin is (column, row) in memory, whether or not the matrix is transposed.
#define EMU_TRANSFER(name, Matrix, Pointer, wait)                                       \
  template <class T>                                                                    \
  void name(Matrix matrix, Pointer memory, ulong stride = 8, ulong2 origin = ulong2(0), \
            bool transposed = false) {                                                  \
    ulong address = ulong(memory + origin.y * stride + origin.x);                       \
    vec<T, 2> elements = matrix._elements;                                              \
    emu::MatrixTransfer share = {address, stride, sizeof(T), transposed, &elements};    \
    wait(&share);                                                                       \
    matrix._elements = elements;                                                        \
  }

template <class T>
using _Tile = simdgroup_matrix<T, 8, 8>;

EMU_TRANSFER(simdgroup_load, _Tile<T>&, const device T*, emu_wait_matrix_load)
EMU_TRANSFER(simdgroup_load, _Tile<T>&, const threadgroup T*, emu_wait_matrix_load)
EMU_TRANSFER(simdgroup_store, _Tile<T>, device T*, emu_wait_matrix_store)
EMU_TRANSFER(simdgroup_store, _Tile<T>, threadgroup T*, emu_wait_matrix_store)

template <class D, class A, class B, class C>
void simdgroup_multiply_accumulate(_Tile<D>& d, _Tile<A> a, _Tile<B> b, _Tile<C> c) {
  emu::MatrixProduct share = {{float(a._elements.x), float(a._elements.y)},
                              {float(b._elements.x), float(b._elements.y)},
                              {float(c._elements.x), float(c._elements.y)}};
  emu_wait_matrix_product(&share);
  d._elements.x = D(share.c[0]);
  d._elements.y = D(share.c[1]);
}

template <class D, class A, class B>
void simdgroup_multiply(_Tile<D>& d, _Tile<A> a, _Tile<B> b) {
  simdgroup_multiply_accumulate(d, a, b, make_filled_simdgroup_matrix<float, 8>(0));
}

template <class T>
_Tile<T> operator*(_Tile<T> a, _Tile<T> b) {
  simdgroup_multiply(a, a, b);
  return a;
}

}  // namespace metal
