// How a block of `decode_attention` prepares its token's heads: their norms and rotation, and the write to the cache.
//
// The time from `await_inputs` on is that of one warp's instructions, so all that can be is done before.
#pragma once
#include "attention_token.cuh"
#if USUAL_HEADS
#include "usual_heads.cuh"
#endif

struct NewToken {
  const Attention& attention;
  const TokenShare& share;
  const Token& token;
  int row;
  i64 cached_row;
  // Only the last split needs the new key and value.
  bool is_last;
  // Whether `prefill_attention` comes next, and takes these queries over a shared prefix.
  bool keeps_queries;
  // These are in shared memory.
  const float2* rotations;
  Real *queries, *key, *value;
};

#if USUAL_HEADS
// Calls `await_inputs`. The key and the value come first, then the queries.
INLINE void prepare_heads(const NewToken& own, float*) {
  constexpr int TURN_HEADS = THREADS / HEAD_LANES, TURNS = ceil_div(2 + smaller(QUERY_GROUP, 16), TURN_HEADS);
  const Attention& attention = own.attention;
  __syncthreads();
  HeadOctets octets(attention, own.token, own.rotations);
  int heads[TURNS];
  const uint4* sources[TURNS];
  uint4 *targets[TURNS], weights[TURNS], loaded[TURNS];
  UNROLL for (int turn = 0; turn < TURNS; turn++) {
    // Spare lanes repeat the last query.
    int query = min(turn * TURN_HEADS + int(threadIdx.x / HEAD_LANES) - 2, own.share.heads - 1);
    int new_head = attention.heads + (query + 2) * attention.kv_heads + own.share.kv_head;
    heads[turn] = query < 0 ? new_head : own.share.first_head + query;
    Real* target = query == -2 ? own.key : query == -1 ? own.value : own.queries + query * KEY_PITCH;
    targets[turn] = reinterpret_cast<uint4*>(target) + octets.octet;
    sources[turn] = octets.source(own.row, heads[turn]);
    weights[turn] = octets.norm_weights(heads[turn]);
    asm volatile("" : "+l"(sources[turn]));
  }
  await_inputs();
  UNROLL for (int turn = 0; turn < TURNS; turn++) loaded[turn] = __ldcg(sources[turn]);
  float values[TURNS][8];
  UNROLL for (int turn = 0; turn < TURNS; turn++) {
    octets.prepare(values[turn], heads[turn], loaded[turn], weights[turn]);
    *targets[turn] = narrow_octet(values[turn]);
  }
  UNROLL for (int turn = 0; turn < TURNS; turn++) {
    if (own.keeps_queries && octets.is_query(heads[turn])) octets.store_query(own.row, heads[turn], values[turn]);
  }
  if (own.is_last && own.share.part + own.share.slice == 0) octets.cache(own.cached_row, heads[0], values[0], true);
}
#else
// Calls `await_inputs`. `raw` holds the new key, then the queries, while they are being placed.
INLINE void prepare_heads(const NewToken& own, float* raw) {
  const Attention& attention = own.attention;
  const TokenShare& share = own.share;
  if (attention.query_norm.weight && threadIdx.x * 16 < attention.query_norm.span) prefetch(attention.query_norm.weight + threadIdx.x * 16);
  if (attention.key_norm.weight && threadIdx.x * 16 < attention.key_norm.span) prefetch(attention.key_norm.weight + threadIdx.x * 16);
  float scaling = attention.scaling(own.token);
  await_inputs();

  const Real* key_source = attention.keys[own.row] + share.kv_head * KEY_DIM;
  const Real* query_source = attention.queries[own.row] + share.first_head * KEY_DIM - KEY_DIM;
  Real value[ceil_div(VALUE_DIM, THREADS)];
  UNROLL for (int i = 0; i < ceil_div(VALUE_DIM, THREADS) && !LATENT; i++) {
    value[i] = attention.values[own.row][share.kv_head * VALUE_DIM + min(i * THREADS + threadIdx.x, VALUE_DIM - 1)];
  }
  // In batches whose loads all leave before the first is needed.
  for (int first = threadIdx.x, count = (1 + share.heads) * KEY_DIM; first < count; first += 9 * THREADS) {
    Real batch[9];
    UNROLL for (int i = 0; i < 9; i++) {
      int at = min(first + i * THREADS, count - 1);
      batch[i] = (at < KEY_DIM ? key_source : query_source)[at];
    }
    UNROLL for (int i = 0; i < 9; i++) {
      if (first + i * THREADS < count) raw[first + i * THREADS] = attention.clipped(batch[i]);
    }
  }
  UNROLL for (int i = 0; i < ceil_div(VALUE_DIM, THREADS) && !LATENT; i++) {
    if (i * THREADS + threadIdx.x < VALUE_DIM) own.value[i * THREADS + threadIdx.x] = narrow(attention.clipped(value[i]));
  }
  __syncthreads();
  bool caches = own.is_last && share.part + share.slice == 0;
  i64 new_row = share.kv_head * attention.pool_rows + own.cached_row;
  if (!LATENT && caches && warp_index() == 3) attention.cached_values.store(new_row, 0, [&](int i) { return widen(own.value[i]); });
  for (int job = warp_index() + !own.is_last; job <= share.heads; job += 4) {
    float* values = raw + job * KEY_DIM;
    Norm norm = job ? attention.query_norm : attention.key_norm;
    norm_and_rope(values, attention, norm, job ? share.first_head + job - 1 : share.kv_head, own.rotations);
    Real* target = job ? own.queries + (job - 1) * KEY_PITCH : own.key;
    each_dimension<KEY_DIM>(KEY_DIM, [&](int i) { target[i] = narrow(job ? values[i] * scaling : values[i]); });
    if (!job && caches) attention.cached_keys.store(new_row, 0, [&](int i) { return widen(target[i]); });
    if (job && own.keeps_queries) {
      Real* rotated = attention.rotated_queries[own.row] + (share.first_head + job - 1) * KEY_DIM;
      each_dimension<KEY_DIM>(KEY_DIM, [&](int i) { rotated[i] = target[i]; });
    }
  }
}
#endif
