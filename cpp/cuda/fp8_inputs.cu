// Rounds each token's COLUMNS inputs to E4M3, scaled so that the largest is the format's. With NORMED an RMS norm comes
// first. A block of THREADS takes a token.
#include "common.cuh"

constexpr int EACH = ceil_div(COLUMNS / 8, THREADS);
constexpr float LARGEST_E4M3 = 448;

INLINE u32 four_levels(const float* values, float factor) {
  u16 pairs[2];
  UNROLL for (int i = 0; i < 2; i++) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(values[2 * i + 1] * factor), "f"(values[2 * i] * factor));
  }
  return pairs[0] | u32(pairs[1]) << 16;
}

KERNEL(THREADS) round_to_fp8(Rows x, const Real* norm, float eps, uint2* levels, float* scales) {
  auto load = [](uint4 (&octets)[EACH], const Real* source) {
    UNROLL for (int i = 0; i < EACH; i++) {
      int at = i * THREADS + threadIdx.x;
      octets[i] = at < COLUMNS / 8 ? reinterpret_cast<const uint4*>(source)[at] : uint4{};
    }
  };
  uint4 inputs[EACH], weights[EACH];
  if (NORMED) load(weights, norm);
  await_inputs();
  load(inputs, x[blockIdx.x]);

  float values[EACH][8], squares = 0, largest = 0;
  UNROLL for (int i = 0; i < EACH; i++) {
    float factors[8];
    widen_octet(values[i], inputs[i]);
    if (NORMED) widen_octet(factors, weights[i]);
    UNROLL for (int j = 0; j < 8; j++) {
      if (NORMED) squares += values[i][j] * values[i][j], values[i][j] *= factors[j];
      largest = fmaxf(largest, fabsf(values[i][j]));
    }
  }
  // The floor keeps the factor finite for a row of zeros.
  largest = fmaxf(across_block(largest, 0.0f, Max()), 0x1p-100f);
  UNROLL for (int i = 0; i < EACH; i++) {
    int at = i * THREADS + threadIdx.x;
    float factor = LARGEST_E4M3 / largest;
    if (at < COLUMNS / 8) levels[i64(blockIdx.x) * (COLUMNS / 8) + at] = {four_levels(values[i], factor), four_levels(values[i] + 4, factor)};
  }
  // The norm's divisor changes only the scale.
  if (NORMED) largest *= rsqrtf(across_block(squares, 0.0f, Sum()) / COLUMNS + eps);
  if (threadIdx.x == 0) scales[blockIdx.x] = largest / LARGEST_E4M3;
}
