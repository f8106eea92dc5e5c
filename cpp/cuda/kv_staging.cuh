// Four warps bring COLUMNS columns of a block of the KV cache into shared memory, in the model's precision, and fill
// them up to a multiple of 16.
//
// Rows outside `present` may hold NaN, so they become zeros. `target` gives the place of a row's octet.
// `source_row` says how far a row is from `first_row` in the pool.
#pragma once
#include "kv_cache.cuh"
#include "tensor_cores.cuh"

constexpr int STAGING_THREADS = 128;

struct Consecutive {
  INLINE int operator()(int row) const { return row; }
};

// The row and the unit that this thread takes in a turn, where a row has UNITS. The first form leaves the compiler only
// constants to add.
template <int UNITS>
INLINE int2 staged_unit(int turn) {
  u32 thread = threadIdx.x % STAGING_THREADS, at = turn * STAGING_THREADS + thread;
  if (STAGING_THREADS % UNITS == 0) return {int(thread / UNITS) + turn * (STAGING_THREADS / UNITS), int(thread % UNITS)};
  return {int(at / UNITS), int(at % UNITS)};
}

// Floats are copied asynchronously.
template <int COLUMNS, int DIM, typename Target, typename SourceRow = Consecutive>
INLINE void start_block_copy(const Entries<DIM>& entries, i64 first_row, int first_column, int2 present, Target target,
                             SourceRow source_row = {}) {
  constexpr int OCTETS = round_up(COLUMNS, 16) / 8;
  const Real* source = entries.floats(first_row) + first_column;
  _Pragma("unroll 8") for (int turn = 0; turn < BLOCK_SIZE * OCTETS / STAGING_THREADS; turn++) {
    int2 at = staged_unit<OCTETS>(turn);
    bool exists = at.x >= present.x && at.x < present.y && (COLUMNS % 16 == 0 || 8 * at.y < COLUMNS);
    start_copy(target(at.x, at.y), source + source_row(at.x) * DIM + 8 * at.y, exists);
  }
}

// Levels pass through registers, 16 at a turn. Loading is apart from storing, so that other work can come between.
template <int COLUMNS>
struct LoadedLevels {
  static constexpr int UNITS = ceil_div(COLUMNS, 16), ALL_TURNS = ceil_div(BLOCK_SIZE * UNITS, STAGING_THREADS);
  // A wider block takes several loads and stores, each from its `first_turn`.
  static constexpr int TURNS = smaller(ALL_TURNS, 8);
  uint4 levels[TURNS];
  Real scales[TURNS], biases[TURNS];

  // Turns past the block's end repeat its last row.
  static INLINE int2 unit(int turn) {
    int2 at = staged_unit<UNITS>(turn);
    return {BLOCK_SIZE * UNITS % (TURNS * STAGING_THREADS) ? min(at.x, BLOCK_SIZE - 1) : at.x, at.y};
  }

  template <int DIM, typename SourceRow = Consecutive>
  INLINE void load(const Entries<DIM>& entries, i64 first_row, int first_column, SourceRow source_row = {},
                   int first_turn = 0) {
    using Format = Entries<DIM>;
    const u8* source = entries.levels(first_row) + first_column;
    i64 first_group = first_row * Format::GROUPS + first_column / Format::GROUP_SIZE;
    UNROLL for (int i = 0; i < TURNS; i++) {
      int2 at = unit(first_turn + i);
      auto row = source_row(at.x);
      auto group = row * Format::GROUPS + at.y / (Format::GROUP_SIZE / 16);
      levels[i] = *reinterpret_cast<const uint4*>(source + row * Format::PADDED + 16 * at.y);
      scales[i] = (entries.scales + first_group)[group];
      biases[i] = (entries.biases + first_group)[group];
    }
  }

  template <typename Target>
  INLINE void store(int2 present, Target target, int first_turn = 0) const {
    UNROLL for (int i = 0; i < TURNS; i++) {
      int2 at = unit(first_turn + i);
      bool exists = at.x >= present.x && at.x < present.y;
      // A byte placed in the mantissa of 32768 is worth its level, which spares the slow conversion instruction.
      float scale = exists ? widen(scales[i]) : 0, offset = exists ? widen(biases[i]) - 32768 * scale : 0;
      auto value = [&](u32 word, int byte) { return __uint_as_float(__byte_perm(word, 0x47000000, 0x7404 | byte << 4)) * scale + offset; };
      auto pair = [&](u32 word, int first) { return pair_of(value(word, first), value(word, first + 1)); };
      auto octet = [&](u32 low, u32 high) { return uint4{pair(low, 0), pair(low, 2), pair(high, 0), pair(high, 2)}; };
      *reinterpret_cast<uint4*>(target(at.x, 2 * at.y)) = octet(levels[i].x, levels[i].y);
      *reinterpret_cast<uint4*>(target(at.x, 2 * at.y + 1)) = octet(levels[i].z, levels[i].w);
    }
  }

  template <int DIM, typename Target, typename SourceRow>
  static INLINE void copy(const Entries<DIM>& entries, i64 first_row, int first_column, int2 present, Target target,
                          SourceRow source_row) {
    _Pragma("unroll 1") for (int first_turn = 0; first_turn < ALL_TURNS; first_turn += TURNS) {
      LoadedLevels loaded;
      loaded.load(entries, first_row, first_column, source_row, first_turn);
      loaded.store(present, target, first_turn);
    }
  }
};
