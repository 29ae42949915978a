// The checks that instrument.py inserts and that are cheap enough to inline.
#pragma once

extern "C" {

[[gnu::used]] inline void emu_check_index(emu::i64 index, emu::u64 length) {
  emu::checked_index(index, length);
}

[[gnu::used]] inline void emu_check_divisor(bool zero) {
  if (zero) emu_zero_divisor();
}

[[gnu::used]] inline void emu_check_fuel() {
  if (--emu_fuel < 0) emu_out_of_fuel();
}
}
