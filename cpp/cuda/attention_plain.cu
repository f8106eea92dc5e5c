// Attention in two passes, for any shape and precision. The first also comes before `prefill_attention`.
#include "attention.cuh"

constexpr int WARPS = 8;

// Writes a token's keys and values to the cache, and its finished queries to `rotated_queries`. A warp takes a head.
KERNEL(32 * WARPS) rope_and_cache(Attention attention, Step step, int skip_decodes, Rows rotated_queries) {
  __shared__ float2 rotations[KEY_DIM / 2 + 1];
  __shared__ float heads[WARPS][KEY_DIM];
  int row = blockIdx.x;
  const Token& token = step.tokens[row];
  Slot slot = step.slots[token.sequence];
  find_rotations(rotations, attention.rope, token);
  __syncthreads();
  await_inputs();
  if (skip_decodes && slot.count == 1) return;

  i64 entry = slot.kv_len + row - slot.row;
  float* values = heads[warp_index()];
  for (int job = warp_index(); job < attention.heads + attention.kv_heads; job += WARPS) {
    bool is_query = job < attention.heads;
    int head = is_query ? job : job - attention.heads;
    const Real* source = (is_query ? attention.queries[row] : attention.keys[row]) + head * KEY_DIM;
    each_dimension<KEY_DIM>(KEY_DIM, [&](int i) { values[i] = attention.clipped(source[i]); });
    Norm norm = is_query ? attention.query_norm : attention.key_norm;
    norm_and_rope(values, attention, norm, head, rotations);
    Real* target = is_query ? rotated_queries[row] + head * KEY_DIM : cached_keys(slot, head) + entry * KEY_DIM;
    float factor = is_query ? attention.scaling(token) : 1;
    each_dimension<KEY_DIM>(KEY_DIM, [&](int i) { target[i] = narrow(values[i] * factor); });
  }
  if (LATENT) return;
  for (int column = threadIdx.x; column < attention.kv_heads * VALUE_DIM; column += 32 * WARPS) {
    Real* target = cached_values(slot, column / VALUE_DIM) + entry * VALUE_DIM;
    target[column % VALUE_DIM] = narrow(attention.clipped(attention.values[row][column]));
  }
}

// A block takes one head of one token, and its warps take turns at the entries.
KERNEL(32 * WARPS) plain_attention(Attention attention, Step step, int skip_decodes, Rows rotated_queries) {
  __shared__ float sums[WARPS][VALUE_DIM], tops[WARPS], totals[WARPS];
  await_inputs();
  int row = blockIdx.x, head = blockIdx.y, kv_head = head / (attention.heads / attention.kv_heads);
  Slot slot = step.slots[step.tokens[row].sequence];
  if (skip_decodes && slot.count == 1) return;
  int2 visible = attention.visible(slot, row - slot.row);
  const Real* query = rotated_queries[row] + head * KEY_DIM;

  float* sum = sums[warp_index()];
  float top = -LARGEST, total = 0;
  each_dimension<VALUE_DIM>(VALUE_DIM, [&](int i) { sum[i] = 0; });
  for (i64 entry = visible.x + warp_index(); entry < visible.y; entry += WARPS) {
    const Real* key = cached_keys(slot, kv_head) + entry * KEY_DIM;
    const Real* value = cached_values(slot, kv_head) + entry * VALUE_STRIDE;
    float score = 0;
    each_dimension<KEY_DIM>(KEY_DIM, [&](int i) { score += widen(query[i]) * widen(key[i]); });
    score = across_lanes(score, Sum()) * attention.scale;
    float new_top = fmaxf(top, score), fade = exp2f(top - new_top), weight = exp2f(score - new_top);
    each_dimension<VALUE_DIM>(VALUE_DIM, [&](int i) { sum[i] = sum[i] * fade + weight * widen(value[i]); });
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
    attention.store(row, head, i, y / total);
  }
}
