// Checks an access to a buffer or a threadgroup variable: bounds, alignment, races, initialisation.
#pragma once

#include "ordering.h"

namespace emu {

struct Cell {
  Stamp write;
  Stamp read;
  Stamp distant_read;  // Of the reads that the last one replaced, the hardest to order.
};

// A cell covers 2^shift bytes. Cells start large and are split when a smaller access comes.
struct Shadow {
  Cell* cells;
  u32 shift;
};

inline Shadow shadows[most_buffers];

struct Access {
  u32 number;
  Buffer& buffer;
  u64 offset, size;

  char* data() const { return buffer.data + offset; }
  bool shared() const { return buffer.role == Role::threadgroup; }
  Scope scope() const { return shared() ? threadgroup_memory : device_memory; }
};

inline u64 tagged_address(u32 number) {
  return address_tag | u64(number) << buffer_shift | (offset_bias + launch->buffers[number].origin);
}

inline bool is_tagged(u64 address) { return address >> 62 == 1; }

[[noreturn, gnu::cold]] inline void fail(const char* kind, u32 number, i64 offset, u64 size) {
  launch->fault.buffer = int(number);
  launch->fault.offset = offset;
  launch->fault.size = size;
  fail(kind);
}

[[noreturn, gnu::cold]] inline void fail_race(const char* kind, Access access, Stamp other) {
  launch->fault.other_site = other.site;
  launch->fault.other_thread = other.time < group_started ? -1 : other.thread;
  fail(kind, access.number, access.offset, access.size);
}

[[gnu::always_inline]] inline Access locate(u64 address, u64 size, u64 alignment, bool writing) {
  u64 number = (address - address_tag) >> buffer_shift;
  if (number >= launch->buffer_count) fail("wild pointer");
  Buffer& buffer = launch->buffers[number];
  i64 offset = i64(address & (2 * offset_bias - 1)) - i64(offset_bias);
  if (offset < 0 || u64(offset) + size > buffer.size) {
    fail(writing ? "write out of bounds" : "read out of bounds", number, offset, size);
  }
  if ((offset - buffer.origin) & (alignment - 1)) {
    launch->fault.limit = alignment;
    fail("misaligned", number, offset, size);
  }
  if (writing && buffer.role == Role::input) fail("write to input", number, offset, size);
  return {u32(number), buffer, u64(offset), size};
}

[[gnu::noinline]] inline void split_cells(Shadow& shadow, u64 buffer_size, u32 shift) {
  u64 count = (buffer_size >> shift) + 1;
  Cell* cells = static_cast<Cell*>(calloc(count, sizeof(Cell)));
  if (!cells) fail("out of memory");
  if (shadow.cells) {
    for (u64 i = 0; i < count; i++) cells[i] = shadow.cells[i >> (shadow.shift - shift)];
    free(shadow.cells);
  }
  shadow = {cells, shift};
}

struct Cells {
  Cell *first, *last;
  Cell* begin() const { return first; }
  Cell* end() const { return last; }
};

[[gnu::always_inline]] inline Cells cells_of(Access access) {
  Shadow& shadow = shadows[access.number];
  u32 shift = __builtin_ctzl(access.offset | access.size | 16);
  if (!shadow.cells || shift < shadow.shift) split_cells(shadow, access.buffer.size, shift);
  Cell* first = shadow.cells + (access.offset >> shadow.shift);
  return {first, first + (access.size >> shadow.shift)};
}

// Threadgroup memory starts afresh in every group, so what earlier groups did to it is forgotten.
[[gnu::always_inline]] inline void forget_earlier_groups(Access access, Cell& cell) {
  if (access.shared() && cell.write.time < group_started) cell = {};
}

inline bool conflicts(Stamp earlier, Scope scope, bool atomic) {
  return gap(earlier, scope) != Gap::none && !(atomic && earlier.atomic);
}

// Of a struct that may have `padding`, only the start must have been written.
[[gnu::always_inline]] inline void check_read(Access access, bool atomic, bool padding = false) {
  if (access.buffer.role == Role::input) return;
  bool excused = access.buffer.initialised;
  for (Cell& cell : cells_of(access)) {
    forget_earlier_groups(access, cell);
    if (!cell.write.time && !excused) {
      fail("uninitialised", access.number, access.offset, access.size);
    }
    excused |= padding;
    if (conflicts(cell.write, access.scope(), atomic)) {
      fail_race("read after write", access, cell.write);
    }
    Gap replaced = gap(cell.read, execution);
    if (replaced != Gap::none && replaced >= gap(cell.distant_read, execution)) {
      cell.distant_read = cell.read;
    }
    cell.read = stamp(atomic);
  }
}

// `value` is null if it is not known yet.
[[gnu::always_inline]] inline void check_write(Access access, const void* value, bool atomic) {
  for (Cell& cell : cells_of(access)) {
    forget_earlier_groups(access, cell);
    if (conflicts(cell.write, access.scope(), atomic)) {
      // Kernels often let every lane store the same result, and no order can change that.
      if (!value || __builtin_memcmp(value, access.data(), access.size)) {
        fail_race("write after write", access, cell.write);
      }
    } else if (conflicts(cell.read, execution, atomic)) {
      fail_race("write after read", access, cell.read);
    } else if (conflicts(cell.distant_read, execution, atomic)) {
      fail_race("write after read", access, cell.distant_read);
    }
    // An atomic must not hide a plain write that other threads have yet to see.
    bool unseen = cell.write.time >= group_barriers.latest[access.scope()] && cell.write.time;
    if (!(atomic && unseen && !cell.write.atomic)) cell.write = stamp(atomic);
  }
}

// Small sizes are spelt out so that they compile to one move.
[[gnu::always_inline]] inline void copy(void* to, const void* from, u64 size) {
  if (size == 2) {
    __builtin_memcpy(to, from, 2);
  } else if (size == 4) {
    __builtin_memcpy(to, from, 4);
  } else {
    __builtin_memmove(to, from, size);
  }
}

[[gnu::always_inline]] inline const char* load(u64 address, u64 size, u64 alignment,
                                               bool padding = false) {
  Access access = locate(address, size, alignment, false);
  check_read(access, false, padding);
  access.buffer.bytes_loaded += size;
  access.buffer.loads++;
  return access.data();
}

[[gnu::always_inline]] inline void store(u64 address, const void* value, u64 size, u64 alignment) {
  Access access = locate(address, size, alignment, true);
  check_write(access, value, false);
  access.buffer.bytes_stored += size;
  copy(access.data(), value, size);
}

inline void check_written(u32 number) {
  const Buffer& buffer = launch->buffers[number];
  const Shadow& shadow = shadows[number];
  if (buffer.initialised || !buffer.size) return;
  if (!shadow.cells) fail("never written", number, 0, buffer.size);
  u64 step = 1ul << shadow.shift, first = 0, missing = 0;
  for (u64 offset = 0; offset < buffer.size; offset += step) {
    if (shadow.cells[offset >> shadow.shift].write.time) continue;
    if (!missing) first = offset;
    missing += min(step, buffer.size - offset);
  }
  if (missing) fail("never written", number, first, missing);
}

// A thread's variables start as all ones, and so does what a shuffle takes from an inactive lane.
// That is a NaN which arithmetic passes on, and which arithmetic never makes.
inline void check_unpoisoned(u32 number) {
  const Buffer& buffer = launch->buffers[number];
  const Shadow& shadow = shadows[number];
  if (!buffer.float_size || !shadow.cells) return;
  for (u64 offset = 0; offset < buffer.size; offset += buffer.float_size) {
    // The top 16 bits but the sign: half and bfloat keep no more.
    u16 top;
    __builtin_memcpy(&top, buffer.data + offset + buffer.float_size - 2, 2);
    if ((top & 0x7fff) != 0x7fff) continue;
    emu_site = shadow.cells[offset >> shadow.shift].write.site;
    fail("poison stored", number, offset, buffer.float_size);
  }
}

}  // namespace emu
