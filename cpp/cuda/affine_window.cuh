// Scales and biases in shared memory, byte for byte as they are stored: up to RECORDS records from each of ROWS rows.
//
// They are copied UNIT bytes at a time. A row's first record may lie anywhere in a unit, and keeps its place in it.
#pragma once
#include "chunks.cuh"

template <int ROWS, int RECORDS, int UNIT>
struct alignas(UNIT) AffineWindow {
  // An odd number spreads the rows over the banks.
  static constexpr int UNITS = HAS_SCALES ? ceil_div(RECORDS * sizeof(Record) + UNIT - alignof(Record), UNIT) | 1 : 1;
  u8 bytes[1 + HAS_BIASES][ROWS][UNITS * UNIT];

  // `first` counts records through the whole matrix, and only its lowest bits matter.
  static INLINE u32 skew(u32 first) { return first * u32(sizeof(Record)) % UNIT; }

  // LANES threads share a row.
  template <int LANES>
  INLINE void start_copies(const Matrix& matrix, int row, i64 first, int count, int lane) {
    int length = skew(first) + count * sizeof(Record);
    UNROLL for (int turn = 0; turn < ceil_div(UNITS, LANES) && HAS_SCALES; turn++) {
      int at = (turn * LANES + lane) * UNIT;
      if (at >= length) break;
      UNROLL for (int array = 0; array <= HAS_BIASES; array++) {
        const u8* source = reinterpret_cast<const u8*>((array ? matrix.biases : matrix.scales) + first) - skew(first);
        start_partial_copy<UNIT>(&bytes[array][row][at], source + at, min(UNIT, length - at));
      }
    }
  }

  // The chunk is counted from the record `first`, with which the row was copied.
  INLINE ChunkAffines of_chunk(int row, u32 first, u32 chunk) const {
    auto records = [&](int array) { return reinterpret_cast<const Record*>(bytes[array][row] + skew(first)); };
    ChunkAffines affines;
    affines.load(records(0), records(HAS_BIASES), first_group(chunk));
    return affines;
  }
};
