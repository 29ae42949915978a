// A stack for each GPU thread, so that it can be suspended at a barrier or a collective.
#pragma once

#include "launch.h"
#include "system.h"

namespace emu {

enum class State : u8 {
  ready,
  iteration,
  collective,
  matrix,
  simdgroup_barrier,
  barrier,
  finished
};

struct Thread {
  void* stack_pointer;
  State state;
  u32 index;
  u32 site;
  u32 memory_flags;
  u64 position;
  Combine combine;
  void* operand;
};

constexpr u64 stack_size = 256 << 10;
constexpr u64 guard_size = 64 << 10;  // The largest page.

inline Thread threads[most_threads];
inline Attributes attributes[most_threads];
inline Thread* current;
inline void* scheduler_stack;
inline void* caller_stack;
inline char* stacks;

// Saves the place in *from and goes on from `to`. The compiler is told that every register is lost,
// so it saves only the live ones; and a jump, unlike a return to another stack, predicts well.
[[gnu::always_inline]] inline void switch_stack(void** from, void* to) {
#if defined(__x86_64__)
  asm volatile(
      "lea 1f(%%rip), %%rax; push %%rbp; push %%rax; mov %%rsp, (%0);"
      "mov %1, %%rsp; pop %%rax; pop %%rbp; jmp *%%rax; 1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
        "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
        "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
#elif defined(__aarch64__)
  register void** x0 asm("x0") = from;
  register void* x1 asm("x1") = to;
  asm volatile(
      "adr x2, 1f; stp x2, x29, [sp, #-16]!; mov x2, sp; str x2, [x0];"
      "mov sp, x1; ldp x2, x29, [sp], #16; br x2; 1:"
      : "+r"(x0), "+r"(x1)
      :
      : "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15",
        "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28",
        "lr", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12",
        "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25",
        "v26", "v27", "v28", "v29", "v30", "v31", "memory", "cc");
#else
#error "The emulator runs on x86-64 and AArch64."
#endif
}

// One stack more than there are threads: the last is the scheduler's.
inline bool allocate_stacks() {
  if (stacks) return true;
  void* memory = mmap(nullptr, (most_threads + 1) * stack_size, prot_read_write,
                      map_private | map_anonymous | map_noreserve, -1, 0);
  if (memory == reinterpret_cast<void*>(-1)) return false;
  stacks = static_cast<char*>(memory);
  for (u32 i = 0; i <= most_threads; i++) mprotect(stacks + i * stack_size, guard_size, prot_none);
  return true;
}

// A stack that switch_stack can go to, and that then runs `start`, which must not return.
inline void* fresh_stack(u32 index, void (*start)()) {
  // Staggered, or the tops of all the stacks would share a few sets of the cache.
  char* top = stacks + (index + 1) * stack_size - 64 - index % 61 * 64;
#if defined(__x86_64__)
  top -= 8;  // Where a call would have put its return address.
#endif
  void** frame = reinterpret_cast<void**>(top) - 2;
  frame[0] = reinterpret_cast<void*>(start);
  frame[1] = nullptr;
  return frame;
}

[[gnu::always_inline]] inline void suspend(State state) {
  Thread& thread = *current;
  thread.state = state;
  thread.site = emu_site;
  thread.position = emu_position;
  switch_stack(&thread.stack_pointer, scheduler_stack);
}

inline void resume(Thread& thread) {
  current = &thread;
  emu_site = thread.site;
  emu_position = thread.position;
  switch_stack(&scheduler_stack, thread.stack_pointer);
}

// Abandons the launch, from any stack.
[[noreturn]] inline void leave() {
  void* unused;
  switch_stack(&unused, caller_stack);
  __builtin_unreachable();
}

// The caller has already put the particulars in launch->fault.
[[noreturn, gnu::cold, gnu::noinline]] inline void fail(const char* kind) {
  launch->fault.kind = kind;
  launch->fault.site = emu_site;
  launch->fault.thread = current ? int(current->index) : -1;
  leave();
}

}  // namespace emu
