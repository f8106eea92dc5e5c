// What follows a matmul: residual + scale * sigmoid(gate) * activate(matmul + bias).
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

  // Separate from `store`, and not widened, so that a kernel can start the load early without waiting for it.
  INLINE Real residual_at(int token, int column) const { return residual.data ? residual[token][column] : Real{}; }

  // `up` is the result `width` columns on, which only a gated activation uses.
  INLINE void store(int token, int column, float y, float up, Real residual_value) const {
    if (bias) y += widen(bias[column]);
    if (activation == SILU) y = silu(y);
    if (activation == GELU) y *= 0.5f + 0.5f * erff(y * 0.70710678f);
    if (activation == GELU_TANH) y *= sigmoid(1.59576912f * (y + 0.044715f * y * y * y));
    if (gated) y *= bias ? up + widen(bias[width + column]) : up;
    if (gate) y *= sigmoid(gate[i64(token) * gate_stride]);
    y = y * scale + widen(residual_value);
    i64 at = i64(token) * width + column;
    if (f32_output) {
      static_cast<float*>(out)[at] = y;
    } else {
      static_cast<Real*>(out)[at] = narrow(y);
    }
  }
};
