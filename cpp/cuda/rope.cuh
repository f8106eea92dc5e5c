// Rotary positions.
#pragma once
#include "common.cuh"

struct Rope {
  const float* frequencies;
  const u32* axes;
  // There are no pairs without RoPE.
  int pairs, first, interleaved;
  float scale;

  // The two dimensions of a pair.
  INLINE int2 dimensions(int pair) const {
    return interleaved ? int2{first + 2 * pair, first + 2 * pair + 1} : int2{first + pair, first + pairs + pair};
  }

  // The cosine and sine of a pair's angle.
  INLINE float2 rotation(int pair, int position) const {
    float sine, cosine;
    sincosf(position * frequencies[pair], &sine, &cosine);
    return {cosine, sine};
  }
};

INLINE float2 rotated(float real, float imaginary, float2 rotation) {
  return {real * rotation.x - imaginary * rotation.y, real * rotation.y + imaginary * rotation.x};
}
