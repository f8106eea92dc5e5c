// Attention for the work items of a step that verifies a few drafts. Their queries are rotated and their entries are in the
// cache.
//
// A block does for each query exactly what `decode_attention` would over the same entries. So where the plan splits those
// alike, a draft gets the very bits that it would have had in a step of its own.
#include "attention_items.cuh"
#include "attention_token.cuh"

// Of 16 queries.
constexpr int RUNS = QUERIES / 16;

INLINE void attend(const ItemShare<QUERIES>& share, Real* queries) {
  Real* buffers = queries + QUERIES * KEY_PITCH;
  const WorkItem& item = share.item;
  Tiles tiles{share.attention, buffers, share.table(), share.kv_head, share.slice, item.begin, item.end, share.present()};
  // The first tiles are asked for before the wait. If this step writes entries in them, that only brings the rest into L2.
  // Levels would stay in L1 too, and be stale there.
  int kv_len = share.step.sequences[item.sequence].kv_len;
  bool has_new_entries = kv_len < min(item.end, item.begin + (STAGES + LOADS_AHEAD) * BLOCK_SIZE);
  if (!KV_BITS || !has_new_entries) tiles.stage_first();

  int2 visible[RUNS][2];
  const Real* sources[RUNS];
  Destination destinations[RUNS];
  UNROLL for (int run = 0; run < RUNS; run++) {
    UNROLL for (int half = 0; half < 2; half++) visible[run][half] = share.visible(16 * run + 8 * half + quad_index());
    int query = 16 * run + threadIdx.x / 8, row = share.row(query);
    sources[run] = share.source(query);
    destinations[run] = {row, share.head(query), item.partial < 0 ? -1 : share.plan.tokens[row].first_partial + item.partial};
  }
  auto each_run = [&](auto visit) {
    UNROLL for (int run = 0; run < RUNS; run++) {
      if (16 * run < item.count * share.heads) visit(run, queries + 16 * run * KEY_PITCH);
    }
  };
  await_inputs();

  if (has_new_entries) await_own_copies();
  each_run([&](int run, Real* own) { start_query_copy(own, sources[run]); });
  has_new_entries ? tiles.stage_first() : await_own_copies();
  Softmax softmaxes[RUNS];
  tiles.each([&](int entry) {
    each_run([&](int run, Real* own) { absorb_quarter(softmaxes[run], own, tiles, entry, visible[run]); });
  });
  each_run([&](int run, Real*) {
    join_warps<16>(softmaxes[run], buffers, item.count * share.heads - 16 * run, share.attention, share.plan, share.slice,
                   [&](int) { return destinations[run]; });
    __syncthreads();
  });
}

// Most steps have far fewer items than there is room for, so the grid only fills the GPU, and a block takes one after
// another.
KERNEL(THREADS) verify_attention(const __grid_constant__ Attention attention, const __grid_constant__ Step step,
                                 const __grid_constant__ Plan plan) {
  extern __shared__ uint4 memory[];
  u32 blocks = ItemShare<QUERIES>::blocks(attention);
  auto tokens_of = [&](u32 job) { return job / blocks < plan.item_count ? plan.items[job / blocks].count : 0; };
  _Pragma("unroll 1") for (u32 job = blockIdx.x, tokens = tokens_of(job); tokens > 0; job += gridDim.x) {
    tokens = tokens_of(job + gridDim.x);
    attend(ItemShare<QUERIES>(attention, step, plan, job), reinterpret_cast<Real*>(memory));
  }
  leave();
}
