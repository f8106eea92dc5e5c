// What all the attention kernels share: their parameters, and the preparation of a head.
//
// KEY_DIM and VALUE_DIM are a head's widths. With LATENT, a value is the start of its key.
#pragma once
#include "kv_cache.cuh"
#include "norm.cuh"
#include "rope.cuh"
#include "step.cuh"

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

  INLINE const u32* table(const Sequence& sequence) const { return is_sliding ? sequence.sliding : sequence.full; }

  INLINE float clipped(Real x) const {
    float wide = widen(x);
    return fabsf(wide) > clip ? copysignf(clip, wide) : wide;
  }

  // The range of entries that the sequence's token `offset` of this step sees, as `Attention::visible` defines it.
  INLINE int2 visible(const Sequence& sequence, int offset) const {
    int own = sequence.kv_len + offset;
    return {max(0, own + 1 - window), own + (causal ? 1 : min(window, sequence.count - offset))};
  }

  INLINE float scaling(const Token& token) const {
    return scaling_period ? 1 + scaling_beta * log1pf(token.position[0] / scaling_period) : 1;
  }

  INLINE void store(int row, int head, int dimension, float y) const {
    int column = head * VALUE_DIM + dimension;
    out[row][column] = narrow(gate.data ? y * sigmoid(widen(gate[row][column])) : y);
  }
};

// The block works out a token's angles once for all its heads.
INLINE void find_rotations(float2* rotations, const Rope& rope, const Token& token) {
  for (int pair = threadIdx.x; pair < rope.pairs; pair += blockDim.x) {
    float2 rotation = rope.rotation(pair, token.position[rope.axes[pair]]);
    rotations[pair] = {rotation.x * rope.scale, rotation.y * rope.scale};
  }
}

// Calls `visit` with this lane's share of the first `count` of at most LIMIT dimensions.
template <int LIMIT, typename Visit>
INLINE void each_dimension(int count, Visit visit) {
  UNROLL for (int first = 0; first < LIMIT; first += 32) {
    if (first + lane_index() < count) visit(first + lane_index());
  }
}

INLINE void normalize_head(float* values, const Norm& norm, int head) {
  if (!norm.weight) return;
  float mean = 0, squares = 0;
  if (norm.centered) {
    each_dimension<KEY_DIM>(norm.span, [&](int i) { mean += values[i]; });
    mean = across_lanes(mean, Sum()) / norm.span;
  }
  each_dimension<KEY_DIM>(norm.span, [&](int i) { squares += (values[i] - mean) * (values[i] - mean); });
  float factor = rsqrtf(__fdividef(across_lanes(squares, Sum()), norm.span) + norm.eps);
  float weights[ceil_div(KEY_DIM, 32)];
  int first = head * norm.weight_stride;
  UNROLL for (int i = 0; i < ceil_div(KEY_DIM, 32); i++) {
    weights[i] = widen(norm.weight[first + min(32 * i + lane_index(), norm.span - 1)]);
  }
  UNROLL for (int i = 0; i < ceil_div(KEY_DIM, 32); i++) {
    int at = 32 * i + lane_index();
    if (at < norm.span) values[at] = (values[at] - mean) * factor * weights[i] + (norm.bias ? widen(norm.bias[first + at]) : 0);
  }
  __syncwarp();
}

// A warp normalises one head and applies RoPE to it in shared memory.
INLINE void norm_and_rope(float* values, const Attention& attention, const Norm& norm, int head, const float2* rotations) {
  __syncwarp();
  if (!attention.norm_after_rope) normalize_head(values, norm, head);
  each_dimension<KEY_DIM / 2>(attention.rope.pairs, [&](int pair) {
    int2 at = attention.rope.dimensions(pair);
    float2 result = rotated(values[at.x], values[at.y], rotations[pair]);
    values[at.x] = result.x;
    values[at.y] = result.y;
  });
  __syncwarp();
  if (attention.norm_after_rope) normalize_head(values, norm, head);
}
