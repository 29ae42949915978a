// Runs the threadgroups one after another, and in each the simdgroups from barrier to barrier.
#pragma once

#include "memory.h"

namespace emu {

inline u64 addresses[most_buffers];
inline u64 atomic_reads;

[[noreturn]] inline void run_thread() {
  launch->entry(addresses, &attributes[current->index]);
  suspend(State::finished);
  __builtin_unreachable();
}

inline bool waits_on_lanes(const Thread& thread) {
  return thread.state != State::barrier && thread.state != State::finished;
}

// Lanes that took different branches meet again because those furthest behind always go first.
inline void run_simdgroup(Thread* lanes, u32 count) {
  for (;;) {
    Thread* hindmost = nullptr;
    for (Thread* lane = lanes; lane < lanes + count; lane++) {
      if (lane->state == State::ready) resume(*lane);
      if (waits_on_lanes(*lane) && (!hindmost || lane->position < hindmost->position)) {
        hindmost = lane;
      }
    }
    if (!hindmost) return;

    const Thread first = *hindmost;
    void* operands[simd_width] = {};
    for (u32 i = 0; i < count; i++) {
      if (lanes[i].state != first.state || lanes[i].position != first.position) continue;
      operands[i] = lanes[i].operand;
      lanes[i].state = State::ready;
    }
    Barriers& barriers = simdgroup_barriers[first.index / simd_width];
    if (first.state == State::simdgroup_barrier) {
      pass(barriers, first.memory_flags);
      launch->simdgroup_barriers++;
    } else if (first.state != State::iteration) {
      launch->simd_collectives += first.state == State::collective;
      current = hindmost;
      emu_site = first.site;
      pass(barriers, 0);
      first.combine(operands);
      pass(barriers, 0);
    }
  }
}

// Returns false when every thread has finished.
inline bool pass_group_barrier(u32 count) {
  Thread* waiting = threads;
  while (waiting < threads + count && waiting->state == State::finished) waiting++;
  if (waiting == threads + count) return false;
  for (Thread* thread = threads; thread < threads + count; thread++) {
    if (thread->state == State::finished || thread->position != waiting->position) {
      current = waiting;
      emu_site = waiting->site;
      launch->fault.other_thread = int(thread->index);
      launch->fault.other_site = thread->site;
      fail(thread->state == State::finished ? "barrier not reached" : "different barriers");
    }
    thread->state = State::ready;
  }
  pass(group_barriers, waiting->memory_flags);
  launch->barriers++;
  return true;
}

constexpr u32 divide_up(u32 a, u32 b) { return (u64(a) + b - 1) / b; }

// The attributes that all the threads of a group share. Groups at the grid's edge are smaller.
inline Attributes group_attributes(const u32* group) {
  Attributes shared = {};
  u32 count = 1, dispatched = 1;
  for (u32 axis = 0; axis < 3; axis++) {
    u32 full = launch->group[axis], grid = launch->grid[axis];
    shared.threadgroup_position_in_grid[axis] = group[axis];
    shared.threadgroups_per_grid[axis] = divide_up(grid, full);
    shared.threads_per_grid[axis] = shared.grid_size[axis] = grid;
    count *= shared.threads_per_threadgroup[axis] = min(full, grid - group[axis] * full);
    dispatched *= shared.dispatch_threads_per_threadgroup[axis] = full;
  }
  shared.simdgroups_per_threadgroup = divide_up(count, simd_width);
  shared.quadgroups_per_threadgroup = divide_up(count, 4);
  shared.dispatch_simdgroups_per_threadgroup = divide_up(dispatched, simd_width);
  shared.dispatch_quadgroups_per_threadgroup = divide_up(dispatched, 4);
  shared.threads_per_simdgroup = shared.thread_execution_width = simd_width;
  return shared;
}

// Returns the number of threads.
inline u32 start_threads(const u32* group) {
  const Attributes shared = group_attributes(group);
  const u32* size = shared.threads_per_threadgroup;
  u32 count = size[0] * size[1] * size[2];
  for (u32 i = 0; i < count; i++) {
    Attributes& own = attributes[i] = shared;
    u32 place[3] = {i % size[0], i / size[0] % size[1], i / size[0] / size[1]};
    for (u32 axis = 0; axis < 3; axis++) {
      own.thread_position_in_threadgroup[axis] = place[axis];
      own.thread_position_in_grid[axis] = group[axis] * launch->group[axis] + place[axis];
    }
    own.thread_index_in_threadgroup = i;
    own.thread_index_in_simdgroup = i % simd_width;
    own.simdgroup_index_in_threadgroup = i / simd_width;
    own.thread_index_in_quadgroup = i % 4;
    own.quadgroup_index_in_threadgroup = i / 4;
    threads[i] = {.stack_pointer = fresh_stack(i, run_thread), .state = State::ready, .index = i};
  }
  return count;
}

inline void run_group(const u32* group) {
  group_started = ++now;
  emu_fuel = launch->fuel;
  atomic_reads = 0;
  u32 count = start_threads(group);
  do {
    for (u32 first = 0; first < count; first += simd_width) {
      run_simdgroup(threads + first, min(simd_width, count - first));
    }
  } while (pass_group_barrier(count));
}

[[noreturn]] inline void run_grid() {
  now = 0;
  group_barriers = {};
  for (Barriers& barriers : simdgroup_barriers) barriers = {};
  for (u32 i = 0; i < launch->buffer_count; i++) addresses[i] = tagged_address(i);

  auto groups = [](u32 axis) { return divide_up(launch->grid[axis], launch->group[axis]); };
  u32* group = launch->fault.group;  // So that a fault knows where it was.
  for (group[2] = 0; group[2] < groups(2); group[2]++) {
    for (group[1] = 0; group[1] < groups(1); group[1]++) {
      for (group[0] = 0; group[0] < groups(0); group[0]++) run_group(group);
    }
  }

  current = nullptr;
  emu_site = 0;
  for (u32 i = 0; i < launch->buffer_count; i++) {
    if (launch->buffers[i].role != Role::output) continue;
    check_written(i);
    check_unpoisoned(i);
  }
  leave();
}

}  // namespace emu
