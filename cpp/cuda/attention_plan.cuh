// How a step's attention is divided among blocks. crates/ops/src/cuda/attention/plan.rs makes the plan.
//
// A token whose entries are divided gets a partial result from each part, and `merge_partials` joins them.
#pragma once
#include "attention.cuh"

// One head's sums, then its largest score and its total weight. Two more floats keep it aligned.
constexpr int PARTIAL_SIZE = VALUE_DIM + 4;

struct TokenPlan {
  // Its partial results are consecutive: those of work items, then those of `decode_attention`.
  int first_partial, item_partials;
  // The first entry after its shared prefix.
  int own_begin;
};

// Some tokens, of one sequence or of several with a common prefix, and the entries that they attend to together.
struct WorkItem {
  // A range of `Plan::order`. It is empty for an item that only fills a graph's grid.
  int first, count;
  // Whose block table holds the entries. `begin` starts a block.
  int sequence, begin, end;
  // Which of each token's partial results this is, or -1 if it is the whole result.
  int partial;
};

// The parts of a decoding token's own entries.
struct Splits {
  int begin, length;
};

struct Plan {
  // By row of the batch. All three are null in the graph for sequences that share no prefix.
  const TokenPlan* tokens;
  const int* order;
  const WorkItem* items;
  // [heads, capacity, PARTIAL_SIZE]
  float* partials;
  int decode_splits, capacity;
  // With the empty ones.
  i64 item_count;

  INLINE TokenPlan of(int row) const { return tokens ? tokens[row] : TokenPlan{row * decode_splits, 0, 0}; }

  INLINE float* partial(int index, int head) const { return partials + (i64(head) * capacity + index) * PARTIAL_SIZE; }

  INLINE Splits splits_of(const TokenPlan& token, int2 visible) const {
    int begin = max(token.own_begin, visible.x / BLOCK_SIZE * BLOCK_SIZE);
    return {begin, round_up(ceil_div(visible.y - begin, decode_splits), BLOCK_SIZE)};
  }
};

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
