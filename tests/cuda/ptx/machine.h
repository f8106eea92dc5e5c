// The state of a running block and of its warps.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "memory.h"

constexpr int LANES = 32;
constexpr u32 ALL_LANES = 0xffffffff;
// Nothing is below this address of shared memory, so a null pointer faults.
constexpr u32 FIRST_SHARED_ADDRESS = 1024;

// A register's values are a row of 32 words, or two rows if it has 64 bits. Constants are registers too.
struct Register {
  u32 row = 0;
  bool is_wide = false;
};

enum class Space { Shared, Generic };

struct NamedBarrier {
  u32 arrivals = 0, round = 0;
  // For `bar.red`: the true predicates of this round, and of the last.
  u32 votes = 0, last_votes = 0, last_arrivals = 0;
};

struct Block {
  // Indexed by shared address.
  std::span<u8> shared;
  std::span<u8> parameters;
  // Every thread's local variables.
  std::span<u8> locals;
  std::array<NamedBarrier, 16> barriers{};
  u32 live_threads = 0;
  // Instructions and arrivals. A block in which it stops growing is deadlocked.
  u64 progress = 0;
  // The number of this launch, and of the first that may still be running when it starts.
  u32 launch = 0, first_overlapping = 0;
  // Whether it let the next kernel start before it had waited for the previous ones.
  bool continues_early = false;
  Allocation last_used{};
};

// A `cp.async` that has not been waited for.
struct PendingCopy {
  int lane;
  u32 group;
  u8* target;
  int bytes;
  std::array<u8, 16> data;
};

struct Warp {
  Block* block;
  u32* registers;
  int index;
  // The lanes that the current instruction runs in, and those that have not exited.
  u32 active = 0, live = 0;
  // The lanes that have passed `griddepcontrol.wait`.
  u32 has_waited = 0;
  // Set while it waits at a named barrier.
  std::optional<u32> awaited_round{};
  std::vector<PendingCopy> copies{};
  std::array<u32, LANES> closed_copy_groups{};

  template <typename T>
  T* values(Register r) const {
    return reinterpret_cast<T*>(registers + r.row * LANES);
  }

  u64 get(Register r, int lane) const { return r.is_wide ? values<u64>(r)[lane] : values<u32>(r)[lane]; }

  void set(Register r, int lane, u64 value) const {
    if (r.is_wide) {
      values<u64>(r)[lane] = value;
    } else {
      values<u32>(r)[lane] = value;
    }
  }

  template <typename Visit>
  void each_lane(Visit visit) const {
    for (u32 rest = active; rest; rest &= rest - 1) visit(std::countr_zero(rest));
  }

  // Calls `compute` for every lane before it writes any, and keeps the results of the active ones.
  template <typename T, typename Compute>
  void assign(Register r, Compute compute) const {
    T results[LANES];
    for (int lane = 0; lane < LANES; lane++) results[lane] = compute(lane);
    T* target = values<T>(r);
    if (active == ALL_LANES) return void(std::memcpy(target, results, sizeof results));
    each_lane([&](int lane) { target[lane] = results[lane]; });
  }

  // The active lanes in which a predicate is true.
  u32 ballot(Register predicate) const {
    u32 lanes = 0;
    for (int lane = 0; lane < LANES; lane++) lanes |= (values<u32>(predicate)[lane] & 1) << lane;
    return lanes & active;
  }

  u8* shared(u32 address, u32 bytes, u32 alignment) const {
    check_alignment(address, alignment);
    if (address >= FIRST_SHARED_ADDRESS && u64(address) + bytes <= block->shared.size()) return &block->shared[address];
    throw Fault("shared address " + std::to_string(address) + " is outside " + std::to_string(block->shared.size()));
  }

  void load(Space space, u64 address, void* target, u32 bytes, u32 alignment, int lane) const {
    if (u8* source = find_private(space, address, bytes, alignment)) return void(std::memcpy(target, source, bytes));
    const Allocation& allocation = find_global(address, bytes);
    std::memcpy(target, reinterpret_cast<u8*>(address), bytes);
    if (has_waited >> lane & 1) return;
    for (u32 at = 0; at < bytes; at++) {
      if (allocation.writer(address + at) >= block->first_overlapping) static_cast<u8*>(target)[at] = POISON;
    }
  }

  u8* writable(Space space, u64 address, u32 bytes, int lane) const {
    if (u8* target = find_private(space, address, bytes, bytes)) return target;
    if (!(has_waited >> lane & 1)) throw Fault("global memory is written before griddepcontrol.wait");
    const Allocation& allocation = find_global(address, bytes);
    for (u32 at = 0; at < bytes; at += 4) allocation.writer(address + at) = block->launch;
    return reinterpret_cast<u8*>(address);
  }

 private:
  static void check_alignment(u64 address, u32 alignment) {
    if (address & (alignment - 1)) throw Fault("an address is not a multiple of " + std::to_string(alignment));
  }

  // Null for global memory. A generic address is the host's.
  u8* find_private(Space space, u64 address, u32 bytes, u32 alignment) const {
    if (space == Space::Shared) return shared(address, bytes, alignment);
    check_alignment(address, alignment);
    for (std::span<u8> span : {block->parameters, block->locals, block->shared}) {
      u64 offset = address - u64(span.data());
      if (offset < span.size() && offset + bytes <= span.size()) return &span[offset];
    }
    return nullptr;
  }

  const Allocation& find_global(u64 address, u32 bytes) const {
    if (!block->last_used.holds(address, bytes)) block->last_used = global_memory::find(address, bytes);
    return block->last_used;
  }
};
