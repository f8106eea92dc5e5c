// The entries that each token of sparse attention sees: its `top_k` best whole groups, and the entries after the last
// whole group. indexer.cu chooses them.
#pragma once
#include "common.cuh"

struct Selection {
  // [tokens, (top_k + 1) * group] rows of the pool, in the order of their entries.
  u32* rows;
  int group, top_k;

  INLINE u32* of(int row) const { return rows + i64(row) * (top_k + 1) * group; }

  // For a token with `seen` entries up to its own.
  INLINE int length(int seen) const { return min(seen / group, top_k) * group + seen % group; }
};
