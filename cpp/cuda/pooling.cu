// Reduces each run of rows to one, as `Ops::pool` describes.
#include "common.cuh"

// Block x takes rows from `bounds[x]` to the next bound. Without `weights` it finds the largest of each column.
KERNEL(128) pool_runs(Rows x, int width, const u32* bounds, const float* weights, float* out) {
  await_inputs();
  int column = blockIdx.y * 128 + threadIdx.x;
  if (column >= width) return;
  float pooled = weights ? 0 : widen(x[bounds[blockIdx.x]][column]);
  _Pragma("unroll 8") for (u32 row = bounds[blockIdx.x]; row < bounds[blockIdx.x + 1]; row++) {
    float value = widen(x[row][column]);
    pooled = weights ? pooled + weights[row] * value : fmaxf(pooled, value);
  }
  out[i64(blockIdx.x) * width + column] = pooled;
}
