// What a compiled kernel and the runtime know of each other.
#pragma once

namespace emu {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long;
using i64 = long;

constexpr u32 simd_width = 32;

// A kernel never holds the real address of a buffer or a threadgroup variable. It holds this tag,
// the buffer's number and a biased offset, so an index that is wrong by any amount still names its
// buffer. instrument.py builds the same numbers.
constexpr u64 address_tag = 1ul << 62;
constexpr u32 buffer_shift = 48;
constexpr u64 offset_bias = 1ul << 47;

// Named as Metal names them.
struct Attributes {
  u32 thread_position_in_grid[3];
  u32 thread_position_in_threadgroup[3];
  u32 threadgroup_position_in_grid[3];
  u32 threads_per_threadgroup[3];
  u32 dispatch_threads_per_threadgroup[3];
  u32 threadgroups_per_grid[3];
  u32 threads_per_grid[3];
  u32 grid_origin[3];
  u32 grid_size[3];
  u32 thread_index_in_threadgroup;
  u32 thread_index_in_simdgroup;
  u32 thread_index_in_quadgroup;
  u32 simdgroup_index_in_threadgroup;
  u32 quadgroup_index_in_threadgroup;
  u32 simdgroups_per_threadgroup;
  u32 quadgroups_per_threadgroup;
  u32 dispatch_simdgroups_per_threadgroup;
  u32 dispatch_quadgroups_per_threadgroup;
  u32 threads_per_simdgroup;
  u32 thread_execution_width;
};

// Called once for all the lanes that meet at a collective. An inactive lane's entry is null.
using Combine = void (*)(void* const* lanes);

// One lane's share of d = a * b + c. The result replaces c.
struct MatrixProduct {
  float a[2], b[2], c[2];
};

struct MatrixTransfer {
  u64 address;
  u64 stride;
  u32 element_size;
  bool transposed;
  void* elements;
};

// A lane holds two neighbours in a row of an 8x8 matrix, as MLX's own kernels assume.
constexpr u32 matrix_row(u32 lane) { return (lane / 4 & 4) + lane / 2 % 4; }
constexpr u32 matrix_column(u32 lane) { return (lane / 4 & 2) * 2 + lane % 2 * 2; }

enum class Atomic : u32 { load, store, update };

}  // namespace emu

#pragma GCC visibility push(default)
extern "C" {

// The source line that is running, as an index into the program's table of sites.
extern emu::u32 emu_site;
// How far through the program the thread is, as if every call were inlined.
extern emu::u64 emu_position;
// Loop iterations left before the threadgroup is taken to be stuck.
extern emu::i64 emu_fuel;

// Each takes a tagged address or a real one.
const void* emu_load(emu::u64 address, emu::u64 size, emu::u64 alignment, bool padding);
void emu_store(emu::u64 address, const void* value, emu::u64 size, emu::u64 alignment);
void emu_fill(emu::u64 address, emu::u32 byte, emu::u64 size);
void* emu_atomic(emu::u64 address, emu::u64 size, emu::Atomic);

// These suspend the thread. flow.py knows them by their prefix.
void emu_wait_threadgroup(emu::u32 memory_flags);
void emu_wait_simdgroup(emu::u32 memory_flags);
void emu_wait_iteration();
void emu_wait_collective(emu::Combine, void* operand);
void emu_wait_matrix_product(emu::MatrixProduct*);
void emu_wait_matrix_load(emu::MatrixTransfer*);
void emu_wait_matrix_store(emu::MatrixTransfer*);

emu::u32 emu_lane();
[[noreturn]] void emu_bad_index(emu::i64 index, emu::u64 length);
[[noreturn]] void emu_zero_divisor();
[[noreturn]] void emu_out_of_fuel();
}
#pragma GCC visibility pop
