// What follows a matmul: residual + scale * sigmoid(gate) * activate(matmul + bias).
//
// What few models need is compiled in only for them: SQUARED_RELU and CLAMPED_SWIGLU, which take the place of
// `activation`, and EXPERT_BIASES.
#pragma once
#include "common.cuh"

enum Activation { IDENTITY, SILU, GELU, GELU_TANH };

struct Epilogue {
  const Real* bias;
  const float* gate;
  Rows residual;
  void* out;
  int gate_stride;
  // Of the output. A gated matmul is twice as wide.
  int width;
  Activation activation;
  int gated, f32_output;
  float scale;
  // With EXPERT_BIASES, `bias` has a row for each expert, and this says which expert each row of the output is from.
  const u32* experts;
  // Of CLAMPED_SWIGLU.
  float alpha, limit;

  // Unlike `fminf`, it keeps a NaN.
  INLINE float capped(float x) const { return x > limit ? limit : x; }

  // Separate from `store`, and not widened, so that a kernel can start the load early without waiting for it.
  INLINE Real residual_at(int token, int column) const { return residual.data ? residual[token][column] : Real{}; }

  // `up` is the result `width` columns on, which only a gated activation uses.
  INLINE float apply(int token, int column, float y, float up, float residual_value) const {
    const Real* biases = EXPERT_BIASES ? bias + i64(experts[token]) * (gated ? 2 * width : width) : bias;
    if (bias) y += widen(biases[column]);
    if (activation == SILU) y = silu(y);
    if (activation == GELU) y *= 0.5f + 0.5f * erff(y * 0.70710678f);
    if (activation == GELU_TANH) y *= sigmoid(1.59576912f * (y + 0.044715f * y * y * y));
    if (SQUARED_RELU) y *= fmaxf(y, 0);
    if (CLAMPED_SWIGLU) y = capped(y) * sigmoid(alpha * capped(y));
    if (gated) {
      up = bias ? up + widen(biases[width + column]) : up;
      y *= CLAMPED_SWIGLU ? 1 - capped(-capped(up)) : up;
    }
    if (gate) y *= sigmoid(gate[i64(token) * gate_stride]);
    return y * scale + residual_value;
  }

  INLINE void store(int token, int column, float y, float up, Real residual_value) const {
    if (EXPERT_BIASES && experts[token] == SKIPPED_EXPERT) return;
    y = apply(token, column, y, up, widen(residual_value));
    i64 at = i64(token) * width + column;
    if (f32_output) {
      static_cast<float*>(out)[at] = y;
    } else {
      static_cast<Real*>(out)[at] = narrow(y);
    }
  }
};
