// `rope_and_cache` for the usual head, which can stay in registers: 64, 128 or 256 dimensions in aligned rows, an RMS norm
// over all of them or none, and a rotation by halves of whole octets.
#include "attention.cuh"

constexpr int THREADS = 256, LANES = KEY_DIM / 8, HEADS = THREADS / LANES;
// The loads of this many turns leave before the first is needed.
constexpr int BATCH = 3;

INLINE void widen_octet(float (&values)[8], uint4 octet) {
  u32 pairs[4] = {octet.x, octet.y, octet.z, octet.w};
  UNROLL for (int i = 0; i < 8; i++) values[i] = i % 2 ? second_of(pairs[i / 2]) : first_of(pairs[i / 2]);
}

INLINE uint4 narrow_octet(const float (&y)[8]) {
  return {pair_of(y[0], y[1]), pair_of(y[2], y[3]), pair_of(y[4], y[5]), pair_of(y[6], y[7])};
}

// The whole warp takes part, whether its octet is `wanted` or not. The rounding is that of `Entries::store`.
INLINE void store_octet(const Entries<KEY_DIM>& entries, i64 row, int octet, const float (&values)[8], bool wanted) {
  if constexpr (!KV_BITS) {
    if (wanted) reinterpret_cast<uint4*>(entries.floats(row))[octet] = narrow_octet(values);
  } else {
    float high = values[0], low = values[0];
    UNROLL for (float value : values) high = fmaxf(high, value), low = fminf(low, value);
    Levels levels(-across_lanes<8>(-low, Max()), across_lanes<8>(high, Max()));
    u32 words[2] = {};
    UNROLL for (int i = 0; i < 8; i++) words[i / 4] |= levels.of(values[i]) << i % 4 * 8;
    if (!wanted) return;
    reinterpret_cast<uint2*>(entries.levels(row))[octet] = {words[0], words[1]};
    if (octet % 8 == 0) entries.store_affine(row, octet / 8, levels);
  }
}

// A block takes a token, and each thread an octet of one head after another: queries, keys, then values.
KERNEL(THREADS) rope_and_cache(const __grid_constant__ Attention attention, Step step, int fewest_tokens) {
  __shared__ float2 rotations[KEY_DIM / 2];
  int row = blockIdx.x, octet = threadIdx.x % LANES;
  const Token& token = step.tokens[row];
  Sequence sequence = step.sequences[token.sequence];
  if (sequence.count < fewest_tokens) return await_inputs();
  i64 cached_row = pool_row(attention.table(sequence), sequence.kv_len + row - sequence.row);
  find_rotations(rotations, attention.rope_of(token), token);
  float scaling = attention.scaling(token);
  __syncthreads();

  int pairs = attention.rope.pairs, place = 8 * octet - attention.rope.first;
  bool rotates = place >= 0 && place < 2 * pairs, is_second = place >= pairs;
  int partner = lane_index() + (is_second ? -pairs : pairs) / 8;
  const float2* own_rotations = rotations + (is_second ? place - pairs : place);
  int first_key = attention.heads, first_value = first_key + attention.kv_heads, jobs = first_value + attention.kv_heads;
  await_inputs();

  for (int first = 0; first < jobs; first += BATCH * HEADS) {
    uint4 loaded[BATCH], weights[BATCH];
    UNROLL for (int turn = 0; turn < BATCH; turn++) {
      int job = min(first + turn * HEADS + int(threadIdx.x / LANES), jobs - 1);
      int head = job - (job < first_key ? 0 : job < first_value ? first_key : first_value);
      const Real* source = job < first_key ? attention.queries[row] : job < first_value ? attention.keys[row] : attention.values[row];
      loaded[turn] = reinterpret_cast<const uint4*>(source + head * KEY_DIM)[octet];
      const Norm& norm = job < first_key ? attention.query_norm : attention.key_norm;
      weights[turn] = norm.weight ? reinterpret_cast<const uint4*>(norm.weight + head * norm.weight_stride)[octet] : uint4{};
    }
    UNROLL for (int turn = 0; turn < BATCH; turn++) {
      if (first + turn * HEADS >= jobs) break;
      int job = first + turn * HEADS + threadIdx.x / LANES;
      bool is_query = job < first_key, is_value = job >= first_value;
      float values[8], factors[8], squares = 0;
      widen_octet(values, loaded[turn]);
      widen_octet(factors, weights[turn]);
      UNROLL for (float value : values) squares += value * value;
      const Norm& norm = is_query ? attention.query_norm : attention.key_norm;
      float factor = rsqrtf(across_lanes<LANES>(squares, Sum()) / KEY_DIM + norm.eps);
      UNROLL for (int i = 0; i < 8; i++) {
        if (norm.weight && !is_value) values[i] *= factor * factors[i];
        float other = __shfl_sync(ALL_LANES, values[i], partner);
        if (rotates && !is_value) values[i] = values[i] * own_rotations[i].x + (is_second ? other : -other) * own_rotations[i].y;
        if (is_query) values[i] *= scaling;
      }
      if (is_query) reinterpret_cast<uint4*>(attention.rotated_queries[row] + job * KEY_DIM)[octet] = narrow_octet(values);
      i64 target = (job - (is_value ? first_value : first_key)) * attention.pool_rows + cached_row;
      store_octet(is_value ? attention.cached_values : attention.cached_keys, target, octet, values, !is_query && job < jobs);
    }
  }
}
