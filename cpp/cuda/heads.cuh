// A warp's norm and RoPE of one head of KEY_DIM dimensions, in shared memory.
#pragma once
#include "norm.cuh"
#include "rope.cuh"
#include "step.cuh"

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
    if (at < norm.span) {
      values[at] = (values[at] - mean) * factor * weights[i] + (norm.bias ? widen(norm.bias[first + at]) : 0);
    }
  }
  __syncwarp();
}

// `rotation` gives a pair's cosine and sine.
template <typename Rotation>
INLINE void rotate_head(float* values, const Rope& rope, Rotation rotation) {
  each_dimension<KEY_DIM / 2>(rope.pairs, [&](int pair) {
    int2 at = rope.dimensions(pair);
    float2 result = rotated(values[at.x], values[at.y], rotation(pair));
    values[at.x] = result.x;
    values[at.y] = result.y;
  });
  __syncwarp();
}
