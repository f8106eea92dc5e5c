// What turns a matmul's raw results into an op's output.
#include "epilogue.cuh"

// A thread takes EACH columns, so that it has several loads in flight.
template <int EACH, typename Matmul>
INLINE void finish(const Epilogue& epilogue, Matmul matmul) {
  await_inputs();
  int first = blockIdx.y * 256 * EACH + threadIdx.x;
  float y[EACH], up[EACH] = {};
  Real residuals[EACH];
  UNROLL for (int i = 0; i < EACH; i++) {
    int column = min(first + i * 256, epilogue.width - 1);
    residuals[i] = epilogue.residual_at(blockIdx.x, column);
    y[i] = matmul(column);
  }
  if (epilogue.gated) {
    UNROLL for (int i = 0; i < EACH; i++) up[i] = matmul(epilogue.width + min(first + i * 256, epilogue.width - 1));
  }
  UNROLL for (int i = 0; i < EACH; i++) {
    if (first + i * 256 < epilogue.width) epilogue.store(blockIdx.x, first + i * 256, y[i], up[i], residuals[i]);
  }
}

KERNEL(256) finish_rounded(Rows matmul_out, Epilogue epilogue) {
  finish<8>(epilogue, [&](int column) { return widen(matmul_out[blockIdx.x][column]); });
}

// From f32 [splits, tokens, stride].
KERNEL(256) finish_splits(const float* matmul_out, int stride, int splits, Epilogue epilogue) {
  finish<2>(epilogue, [&](int column) {
    float sum = 0;
    _Pragma("unroll 8") for (int split = 0; split < splits; split++) {
      sum += matmul_out[(i64(split) * gridDim.x + blockIdx.x) * stride + column];
    }
    return sum;
  });
}

// From f32 [tokens, top_k, width].
KERNEL(256) mix_experts(const float* matmul_out, const float* weights, int top_k, Epilogue epilogue) {
  finish<1>(epilogue, [&](int column) {
    float sum = 0;
    _Pragma("unroll 8") for (int i = 0; i < top_k; i++) {
      i64 assignment = i64(blockIdx.x) * top_k + i;
      sum += weights[assignment] * matmul_out[assignment * epilogue.width + column];
    }
    return sum;
  });
}

// The same where the width is a multiple of four, for tokens enough that bandwidth is the limit.
KERNEL(256) mix_many_tokens(const float* matmul_out, const float* weights, int top_k, Epilogue epilogue) {
  await_inputs();
  int column = 4 * (blockIdx.y * 256 + threadIdx.x);
  if (column >= epilogue.width) return;
  Real residuals[4];
  UNROLL for (int j = 0; j < 4; j++) residuals[j] = epilogue.residual_at(blockIdx.x, column + j);
  float sums[4] = {};
  _Pragma("unroll 8") for (int i = 0; i < top_k; i++) {
    i64 assignment = i64(blockIdx.x) * top_k + i;
    float4 four = *reinterpret_cast<const float4*>(matmul_out + assignment * epilogue.width + column);
    float values[4] = {four.x, four.y, four.z, four.w};
    UNROLL for (int j = 0; j < 4; j++) sums[j] += weights[assignment] * values[j];
  }
  UNROLL for (int j = 0; j < 4; j++) epilogue.store(blockIdx.x, column + j, sums[j], 0, residuals[j]);
}

// Each head of the output is its `rows` results, then the end of that head of the input.
KERNEL(256) finish_heads(const float* matmul_out, Rows x, int rows, int x_head, int out_head, Epilogue epilogue) {
  finish<2>(epilogue, [&](int column) {
    int head = column / out_head, place = column % out_head;
    if (place < rows) return matmul_out[i64(blockIdx.x) * epilogue.width + column];
    return widen(x[blockIdx.x][(head + 1) * x_head - out_head + place]);
  });
}
