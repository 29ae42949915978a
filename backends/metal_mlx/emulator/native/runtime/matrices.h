// Operations on simdgroup matrices, each done once for all 32 lanes.
#pragma once

#include "memory.h"

namespace emu {

inline void require_all(void* const* lanes) {
  u32 active = 0;
  for (u32 lane = 0; lane < simd_width; lane++) active += lanes[lane] != nullptr;
  launch->fault.size = active;
  if (active != simd_width) fail("matrix with inactive lanes");
}

inline void multiply_matrices(void* const* lanes) {
  require_all(lanes);
  float a[8][8], b[8][8], c[8][8];
  for (u32 lane = 0; lane < simd_width; lane++) {
    const auto& share = *static_cast<MatrixProduct*>(lanes[lane]);
    u32 row = matrix_row(lane), column = matrix_column(lane);
    __builtin_memcpy(&a[row][column], share.a, sizeof share.a);
    __builtin_memcpy(&b[row][column], share.b, sizeof share.b);
    __builtin_memcpy(&c[row][column], share.c, sizeof share.c);
  }
  for (u32 row = 0; row < 8; row++) {
    for (u32 k = 0; k < 8; k++) {
      for (u32 column = 0; column < 8; column++) c[row][column] += a[row][k] * b[k][column];
    }
  }
  for (u32 lane = 0; lane < simd_width; lane++) {
    auto& share = *static_cast<MatrixProduct*>(lanes[lane]);
    __builtin_memcpy(share.c, &c[matrix_row(lane)][matrix_column(lane)], sizeof share.c);
  }
  launch->matrix_multiplies++;
}

// Calls move(address, elements, size, alignment) on each lane's elements, as that lane.
template <class Move>
void transfer_matrix(void* const* lanes, Move move) {
  require_all(lanes);
  const auto& first = *static_cast<MatrixTransfer*>(lanes[0]);
  Thread* simdgroup = current;
  u64 size = first.element_size;
  for (u32 lane = 0; lane < simd_width; lane++) {
    const auto& share = *static_cast<MatrixTransfer*>(lanes[lane]);
    current = simdgroup + lane;
    if (share.address != first.address || share.stride != first.stride ||
        share.transposed != first.transposed) {
      fail("matrix address differs");
    }
    u64 row = matrix_row(lane), column = matrix_column(lane);
    char* elements = static_cast<char*>(share.elements);
    if (share.transposed) {
      u64 address = share.address + (column * share.stride + row) * size;
      move(address, elements, size, size);
      move(address + share.stride * size, elements + size, size, size);
    } else {
      move(share.address + (row * share.stride + column) * size, elements, 2 * size, size);
    }
  }
}

inline void load_matrix(void* const* lanes) {
  transfer_matrix(lanes, [](u64 address, char* elements, u64 size, u64 alignment) {
    copy(elements, load(address, size, alignment), size);
  });
  launch->matrix_loads++;
}

inline void store_matrix(void* const* lanes) { transfer_matrix(lanes, store); }

}  // namespace emu
