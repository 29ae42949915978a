// The runtime's entry points: emu_launch for Python, and the rest for kernels.
#include "floats.h"
#include "matrices.h"
#include "scheduler.h"
#include "signals.h"

using namespace emu;

u32 emu_site;
u64 emu_position;
i64 emu_fuel;

extern "C" [[gnu::visibility("default")]] void emu_launch(Launch* request) {
  launch = request;
  current = nullptr;
  if (!allocate_stacks()) {
    launch->fault.kind = "out of memory";
    return;
  }
  CrashHandlers handlers;
  switch_stack(&caller_stack, fresh_stack(most_threads, run_grid));
  for (u32 i = 0; i < launch->buffer_count; i++) {
    free(shadows[i].cells);
    shadows[i] = {};
  }
}

const void* emu_load(u64 address, u64 size, u64 alignment, bool padding) {
  if (is_tagged(address)) return load(address, size, alignment, padding);
  return reinterpret_cast<void*>(address);
}

void emu_store(u64 address, const void* value, u64 size, u64 alignment) {
  if (is_tagged(address)) return store(address, value, size, alignment);
  copy(reinterpret_cast<void*>(address), value, size);
}

void emu_fill(u64 address, u32 byte, u64 size) {
  for (u64 i = 0; i < size; i++) emu_store(address + i, &byte, 1, 1);
}

void* emu_atomic(u64 address, u64 size, Atomic operation) {
  Access access = locate(address, size, size, operation != Atomic::load);
  if (operation != Atomic::store) {
    check_read(access, true);
    access.buffer.bytes_loaded += size;
    access.buffer.loads++;
    atomic_reads++;
  }
  if (operation != Atomic::load) {
    check_write(access, nullptr, true);
    access.buffer.bytes_stored += size;
  }
  return access.data();
}

void emu_wait_threadgroup(u32 memory_flags) {
  current->memory_flags = memory_flags;
  suspend(State::barrier);
}

void emu_wait_simdgroup(u32 memory_flags) {
  current->memory_flags = memory_flags;
  suspend(State::simdgroup_barrier);
}

void emu_wait_iteration() { suspend(State::iteration); }

[[gnu::always_inline]] static inline void meet(State state, Combine combine, void* operand) {
  current->combine = combine;
  current->operand = operand;
  suspend(state);
}

void emu_wait_collective(Combine combine, void* operand) {
  meet(State::collective, combine, operand);
}

void emu_wait_matrix_product(MatrixProduct* share) {
  meet(State::matrix, multiply_matrices, share);
}
void emu_wait_matrix_load(MatrixTransfer* share) { meet(State::matrix, load_matrix, share); }
void emu_wait_matrix_store(MatrixTransfer* share) { meet(State::matrix, store_matrix, share); }

u32 emu_lane() { return current->index % simd_width; }

void emu_bad_index(i64 index, u64 length) {
  launch->fault.offset = index;
  launch->fault.limit = length;
  fail("index out of bounds");
}

void emu_zero_divisor() { fail("division by zero"); }

// A loop that polls an atomic may be waiting for a thread that a GPU would run at the same time.
void emu_out_of_fuel() {
  fail(atomic_reads > u64(launch->fuel) / 16 ? "spinning" : "endless loop");
}
