// Whether an earlier access is ordered before the current thread's.
//
// One clock ticks at every barrier and collective. An access is stamped with the time, so it is
// ordered if a barrier that covers both threads came later.
#pragma once

#include "fibers.h"

namespace emu {

// What a barrier orders. A write is visible only after a barrier with the flag of its memory, but a
// read is over once its thread has passed any barrier.
enum Scope : u32 { device_memory, threadgroup_memory, execution, scopes };

constexpr u32 mem_device = 1, mem_threadgroup = 2;

struct Stamp {
  u32 time;  // 0: there was no such access.
  u16 thread : 15;
  u16 atomic : 1;
  u16 site;
};

struct Barriers {
  u32 latest[scopes];
};

inline u32 now;
inline u32 group_started;
inline Barriers group_barriers;
inline Barriers simdgroup_barriers[most_threads / simd_width];

inline void pass(Barriers& barriers, u32 memory_flags) {
  barriers.latest[execution] = ++now;
  if (memory_flags & mem_device) barriers.latest[device_memory] = now;
  if (memory_flags & mem_threadgroup) barriers.latest[threadgroup_memory] = now;
}

inline Stamp stamp(bool atomic) { return {now, u16(current->index), atomic, u16(emu_site)}; }

// How far apart the threads are whose accesses nothing orders: further needs a stronger barrier.
enum class Gap { none, lanes, simdgroups, threadgroups };

inline Gap gap(Stamp earlier, Scope scope) {
  if (!earlier.time) return Gap::none;
  if (earlier.time < group_started) return Gap::threadgroups;
  if (earlier.thread == current->index || earlier.time < group_barriers.latest[scope]) {
    return Gap::none;
  }
  u32 simdgroup = current->index / simd_width;
  if (earlier.thread / simd_width != simdgroup) return Gap::simdgroups;
  return earlier.time < simdgroup_barriers[simdgroup].latest[scope] ? Gap::none : Gap::lanes;
}

}  // namespace emu
