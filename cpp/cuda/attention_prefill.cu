// Attention for the work items of a plan: chunks of prompts, drafts and shared prefixes. Their queries are rotated and
// their entries are in the cache.
#include "attention_items.cuh"
#include "attention_tiles.cuh"

// Where 64 do not fit in shared memory, the warps without queries only copy tiles.
#ifdef FEWER_QUERIES
constexpr int QUERIES = FEWER_QUERIES;
#else
constexpr int QUERIES = 64;
#endif

// A warp takes 16 queries.
KERNEL(THREADS) prefill_attention(const __grid_constant__ Attention attention, const __grid_constant__ Step step,
                                  const __grid_constant__ Plan plan) {
  extern __shared__ uint4 memory[];
  Real* queries = reinterpret_cast<Real*>(memory);
  ItemShare<QUERIES> share(attention, step, plan);
  if (share.item.count == 0) return await_inputs();
  Real* buffers = queries + QUERIES * KEY_PITCH;
  Tiles tiles{attention, buffers, share.table(), share.kv_head, share.slice, share.item.begin, share.item.end, share.present()};
  int query = 16 * warp_index() + quad_index();
  int2 visible[2] = {share.visible(query), share.visible(query + 8)};
  const Real* source = share.source(threadIdx.x / 2);
  await_inputs();

  bool has_query = 2 * QUERIES == THREADS || threadIdx.x / 2 < QUERIES;
  for (int column = threadIdx.x % 2 * 8; column < KEY_WIDTH && has_query; column += 16) {
    start_copy(queries + threadIdx.x / 2 * KEY_PITCH + column, source + column, column < KEY_DIM);
  }
  tiles.stage_first();
  Softmax softmax;
  tiles.each([&](int entry) {
    if (16 * warp_index() >= share.item.count * share.heads) return;
    const Real* own_queries = queries + 16 * warp_index() * KEY_PITCH;
    absorb<BLOCK_SIZE>(softmax, own_queries, tiles.keys_at(entry), tiles.values_at(entry), entry, visible, attention.scale);
  });
  share.store(softmax, query);
}
