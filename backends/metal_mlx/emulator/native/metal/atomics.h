// Atomics. Threads take turns, so once the runtime has checked the access it is an ordinary one.
#pragma once

namespace metal {

// Metal 3.1 has no other order.
enum memory_order { memory_order_relaxed };

template <class T>
struct atomic {
  static_assert(emu::is_one_of<T, bool, int, uint, ulong, float>, "Metal has no such atomic type");
  atomic() = default;
  atomic(const atomic&) = delete;
  atomic& operator=(const atomic&) = delete;

 private:
  T _value;
};

typedef atomic<bool> atomic_bool;
typedef atomic<int> atomic_int;
typedef atomic<uint> atomic_uint;
typedef atomic<ulong> atomic_ulong;
typedef atomic<float> atomic_float;

}  // namespace metal

namespace emu {

template <class T>
T& atomic_value(u64 address, Atomic operation) {
  return *static_cast<T*>(emu_atomic(address, sizeof(T), operation));
}

// As the type of a parameter, it leaves T to be deduced from the atomic alone.
template <class T, bool Allowed = true>
using Operand = enable_if_t<Allowed, T>;

}  // namespace emu

namespace metal {

#define EMU_UPDATE(space, name, allowed, result)                                       \
  template <class T>                                                                   \
  T name(volatile space atomic<T>* object, emu::Operand<T, allowed> b, memory_order) { \
    T &value = emu::atomic_value<T>(ulong(object), emu::Atomic::update), a = value;    \
    value = result;                                                                    \
    return a;                                                                          \
  }

#define EMU_WHOLE (emu::is_one_of<T, int, uint>)

// `adds_floats`: Metal 3.1 adds floats atomically in device memory only.
#define EMU_ATOMICS(space, adds_floats)                                                     \
  template <class T>                                                                        \
  T atomic_load_explicit(const volatile space atomic<T>* object, memory_order) {            \
    return emu::atomic_value<T>(ulong(object), emu::Atomic::load);                          \
  }                                                                                         \
  template <class T>                                                                        \
  void atomic_store_explicit(volatile space atomic<T>* object, emu::Operand<T> desired,     \
                             memory_order) {                                                \
    emu::atomic_value<T>(ulong(object), emu::Atomic::store) = desired;                      \
  }                                                                                         \
  template <class T>                                                                        \
  bool atomic_compare_exchange_weak_explicit(volatile space atomic<T>* object, T* expected, \
                                             emu::Operand<T> desired, memory_order,         \
                                             memory_order) {                                \
    T& value = emu::atomic_value<T>(ulong(object), emu::Atomic::update);                    \
    bool same = __builtin_memcmp(&value, expected, sizeof(T)) == 0;                         \
    *expected = value;                                                                      \
    if (same) value = desired;                                                              \
    return same;                                                                            \
  }                                                                                         \
  EMU_UPDATE(space, atomic_exchange_explicit, true, b)                                      \
  EMU_UPDATE(space, atomic_fetch_add_explicit, EMU_WHOLE || adds_floats, a + b)             \
  EMU_UPDATE(space, atomic_fetch_sub_explicit, EMU_WHOLE || adds_floats, a - b)             \
  EMU_UPDATE(space, atomic_fetch_max_explicit, EMU_WHOLE, max(a, b))                        \
  EMU_UPDATE(space, atomic_fetch_min_explicit, EMU_WHOLE, min(a, b))                        \
  EMU_UPDATE(space, atomic_fetch_and_explicit, EMU_WHOLE, a& b)                             \
  EMU_UPDATE(space, atomic_fetch_or_explicit, EMU_WHOLE, a | b)                             \
  EMU_UPDATE(space, atomic_fetch_xor_explicit, EMU_WHOLE, a ^ b)

EMU_ATOMICS(device, __is_same(T, float))
EMU_ATOMICS(threadgroup, false)

}  // namespace metal
