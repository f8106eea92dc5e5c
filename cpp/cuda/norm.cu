// residual + silu(gate_after) * norm(x * silu(gate_before)), all times `scale` if SCALED. A block of THREADS holds one
// SPAN of one token.
#include "norm.cuh"

constexpr int EACH = ceil_div(SPAN, THREADS);

KERNEL(THREADS)
norm_spans(Rows x, Norm norm, Rows gate_before, Rows gate_after, Rows residual, Rows out, float scale) {
  int token = blockIdx.x, first = blockIdx.y * SPAN;
  auto inside = [](int i) { return SPAN % THREADS == 0 || i * THREADS + threadIdx.x < SPAN; };
  auto load = [&](float (&values)[EACH], const Real* source) {
    UNROLL for (int i = 0; i < EACH; i++) values[i] = inside(i) ? widen(source[i * THREADS + threadIdx.x]) : 0;
  };
  float weights[EACH], values[EACH], others[EACH];
  load(weights, norm.weight + blockIdx.y * norm.weight_stride);
  await_inputs();

  load(values, x[token] + first);
  if (gate_before.data) {
    load(others, gate_before[token] + first);
    UNROLL for (int i = 0; i < EACH; i++) values[i] *= silu(others[i]);
  }
  if (gate_after.data) load(others, gate_after[token] + first);
  if (norm.centered) {
    float sum = 0;
    UNROLL for (int i = 0; i < EACH; i++) sum += values[i];
    float mean = across_block(sum, 0.0f, Sum()) / SPAN;
    UNROLL for (int i = 0; i < EACH; i++) values[i] -= inside(i) ? mean : 0;
  }
  float squares = 0;
  UNROLL for (int i = 0; i < EACH; i++) squares += values[i] * values[i];
  float factor = rsqrtf(across_block(squares, 0.0f, Sum()) / SPAN + norm.eps);
  UNROLL for (int i = 0; i < EACH; i++) values[i] *= factor * weights[i];

  if (norm.bias) {
    load(weights, norm.bias + blockIdx.y * norm.weight_stride);
    UNROLL for (int i = 0; i < EACH; i++) values[i] += weights[i];
  }
  if (gate_after.data) {
    UNROLL for (int i = 0; i < EACH; i++) values[i] *= silu(others[i]);
  }
  if (residual.data) {
    load(others, residual[token] + first);
    UNROLL for (int i = 0; i < EACH; i++) values[i] += others[i];
  }
  UNROLL for (int i = 0; i < EACH; i++) {
    if (inside(i)) out[token][first + i * THREADS + threadIdx.x] = narrow(SCALED ? values[i] * scale : values[i]);
  }
}
