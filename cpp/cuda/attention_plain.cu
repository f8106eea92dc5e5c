// Attention in two passes, for any shape and precision. The first also comes before `prefill_attention`.
// Both skip the sequences that have fewer than `fewest_tokens` in the step.
#include "attention.cuh"

constexpr int WARPS = 8;

// Writes a token's keys and values to the cache, and its finished queries to `rotated_queries`. A warp takes a head.
KERNEL(32 * WARPS) rope_and_cache(Attention attention, Step step, int fewest_tokens) {
  __shared__ float2 rotations[KEY_DIM / 2 + 1];
  __shared__ float heads[WARPS][KEY_DIM];
  int row = blockIdx.x;
  const Token& token = step.tokens[row];
  Sequence sequence = step.sequences[token.sequence];
  find_rotations(rotations, attention.rope_of(token), token);
  __syncthreads();
  await_inputs();
  if (sequence.count < fewest_tokens) return;

  i64 cached_row = pool_row(attention.table(sequence), sequence.kv_len + row - sequence.row);
  float* values = heads[warp_index()];
  for (int job = warp_index(); job < attention.heads + attention.kv_heads; job += WARPS) {
    bool is_query = job < attention.heads;
    int head = is_query ? job : job - attention.heads;
    const Real* source = (is_query ? attention.queries[row] : attention.keys[row]) + head * KEY_DIM;
    each_dimension<KEY_DIM>(KEY_DIM, [&](int i) { values[i] = attention.clipped(source[i]); });
    Norm norm = is_query ? attention.query_norm : attention.key_norm;
    norm_and_rope(values, attention, norm, head, rotations);
    if (is_query) {
      Real* target = attention.rotated_queries[row] + head * KEY_DIM;
      float factor = attention.scaling(token);
      each_dimension<KEY_DIM>(KEY_DIM, [&](int i) { target[i] = narrow(values[i] * factor); });
    } else {
      attention.cached_keys.store(head * attention.pool_rows + cached_row, 0, [&](int i) { return values[i]; });
    }
  }
  if (LATENT) return;
  for (int head = warp_index(); head < attention.kv_heads; head += WARPS) {
    const Real* source = attention.values[row] + head * VALUE_DIM;
    Real loaded[ceil_div(VALUE_DIM, 32)];
    each_dimension<VALUE_DIM>(VALUE_DIM, [&](int i) { loaded[i / 32] = source[i]; });
    auto value = [&](int i) { return attention.clipped(loaded[i / 32]); };
    attention.cached_values.store(head * attention.pool_rows + cached_row, 0, value);
  }
}

// A block takes one head of one token, and its warps take turns at the entries.
KERNEL(32 * WARPS) plain_attention(Attention attention, Step step, int fewest_tokens) {
  __shared__ float sums[WARPS][VALUE_DIM], tops[WARPS], totals[WARPS];
  await_inputs();
  int row = blockIdx.x, head = blockIdx.y, kv_head = head / (attention.heads / attention.kv_heads);
  Sequence sequence = step.sequences[step.tokens[row].sequence];
  if (sequence.count < fewest_tokens) return;
  int2 visible = attention.visible_with_images(sequence, row);
  const Real* query = attention.rotated_queries[row] + head * KEY_DIM;

  float* sum = sums[warp_index()];
  float top = -LARGEST, total = 0;
  each_dimension<VALUE_DIM>(VALUE_DIM, [&](int i) { sum[i] = 0; });
  for (int entry = visible.x + warp_index(); entry < visible.y; entry += WARPS) {
    i64 head_row = SPARSE ? attention.selection.of(row)[entry] : pool_row(attention.table(sequence), entry);
    i64 cached_row = kv_head * attention.pool_rows + head_row;
    float score = 0;
    each_dimension<KEY_DIM>(KEY_DIM, [&](int i) { score += widen(query[i]) * attention.cached_keys.at(cached_row, i); });
    score = across_lanes(score, Sum()) * attention.scale;
    float new_top = fmaxf(top, score), fade = exp2f(top - new_top), weight = exp2f(score - new_top);
    each_dimension<VALUE_DIM>(VALUE_DIM, [&](int i) { sum[i] = sum[i] * fade + weight * attention.cached_values.at(cached_row, i); });
    total = total * fade + weight;
    top = new_top;
  }
  tops[warp_index()] = top;
  totals[warp_index()] = total;
  __syncthreads();

  UNROLL for (int warp = 0; warp < WARPS; warp++) top = fmaxf(top, tops[warp]);
  for (int i = threadIdx.x; i < VALUE_DIM; i += 32 * WARPS) {
    float y = total = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
      y += sums[warp][i] * exp2f(tops[warp] - top);
      total += totals[warp] * exp2f(tops[warp] - top);
    }
    attention.store(row, head, i, y / attention.denominator(head, top, total));
  }
}
