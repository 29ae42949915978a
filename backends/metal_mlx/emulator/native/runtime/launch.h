// What Python hands over for a launch, and gets back. abi.py mirrors these structures.
#pragma once

#include "../interface.h"

namespace emu {

enum class Role : u32 { input, output, threadgroup };

struct Buffer {
  char* data;
  u64 size;
  u64 origin;  // Where the kernel's pointer points: not 0 if a stride is negative.
  Role role;
  u32 initialised;
  u32 float_size;  // The size of an element of a floating-point output, else 0.
  u64 bytes_loaded, bytes_stored, loads;
};

struct Fault {
  const char* kind;  // A key of the table in faults.py.
  u32 site, other_site;
  int buffer;
  int thread, other_thread;  // Within their groups; -1 for none.
  u32 group[3];
  i64 offset;
  u64 size, limit;
};

struct Launch {
  void (*entry)(const u64* addresses, const Attributes*);
  Buffer* buffers;
  u32 buffer_count;
  u32 grid[3], group[3];
  i64 fuel;
  u64 matrix_multiplies, matrix_loads, simd_collectives, barriers, simdgroup_barriers;
  Fault fault;
};

constexpr u32 most_threads = 1024;
constexpr u32 most_buffers = 256;

inline Launch* launch;

}  // namespace emu
