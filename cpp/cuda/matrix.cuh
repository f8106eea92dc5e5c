// Weight matrices.
#pragma once
#include "formats.cuh"

// Rows are counted through the whole stack, and `rows` is the height of one matrix in it.
struct Matrix {
  const u32* words;
  const Record* scales;
  // Or, in the formats that have one, an f32 scale for each row.
  const Record* biases;
  int rows, columns;
};

constexpr u32 LEVEL_MASK = (1u << BITS) - 1;

// It multiplies the scales of the row's groups.
INLINE float row_scale(Matrix matrix, i64 row) {
  return FORMAT == FP8_BY_ROW || FORMAT == NVFP4 ? reinterpret_cast<const float*>(matrix.biases)[row] : 1;
}

INLINE float weight_at(const Matrix& matrix, i64 row, int column) {
  i64 index = row * matrix.columns + column;
#if BITS
  const u32* word = matrix.words + index * BITS / 32;
  int shift = index * BITS % 32;
  u32 level = __funnelshift_r(word[0], shift + BITS > 32 ? word[1] : 0, shift) & LEVEL_MASK;
  float value = FLOAT_LEVELS ? float_level(level) : level;
  Affine affine;
  affine.load(matrix.scales, matrix.biases, index / GROUP);
  return value * (affine.scale() * row_scale(matrix, row)) + affine.bias();
#else
  return widen(reinterpret_cast<const Real*>(matrix.words)[index]);
#endif
}
