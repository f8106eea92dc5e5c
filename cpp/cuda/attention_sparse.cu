// Attention over the entries that the indexer has chosen for each token. The queries are rotated and the entries are in
// the cache. No two tokens see the same entries, so a prompt's are taken one by one too.
#include "attention_token.cuh"

// Block x is a token, y a `TokenShare`, and z a split.
KERNEL(THREADS) sparse_attention(const __grid_constant__ Attention attention, Step step, Plan plan) {
  extern __shared__ uint4 memory[];
  Real* queries = reinterpret_cast<Real*>(memory);
  Real* buffers = queries + 16 * KEY_PITCH;
  int row = blockIdx.x;
  Sequence sequence = step.sequences[step.tokens[row].sequence];
  TokenPlan own_plan = plan.of(row);
  int2 visible = attention.visible(sequence, row - sequence.row);
  int length = plan.splits_of(own_plan, visible).length;
  int begin = blockIdx.z * length, end = min(begin + length, visible.y);
  await_inputs();
  if (sequence.count == 0 || begin >= end) return;

  TokenShare share(blockIdx.y);
  int head = share.first_head + min(threadIdx.x / 8, share.heads - 1);
  start_query_copy(queries, attention.rotated_queries[row] + head * KEY_DIM);
  Tiles tiles{attention, buffers, attention.selection.of(row), share.kv_head, share.slice, begin, end, visible};
  tiles.stage_first();
  Softmax softmax;
  tiles.each([&](int entry) { absorb_quarter(softmax, queries, tiles, entry, {visible, visible}); });
  share.store(softmax, buffers, attention, plan, own_plan, blockIdx.z, row);
}
