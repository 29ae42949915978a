// Turns a crash of the kernel into a fault, for as long as a launch lasts.
#pragma once

#include "fibers.h"

namespace emu {

class CrashHandlers {
 public:
  CrashHandlers() {
    SignalStack stack = {.base = handler_stack, .size = sizeof handler_stack};
    sigaltstack(&stack, &previous_stack);
    // The handler never returns, so its signal must not be left blocked.
    SignalAction action = {.handler = handle, .flags = sa_siginfo | sa_onstack | sa_nodefer};
    for (u32 i = 0; i < count; i++) sigaction(signals[i], &action, &previous[i]);
  }

  ~CrashHandlers() {
    for (u32 i = 0; i < count; i++) sigaction(signals[i], &previous[i], nullptr);
    sigaltstack(&previous_stack, nullptr);
  }

 private:
  static void handle(int signal, SignalInfo* info, void*) {
    if (signal == sigfpe) fail("division overflow");
    if (signal == sigill || signal == sigtrap) fail("trap");
    bool in_guard =
        current && u64(info->address - stacks) - current->index * stack_size < guard_size;
    fail(in_guard ? "stack overflow" : "wild pointer");
  }

  static constexpr u32 count = 5;
  static constexpr int signals[count] = {sigsegv, sigbus, sigfpe, sigill, sigtrap};
  alignas(16) static inline char handler_stack[128 << 10];
  SignalAction previous[count];
  SignalStack previous_stack;
};

}  // namespace emu
