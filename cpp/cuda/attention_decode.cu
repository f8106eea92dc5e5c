// Attention for sequences with one token in the step, including its norms, rotation and cache write.
//
// The query heads that share a key head are the rows of one matmul, so the cache is read once for all of them. The
// entries after any shared prefix are split among up to 32 blocks. The grid does not depend on the sequences' lengths,
// which lets it be replayed.
//
// With RAW_IN_TILE, which saves shared memory, the heads are prepared in the tile's place before any entry is fetched.
#include "attention_token.cuh"

// Block x is a split, y a `TokenShare`, and z a sequence.
KERNEL(THREADS) decode_attention(const __grid_constant__ Attention attention, Step step, Plan plan) {
  extern __shared__ uint4 memory[];
  __shared__ float2 rotations[KEY_DIM / 2];
  __shared__ Real new_key[KEY_DIM], new_value[SLICE];
  Real* queries = reinterpret_cast<Real*>(memory);
  Real* buffers = queries + 16 * KEY_PITCH;
  // The new key, then the queries, while they are being placed.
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
  if (sequence.count != 1 || begin >= end) {
    // Idle blocks exit at once. The first still waits, because some block must wait for the kernel before.
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) await_inputs();
    return;
  }
  TokenShare share(attention, blockIdx.y);
  int slice = share.slice, part = share.part, kv_head = share.kv_head;
  int first_head = share.first_head, heads = share.heads;

  const u32* table = attention.table(sequence);
  prefetch(step.tokens + sequence.row);
  prefetch(table + sequence.kv_len / BLOCK_SIZE);
  Tiles tiles{attention, buffers, table, kv_head, slice, begin, end, {visible.x, sequence.kv_len}};
#ifndef RAW_IN_TILE
  tiles.stage_first();
#endif
  u32 last_block = __ldg(table + sequence.kv_len / BLOCK_SIZE);
  const Token& token = step.tokens[sequence.row];
  if (attention.query_norm.weight && threadIdx.x * 16 < attention.query_norm.span) prefetch(attention.query_norm.weight + threadIdx.x * 16);
  if (attention.key_norm.weight && threadIdx.x * 16 < attention.key_norm.span) prefetch(attention.key_norm.weight + threadIdx.x * 16);
  find_rotations(rotations, attention.rope_of(token), token);
  float scaling = attention.scaling(token);
  for (int at = threadIdx.x; at < 16 * KEY_PITCH / 8; at += THREADS) memory[at] = {};
  await_inputs();

  const Real* key_source = attention.keys[sequence.row] + kv_head * KEY_DIM;
  const Real* query_source = attention.queries[sequence.row] + first_head * KEY_DIM - KEY_DIM;
  Real value[ceil_div(SLICE, THREADS)];
  UNROLL for (int i = 0; i < ceil_div(SLICE, THREADS) && !LATENT; i++) {
    value[i] = attention.values[sequence.row][kv_head * VALUE_DIM + slice * SLICE + min(i * THREADS + threadIdx.x, SLICE - 1)];
  }
  // In batches whose loads all leave before the first is needed.
  for (int first = threadIdx.x, count = (1 + heads) * KEY_DIM; first < count; first += 9 * THREADS) {
    Real batch[9];
    UNROLL for (int i = 0; i < 9; i++) {
      int at = min(first + i * THREADS, count - 1);
      batch[i] = (at < KEY_DIM ? key_source : query_source)[at];
    }
    UNROLL for (int i = 0; i < 9; i++) {
      if (first + i * THREADS < count) raw[first + i * THREADS] = attention.clipped(batch[i]);
    }
  }
  UNROLL for (int i = 0; i < ceil_div(SLICE, THREADS) && !LATENT; i++) {
    if (i * THREADS + threadIdx.x < SLICE) new_value[i * THREADS + threadIdx.x] = narrow(attention.clipped(value[i]));
  }
  __syncthreads();
  // Only the last split needs the new key.
  for (int job = warp_index() + (end < visible.y); job <= heads; job += 4) {
    float* values = raw + job * KEY_DIM;
    Norm norm = job ? attention.query_norm : attention.key_norm;
    norm_and_rope(values, attention, norm, job ? first_head + job - 1 : kv_head, rotations);
    Real* target = job ? queries + (job - 1) * KEY_PITCH : new_key;
    each_dimension<KEY_DIM>(KEY_DIM, [&](int i) { target[i] = narrow(job ? values[i] * scaling : values[i]); });
    // `prefill_attention` comes next, and takes this query over the shared prefix.
    if (job && own_plan.item_partials && blockIdx.x + slice == 0) {
      Real* rotated = attention.rotated_queries[sequence.row] + (first_head + job - 1) * KEY_DIM;
      each_dimension<KEY_DIM>(KEY_DIM, [&](int i) { rotated[i] = target[i]; });
    }
  }
#ifdef RAW_IN_TILE
  __syncthreads();
  tiles.stage_first();
#endif

  Softmax softmax;
  tiles.each([&](int entry) {
    Real *keys = tiles.keys_at(entry), *values = tiles.values_at(entry);
    if (int row = sequence.kv_len - entry; row < BLOCK_SIZE) {
      i64 new_row = kv_head * attention.pool_rows + i64(last_block) * BLOCK_SIZE + row;
      for (int i = threadIdx.x; i < KEY_DIM; i += THREADS) keys[row * KEY_PITCH + i] = new_key[i];
      for (int i = threadIdx.x; i < SLICE && !LATENT; i += THREADS) values[row * VALUE_PITCH + i] = new_value[i];
      if (part + slice == 0 && warp_index() == 2) attention.cached_keys.store(new_row, 0, [&](int i) { return widen(new_key[i]); });
      if (!LATENT && part == 0 && warp_index() == 3) {
        attention.cached_values.store<SLICE>(new_row, slice * SLICE, [&](int i) { return widen(new_value[i]); });
      }
      __syncthreads();
    }
    share.absorb_tile(softmax, queries, tiles, entry, visible);
  });
  share.store(softmax, buffers, plan, own_plan, blockIdx.x, sequence.row);
}
