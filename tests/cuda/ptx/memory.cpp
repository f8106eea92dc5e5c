#include "memory.h"

#include <algorithm>
#include <cstdlib>
#include <map>

namespace global_memory {

namespace {

constexpr size_t ALIGNMENT = 256;
// A KV cache is reserved whole, and most of it should never become resident.
constexpr size_t MOST_POISONED_BYTES = 2 << 20;

// Never destroyed, since arrays may be dropped while the process exits.
auto& allocations = *new std::map<u64, Allocation>;

}  // namespace

u8* allocate(size_t bytes) {
  auto* data = static_cast<u8*>(std::aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 1) * ALIGNMENT));
  std::memset(data, POISON, std::min(bytes, MOST_POISONED_BYTES));
  allocations[u64(data)] = {data, bytes, static_cast<u32*>(std::calloc(bytes / 4 + 1, sizeof(u32)))};
  return data;
}

void release(u64 address) {
  Allocation allocation = find(address, 0);
  allocations.erase(address);
  std::free(allocation.data);
  std::free(allocation.writers);
}

Allocation find(u64 address, size_t length) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) throw Fault("address " + std::to_string(address) + " is in no allocation");
  const Allocation& nearest = std::prev(after)->second;
  if (nearest.holds(address, length)) return nearest;
  throw Fault(std::to_string(length) + " bytes at offset " + std::to_string(address - u64(nearest.data)) +
              " are outside an allocation of " + std::to_string(nearest.bytes));
}

}  // namespace global_memory
