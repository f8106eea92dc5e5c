// Attention for sequences with one token in the step, including its norms, rotation and cache write.
//
// The query heads that share a key head are the rows of one matmul, so the cache is read once for all of them. The
// entries after any shared prefix are split among up to 32 blocks. The grid does not depend on the sequences' lengths,
// which lets it be replayed.
//
// With RAW_IN_TILE, which saves shared memory, the heads are prepared in the tile's place before any entry is fetched.
#include "new_token.cuh"

// Block x is a split, y a `TokenShare`, and z a sequence.
KERNEL(THREADS) decode_attention(const __grid_constant__ Attention attention, Step step, Plan plan) {
  extern __shared__ uint4 memory[];
  __shared__ float2 rotations[KEY_DIM / 2];
  __shared__ alignas(16) Real new_key[KEY_DIM], new_value[LATENT ? 8 : VALUE_DIM];
  Real* queries = reinterpret_cast<Real*>(memory);
  Real* buffers = queries + 16 * KEY_PITCH;
#ifdef RAW_IN_TILE
  static_assert(17 * KEY_DIM * sizeof(float) <= TILE_SIZE * sizeof(Real));
  float* raw = reinterpret_cast<float*>(buffers);
#else
  float* raw = reinterpret_cast<float*>(buffers + STAGES * TILE_SIZE);
#endif

  // The loads below form a chain, and a layer's weights have pushed their lines out of the caches.
  if (int pair = threadIdx.x * 8; pair < attention.rope.pairs) prefetch(attention.rope.frequencies + pair), prefetch(attention.rope.axes + pair);
  Sequence sequence = step.sequences[blockIdx.z];
  TokenPlan own_plan = plan.of(sequence.row);
  int2 visible = attention.visible(sequence, 0);
  Splits splits = plan.splits_of(own_plan, visible);
  int begin = splits.begin + blockIdx.x * splits.length, end = min(begin + splits.length, visible.y);
  if (sequence.count != 1 || begin >= end) return leave();
  TokenShare share(blockIdx.y);
  const u32* table = attention.table(sequence);
  prefetch(step.tokens + sequence.row);
  prefetch(table + sequence.kv_len / BLOCK_SIZE);
  Tiles tiles{attention, buffers, table, share.kv_head, share.slice, begin, end, {visible.x, sequence.kv_len}};
#ifndef RAW_IN_TILE
  tiles.stage_first();
#endif
  i64 cached_row = i64(__ldg(table + sequence.kv_len / BLOCK_SIZE)) * BLOCK_SIZE + sequence.kv_len % BLOCK_SIZE;
  const Token& token = step.tokens[sequence.row];
  find_rotations(rotations, attention.rope_of(token), token);
  for (int at = threadIdx.x; at < 16 * KEY_PITCH / 8; at += THREADS) memory[at] = {};
  bool keeps_queries = own_plan.item_partials && blockIdx.x + share.slice == 0;
  prepare_heads({attention, share, token, sequence.row, cached_row, end == visible.y, keeps_queries, rotations, queries, new_key, new_value}, raw);
#ifdef RAW_IN_TILE
  __syncthreads();
  tiles.stage_first();
#endif

  Softmax softmax;
  tiles.each([&](int entry) {
    if (int row = sequence.kv_len - entry; row < BLOCK_SIZE) {
      auto copy = [](Real* target, const Real* source, int count) {
        if (threadIdx.x < count / 8) reinterpret_cast<uint4*>(target)[threadIdx.x] = reinterpret_cast<const uint4*>(source)[threadIdx.x];
      };
      static_assert(KEY_DIM <= 8 * THREADS);
      copy(tiles.keys_at(entry) + row * KEY_PITCH, new_key, KEY_DIM);
      if (!LATENT) copy(tiles.values_at(entry) + row * VALUE_PITCH, new_value + share.slice * SLICE, SLICE);
      __syncthreads();
    }
    absorb_quarter(softmax, queries, tiles, entry, {visible, visible});
  });
  share.store(softmax, buffers, attention, plan, own_plan, blockIdx.x, sequence.row);
}
