// What all the attention kernels share: their parameters, and the preparation of a head.
//
// KEY_DIM and VALUE_DIM are a head's widths. With LATENT, a value is the start of its key.
#pragma once
#include "heads.cuh"
#include "kv_cache.cuh"
#include "selection.cuh"

// Features that few layers have, so that the others do not pay for them.
#ifndef SINKS
#define SINKS 0
#endif
#ifndef CHUNKED
#define CHUNKED 0
#endif
#ifndef IMAGES
#define IMAGES 0
#endif
#ifndef LONG_ROPE
#define LONG_ROPE 0
#endif
// A token's entries are then numbered by their places in its selection.
#ifndef SPARSE
#define SPARSE 0
#endif

struct Attention {
  // `rotated_queries` are the queries after their norm and RoPE, for the kernels that do neither.
  Rows queries, keys, values, gate, out, rotated_queries;
  Entries<KEY_DIM> cached_keys;
  // With LATENT these are the keys again.
  Entries<LATENT ? KEY_DIM : VALUE_DIM> cached_values;
  // Of one head in the pool.
  i64 pool_rows;
  Norm query_norm, key_norm;
  Rope rope;
  int heads, kv_heads, causal, window, norm_after_rope, scaling_period;
  // `scale` gives scores in powers of two. `clip` is infinite where nothing is clipped.
  float scaling_beta, clip, scale;
  int is_sliding;
  // By head.
  const float* sinks;
  // What each row of the batch sees. Null unless the step has an image whose tokens see each other.
  const int2* visible_by_row;
  const float* short_frequencies;
  float short_scale;
  int scaling_offset;
  Selection selection;

  INLINE const u32* table(const Sequence& sequence) const { return is_sliding ? sequence.sliding : sequence.full; }

  INLINE float clipped(Real x) const {
    float wide = widen(x);
    return fabsf(wide) > clip ? copysignf(clip, wide) : wide;
  }

  // The range of entries that the sequence's token `offset` of this step sees, as `Attention::visible` defines it.
  INLINE int2 visible(const Sequence& sequence, int offset) const {
    int own = sequence.kv_len + offset;
    if (SPARSE) return {0, selection.length(own + 1)};
    if (CHUNKED) return {own - own % window, own + 1};
    return {max(0, own + 1 - window), own + (causal ? 1 : min(window, sequence.count - offset))};
  }

  // An image makes no difference to a sequence with one token.
  INLINE int2 visible_with_images(const Sequence& sequence, int row) const {
    return IMAGES && visible_by_row ? visible_by_row[row] : visible(sequence, row - sequence.row);
  }

  INLINE Rope rope_of(const Token& token) const {
    Rope own = rope;
    if (LONG_ROPE && token.position[1] < 0) own.frequencies = short_frequencies, own.scale = short_scale;
    return own;
  }

  // What divides a head's sums, given the `total` of all its entries' weights, which are relative to the score `top`.
  INLINE float denominator(int head, float top, float total) const {
    return SINKS ? total + exp2f(sinks[head] * LOG2_E - top) : total;
  }

  INLINE float scaling(const Token& token) const {
    return scaling_period ? 1 + scaling_beta * log1pf((token.position[0] + scaling_offset) / scaling_period) : 1;
  }

  INLINE void store(int row, int head, int dimension, float y) const {
    int column = head * VALUE_DIM + dimension;
    out[row][column] = narrow(gate.data ? y * sigmoid(widen(gate[row][column])) : y);
  }
};

// A warp normalises one head and applies RoPE to it in shared memory.
INLINE void norm_and_rope(float* values, const Attention& attention, const Norm& norm, int head, const float2* rotations) {
  __syncwarp();
  if (!attention.norm_after_rope) normalize_head(values, norm, head);
  rotate_head(values, attention.rope, [&](int pair) { return rotations[pair]; });
  if (attention.norm_after_rope) normalize_head(values, norm, head);
}
