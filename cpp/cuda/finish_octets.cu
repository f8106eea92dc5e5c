// `finish_rounded` for aligned rows of 16 bits, at the speed of memory: a thread takes eight columns, and the epilogue's
// ACTIVATION and whether it is GATED or BIASED are compiled in.
//
// With SCALED the matmul was of FP8 levels, and each result still lacks the scales of its token and of its row.
#include "epilogue.cuh"

// So that a thread has several loads in flight.
constexpr int TOKENS = 2;

KERNEL(128) finish_octets(Rows matmul_out, int tokens, const float* token_scales, const float* row_scales, Epilogue epilogue) {
  epilogue.activation = Activation(ACTIVATION);
  epilogue.gated = GATED;
  if (!BIASED) epilogue.bias = nullptr, epilogue.gate = nullptr;
  int column = 8 * (blockIdx.y * 128 + threadIdx.x);
  if (column >= epilogue.width) return await_inputs();
  float scales[1 + GATED][8];
  UNROLL for (int i = 0; i < 8 * (1 + GATED); i += 4) {
    auto source = reinterpret_cast<const float4*>(row_scales + i / 8 * epilogue.width + column + i % 8);
    float4 four = SCALED ? *source : float4{1, 1, 1, 1};
    float* target = scales[i / 8] + i % 8;
    target[0] = four.x, target[1] = four.y, target[2] = four.z, target[3] = four.w;
  }
  await_inputs();

  auto octet = [&](Rows rows, int token, int first) { return *reinterpret_cast<const uint4*>(rows[token] + first + column); };
  uint4 loaded[TOKENS][3];
  float factors[TOKENS];
  UNROLL for (int i = 0; i < TOKENS; i++) {
    int token = min(int(blockIdx.x) * TOKENS + i, tokens - 1);
    loaded[i][0] = octet(matmul_out, token, 0);
    loaded[i][1] = GATED ? octet(matmul_out, token, epilogue.width) : uint4{};
    loaded[i][2] = epilogue.residual.data ? octet(epilogue.residual, token, 0) : uint4{};
    factors[i] = SCALED ? token_scales[token] : 1;
  }
  UNROLL for (int i = 0; i < TOKENS; i++) {
    int token = blockIdx.x * TOKENS + i;
    if (token >= tokens) break;
    float y[8], up[8], residuals[8];
    widen_octet(y, loaded[i][0]);
    widen_octet(up, loaded[i][1]);
    widen_octet(residuals, loaded[i][2]);
    UNROLL for (int j = 0; j < 8; j++) {
      y[j] = epilogue.apply(token, column + j, y[j] * factors[i] * scales[0][j], up[j] * factors[i] * scales[GATED][j], residuals[j]);
    }
    *reinterpret_cast<uint4*>(static_cast<Real*>(epilogue.out) + i64(token) * epilogue.width + column) = narrow_octet(y);
  }
}
