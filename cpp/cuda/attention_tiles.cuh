// Attention on the tensor cores of any GPU, a block of the KV cache at a time.
//
// A block of four warps keeps STAGES tiles in shared memory, after its queries.
#pragma once
#include "kv_staging.cuh"
#include "softmax.cuh"

constexpr int THREADS = STAGING_THREADS;
// Rows are filled with zeros to the instruction's 16 columns. Eight more spread them over the banks.
constexpr int KEY_WIDTH = round_up(KEY_DIM, 16);
constexpr int KEY_PITCH = KEY_WIDTH + 8, VALUE_PITCH = LATENT ? KEY_PITCH : SLICE_WIDTH + 8;
constexpr int TILE_SIZE = BLOCK_SIZE * (KEY_PITCH + (LATENT ? 0 : VALUE_PITCH));
// Whether the next tile's levels can wait in registers.
constexpr bool LOADS_AHEAD = KV_BITS && KEY_DIM <= 128;

// The entries of one head from `begin`, which starts a block, to `end`. Only those that are `present` are read.
// With SPARSE, `table` is a token's selection, which has a row for each entry.
struct Tiles {
  const Attention& attention;
  Real* buffers;
  const u32* table;
  int kv_head, slice, begin, end;
  int2 present;
  // Read a tile ahead, so that no copy waits for the table.
  u32 next_block;
  LoadedLevels<KEY_DIM> next_keys;
  LoadedLevels<SLICE> next_values;

  INLINE Real* keys_at(int entry) const { return buffers + (entry - begin) / BLOCK_SIZE % STAGES * TILE_SIZE; }
  INLINE Real* values_at(int entry) const { return keys_at(entry) + (LATENT ? slice * SLICE : BLOCK_SIZE * KEY_PITCH); }

  // The pool row of the block of `entry`. Each block is asked for once, in order.
  INLINE i64 take_block(int entry) {
    if (SPARSE) return kv_head * attention.pool_rows;
    i64 first_row = kv_head * attention.pool_rows + i64(next_block) * BLOCK_SIZE;
    next_block = __ldg(table + min(entry + BLOCK_SIZE, end - 1) / BLOCK_SIZE);
    return first_row;
  }

  // How far the rows of the tile from `entry` are from the one that `take_block` gives.
  INLINE auto source_rows(int entry) const {
    if constexpr (SPARSE) {
      return [this, entry](int row) { return i64(table[min(entry + row, end - 1)]); };
    } else {
      return Consecutive();
    }
  }

  INLINE void load_levels(int entry) {
    i64 first_row = take_block(entry);
    next_keys.load(attention.cached_keys, first_row, 0, source_rows(entry));
    if (!LATENT) next_values.load(attention.cached_values, first_row, slice * SLICE, source_rows(entry));
  }

  INLINE void stage(int entry) {
    if (entry < end) {
      int2 rows = {present.x - entry, present.y - entry};
      Real *keys = keys_at(entry), *values = values_at(entry);
      auto key_at = [&](int row, int octet) { return keys + row * KEY_PITCH + 8 * octet; };
      auto value_at = [&](int row, int octet) { return values + row * VALUE_PITCH + 8 * octet; };
      auto from = source_rows(entry);
      if constexpr (LOADS_AHEAD) {
        next_keys.store(rows, key_at);
        if (!LATENT) next_values.store(rows, value_at);
        if (entry + BLOCK_SIZE < end) load_levels(entry + BLOCK_SIZE);
      } else if constexpr (KV_BITS) {
        i64 first_row = take_block(entry);
        LoadedLevels<KEY_DIM>::copy(attention.cached_keys, first_row, 0, rows, key_at, from);
        if (!LATENT) LoadedLevels<SLICE>::copy(attention.cached_values, first_row, slice * SLICE, rows, value_at, from);
      } else {
        i64 first_row = take_block(entry);
        start_block_copy<KEY_DIM>(attention.cached_keys, first_row, 0, rows, key_at, from);
        if (!LATENT) start_block_copy<SLICE>(attention.cached_values, first_row, slice * SLICE, rows, value_at, from);
      }
    }
    close_copy_group();
  }

  INLINE void stage_first() {
    if (!SPARSE) next_block = __ldg(table + begin / BLOCK_SIZE);
    if (LOADS_AHEAD) load_levels(begin);
    _Pragma("unroll 1") for (int i = 0; i < STAGES; i++) stage(begin + i * BLOCK_SIZE);
  }

  template <typename Visit>
  INLINE void each(Visit visit) {
    for (int entry = begin; entry < end; entry += BLOCK_SIZE) {
      await_copies<STAGES - 1>();
      visit(entry);
      __syncthreads();
      stage(entry + STAGES * BLOCK_SIZE);
    }
  }
};

struct Unbiased {
  INLINE void operator()(float (*)[4]) const {}
};

// A warp's 16 queries take in COUNT entries from `entry`. `add_bias` gets their scores before these are scaled.
template <int COUNT, typename AddBias = Unbiased>
INLINE void absorb(Softmax& softmax, const Real* queries, const Real* keys, const Real* values, int entry,
                   const int2 (&visible)[2], float scale, AddBias add_bias = {}) {
  int lane = lane_index();
  float scores[COUNT / 8][4] = {};
  UNROLL for (int column = 0; column < KEY_WIDTH; column += 16) {
    uint4 query = load_blocks(queries + lane % 16 * KEY_PITCH + column + lane / 16 * 8);
    UNROLL for (int n = 0; n < COUNT / 8; n += 2) {
      uint4 key = load_blocks(keys + (8 * n + lane / 16 * 8 + lane % 8) * KEY_PITCH + column + lane / 8 % 2 * 8);
      mma(scores[n], query, key.x, key.y);
      mma(scores[n + 1], query, key.z, key.w);
    }
  }
  add_bias(scores);
  softmax.weigh(scores, entry, visible, scale);
  softmax.fade_sums();
  UNROLL for (int n = 0; n < COUNT / 8; n += 2) {
    uint4 weights = as_operand(scores[n], scores[n + 1]);
    UNROLL for (int d = 0; d < SLICE_WIDTH / 8; d += 2) {
      uint4 value = load_blocks_transposed(values + (8 * n + lane % 16) * VALUE_PITCH + 8 * d + lane / 16 * 8);
      mma(softmax.sums[d], weights, value.x, value.y);
      mma(softmax.sums[d + 1], weights, value.z, value.w);
    }
  }
}
