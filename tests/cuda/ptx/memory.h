// Global memory, with the bounds of every allocation.
#pragma once

#include <cstddef>

#include "numbers.h"

// NaN in every floating-point type. It fills whatever a kernel has no right to read yet.
constexpr u8 POISON = 0xff;

struct Allocation {
  u8* data = nullptr;
  size_t bytes = 0;
  // The number of the launch that last wrote each word.
  u32* writers = nullptr;

  bool holds(u64 address, size_t length) const { return address >= u64(data) && address + length <= u64(data) + bytes; }
  u32& writer(u64 address) const { return writers[(address - u64(data)) / 4]; }
};

// The caller holds the driver's lock.
namespace global_memory {

u8* allocate(size_t bytes);
void release(u64 address);
// Throws unless one allocation holds the whole range.
Allocation find(u64 address, size_t length);

}  // namespace global_memory
