// residual + silu(gate_after) * norm(x * silu(gate_before)), all times `scale` if SCALED. A block of THREADS holds one
// SPAN of one token, which it reads RUN numbers at a time.
#include "norm.cuh"

constexpr int EACH = ceil_div(SPAN / RUN, THREADS) * RUN;

struct alignas(RUN * sizeof(Real)) Run {
  Real of[RUN];
};

KERNEL(THREADS)
norm_spans(Rows x, Norm norm, Rows gate_before, Rows gate_after, Rows residual, Rows out, float scale) {
  int token = blockIdx.x, first = blockIdx.y * SPAN;
  auto run_of = [](int i) { return i / RUN * THREADS + threadIdx.x; };
  auto inside = [&](int i) { return SPAN % (RUN * THREADS) == 0 || run_of(i) < SPAN / RUN; };
  auto load = [&](float (&values)[EACH], const Real* source) {
    UNROLL for (int i = 0; i < EACH; i += RUN) {
      Run run = inside(i) ? reinterpret_cast<const Run*>(source)[run_of(i)] : Run{};
      UNROLL for (int j = 0; j < RUN; j++) values[i + j] = widen(run.of[j]);
    }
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
  UNROLL for (int i = 0; i < EACH; i += RUN) {
    Run run;
    UNROLL for (int j = 0; j < RUN; j++) run.of[j] = narrow(SCALED ? values[i + j] * scale : values[i + j]);
    if (inside(i)) reinterpret_cast<Run*>(out[token] + first)[run_of(i)] = run;
  }
}
