// What works on a matrix of any format, shape and precision.
#include "matmul.cuh"
#include "step.cuh"

KERNEL(256) embed(Matrix table, Step step, float scale, Rows out) {
  await_inputs();
  const Token& token = step.tokens[blockIdx.x];
  u32 id = min(token.sampled ? *token.sampled : token.id, u32(table.rows - 1));
  int column = blockIdx.y * 256 + threadIdx.x;
  if (column < table.columns) out[blockIdx.x][column] = narrow(weight_at(table, id, column) * scale);
}

// A warp takes one row and 8 tokens.
KERNEL(128) plain_matmul(Matmul matmul) {
  await_inputs();
  Share share = block_share(matmul, 8);
  int row = blockIdx.x * 4 + warp_index();
  if (share.count == 0 || row >= matmul.matrix.rows) return;
  const Real* inputs[8];
  UNROLL for (int i = 0; i < 8; i++) inputs[i] = share.x[output_row(matmul, share, min(i, share.count - 1)) / matmul.top_k];
  float sums[8] = {};
  _Pragma("unroll 4") for (int column = lane_index(); column < matmul.matrix.columns; column += 32) {
    float weight = weight_at(matmul.matrix, share.first_row + row, column);
    UNROLL for (int i = 0; i < 8; i++) {
      if (i < share.count) sums[i] += weight * widen(inputs[i][column]);
    }
  }
  UNROLL for (int i = 0; i < 8; i++) {
    float sum = across_lanes(sums[i], Sum());
    if (i < share.count && lane_index() == 0) share.out[i64(output_row(matmul, share, i)) * matmul.out_stride + row] = sum;
  }
}

#if BITS
INLINE u64 octet_levels(const Matrix& matrix, i64 octet) {
  if (BITS == 4) return matrix.words[octet];
  if (BITS == 8) return matrix.words[2 * octet] | u64(matrix.words[2 * octet + 1]) << 32;
  u64 levels = 0;
  UNROLL for (int i = 0; i < BITS; i++) levels |= u64(reinterpret_cast<const u8*>(matrix.words)[octet * BITS + i]) << 8 * i;
  return levels;
}

// Expands `count` runs of 8 weights, from run `first`. A thread takes four, to keep enough loads in flight.
KERNEL(256) dequantize(Matrix matrix, i64 first, int count, Real* out) {
  struct alignas(16) Octet {
    Real weights[8];
  };
  u64 levels[4];
  float scales[4], biases[4];
  UNROLL for (int i = 0; i < 4; i++) {
    u64 octet = first + min(int(blockIdx.x * 1024 + i * 256 + threadIdx.x), count - 1);
    levels[i] = octet_levels(matrix, octet);
    Affine affine;
    affine.load(matrix.scales, matrix.biases, octet / (GROUP / 8));
    scales[i] = affine.scale() * row_scale(matrix, octet / (matrix.columns / 8));
    biases[i] = affine.bias();
  }
  await_inputs();
  UNROLL for (int i = 0; i < 4; i++) {
    float weights[8];
    UNROLL for (int j = 0; j < 8; j++) {
      u32 level = u32(levels[i] >> j * BITS) & LEVEL_MASK;
      // An integer is written into a mantissa, as the conversion instruction is slow.
      float value = FLOAT_LEVELS ? float_level(level) : __uint_as_float(level | 0x4b000000) - 8388608.0f;
      weights[j] = value * scales[i] + biases[i];
    }
    Octet octet;
#if DTYPE == F32
    UNROLL for (int j = 0; j < 8; j++) octet.weights[j] = weights[j];
#else
    UNROLL for (int j = 0; j < 4; j++) reinterpret_cast<u32*>(&octet)[j] = pair_of(weights[2 * j], weights[2 * j + 1]);
#endif
    int at = blockIdx.x * 1024 + i * 256 + threadIdx.x;
    if (at < count) reinterpret_cast<Octet*>(out)[at] = octet;
  }
}
#endif
