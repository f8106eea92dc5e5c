// The LoRA adapters of one matmul, and how the blocks of its two kernels share the rows.
//
// Block y takes a tile of rows, and block z the tile's z-th group of rows that use the same adapter. So a block reads one
// adapter's weights for all its rows, nothing is sorted, and a grid fits any mix of adapters, as a CUDA graph needs.
#pragma once
#include "matmul.cuh"

constexpr int TILE_SIZE = 16;

// The outputs from `begin` to `end`. `up` is [members, ranks, end - begin], and meets the ranks from `first_rank`.
struct LoraSpan {
  const Real* up;
  int begin, end, first_rank, ranks;
};

// All zeros for the base model, and for an adapter that leaves this matmul alone.
struct Adapter {
  // [members, ranks, inputs]
  const Real* down;
  const Real* scale;
  const Real* bias;
  int ranks, first_span;
};

struct Lora {
  // By slot. Slot zero is the base model's.
  const Adapter* adapters;
  const LoraSpan* spans;
  // By token.
  const u32* slots;
  // [splits, rows, pitch]: the inputs times `down`, over each split of the columns. With a norm, the last of a row is
  // the sum of the inputs' squares.
  float* low;
  // With experts a row is an assignment, and `top_k` of them are a token's. Unless they have `tiles` and an `order`,
  // each is a tile by itself.
  const u32* experts;
  const ExpertTile* tiles;
  const int* order;
  int slot_count, span_count, rows, top_k, inputs, splits, pitch, padding;
};

// The loads from them form a chain, and a layer's weights have pushed their lines out of the caches.
INLINE void prefetch_tables(const Lora& lora) {
  prefetch(lora.adapters + min(lane_index(), lora.slot_count - 1));
  prefetch(lora.spans + min(lane_index(), lora.span_count - 1));
}

INLINE LoraSpan span_of(const Lora& lora, const Adapter& adapter, int column) {
  const LoraSpan* span = lora.spans + adapter.first_span;
  while (span->end <= column) span++;
  return *span;
}

// A block's rows.
struct Group {
  Adapter adapter;
  int member, count;
  // In shared memory.
  const int* rows;
};

INLINE ExpertTile block_tile(const Lora& lora) {
  int index = blockIdx.y;
  if (lora.tiles) return lora.tiles[index];
  if (lora.experts) return {int(lora.experts[index]), index, lora.experts[index] != SKIPPED_EXPERT};
  return {0, index * TILE_SIZE, min(TILE_SIZE, lora.rows - index * TILE_SIZE)};
}

// Of up to SIZE rows. Those of the base model count only `with_base`. A tile with fewer groups leaves the block none.
template <int SIZE = TILE_SIZE>
INLINE Group block_group(const Lora& lora, bool with_base) {
  __shared__ int rows[SIZE];
  prefetch_tables(lora);
  if (lora.experts) await_inputs();
  ExpertTile tile = block_tile(lora);
  int lane = lane_index(), row = tile.first + lane;
  u32 slot = 0;
  if (lane < tile.count) {
    if (lora.order) row = lora.order[row];
    slot = lora.slots[row / lora.top_k];
    if (slot >= lora.slot_count || !lora.adapters[slot].down) slot = 0;
  }
  u32 left = __ballot_sync(ALL_LANES, lane < tile.count && (slot || with_base)), own = 0, chosen = 0;
  auto place = [&] { return __popc(own & ((1u << lane) - 1)); };
  for (int group = 0; group <= blockIdx.z; group++) {
    if (!left) return {};
    chosen = __shfl_sync(ALL_LANES, slot, __ffs(left) - 1);
    own = left & __ballot_sync(ALL_LANES, slot == chosen);
    if (SIZE < TILE_SIZE) own &= __ballot_sync(ALL_LANES, place() < SIZE);
    left &= ~own;
  }
  if (warp_index() == 0 && own >> lane & 1) rows[place()] = row;
  __syncthreads();
  return {lora.adapters[chosen], tile.expert, __popc(own), rows};
}

INLINE float* low_row(const Lora& lora, int split, int row) {
  return lora.low + (i64(split) * lora.rows + row) * lora.pitch;
}
