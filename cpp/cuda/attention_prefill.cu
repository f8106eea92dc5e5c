// Attention for sequences with several tokens in the step, after `rope_and_cache`.
#include "attention_tiles.cuh"

// A block takes one span of one head, and a warp 16 of its tokens.
KERNEL(THREADS) prefill_attention(Attention attention, Step step, int skip_decodes, Rows rotated_queries) {
  extern __shared__ uint4 memory[];
  Real* queries = reinterpret_cast<Real*>(memory);
  // Backwards, so that the spans with most to see start first.
  Span span = step.spans[gridDim.y - 1 - blockIdx.y];
  Slot slot = step.slots[span.sequence];
  await_inputs();
  if (skip_decodes && slot.count == 1) return;

  int head = blockIdx.x / SLICES, slice = blockIdx.x % SLICES, kv_head = head / (attention.heads / attention.kv_heads);
  int count = min(SPAN_TOKENS, slot.count - span.offset), first_row = slot.row + span.offset;
  int begin = attention.visible(slot, span.offset).x, end = attention.visible(slot, span.offset + count - 1).y;
  Tiles tiles{queries + SPAN_TOKENS * KEY_PITCH, cached_keys(slot, kv_head), cached_values(slot, kv_head), slice, begin, end, end};
  stage_rows<SPAN_TOKENS, KEY_DIM>(queries, KEY_PITCH, rotated_queries[first_row] + head * KEY_DIM, rotated_queries.stride, count);
  tiles.stage_first();

  int token = 16 * warp_index() + quad_index();
  int2 visible[2] = {attention.visible(slot, span.offset + token), attention.visible(slot, span.offset + token + 8)};
  Softmax softmax;
  tiles.each([&](int entry) {
    const Real* own_queries = queries + 16 * warp_index() * KEY_PITCH;
    softmax.absorb<TILE_ENTRIES>(own_queries, tiles.keys_at(entry), tiles.values_at(entry), entry, visible, attention.scale);
  });

  // Through the queries' memory, so that the output is written in whole rows.
  static_assert(SLICE <= KEY_PITCH);
  UNROLL for (int half = 0; half < 2; half++) {
    float factor = 1 / across_lanes<4>(softmax.total[half], Sum());
    softmax.each_sum(half, [&](int i, float sum) { queries[(token + 8 * half) * KEY_PITCH + i] = narrow(sum * factor); });
  }
  __syncthreads();
  _Pragma("unroll 4") for (u32 at = threadIdx.x; at < count * SLICE; at += THREADS) {
    attention.store(first_row + at / SLICE, head, slice * SLICE + at % SLICE, widen(queries[at / SLICE * KEY_PITCH + at % SLICE]));
  }
}
