// The little that the runtime needs of the C library, declared here because no headers are
// installed. The layouts and numbers are the same on x86-64 and AArch64 Linux.
#pragma once

#include "../interface.h"

namespace emu {

struct SignalAction {
  void (*handler)(int signal, struct SignalInfo*, void* context);
  u64 mask[16];
  int flags;
  void* restorer;
};

struct SignalInfo {
  int signal, error, code;
  char* address;
};

struct SignalStack {
  void* base;
  int flags;
  u64 size;
};

constexpr int sigill = 4, sigtrap = 5, sigbus = 7, sigfpe = 8, sigsegv = 11;
constexpr int sa_siginfo = 4, sa_onstack = 0x08000000, sa_nodefer = 0x40000000;
constexpr int prot_none = 0, prot_read_write = 3;
constexpr int map_private = 2, map_anonymous = 0x20, map_noreserve = 0x4000;

#pragma GCC visibility push(default)
extern "C" {
void* calloc(u64 count, u64 size);
void free(void*);
void* mmap(void* address, u64 size, int protection, int flags, int file, i64 offset);
int mprotect(void* address, u64 size, int protection);
int sigaction(int signal, const SignalAction*, SignalAction* previous);
int sigaltstack(const SignalStack*, SignalStack* previous);
}
#pragma GCC visibility pop

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}

}  // namespace emu
