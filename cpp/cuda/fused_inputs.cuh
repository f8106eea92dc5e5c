// The inputs of a block of `fused_linear`, in shared memory as the matrix instruction takes them.
#pragma once
#include "fused_rows.cuh"
#include "levels.cuh"

constexpr int ROUNDS = ceil_div(COLUMNS, STEP * WARPS);
// Past the last column the inputs are zeros, and the last chunk of weights is read again.
constexpr int OCTETS = ROUNDS * WARPS * STEP / 8;
constexpr int THREAD_OCTETS = ceil_div(OCTETS, THREADS);
// The pitch spreads a warp's reads over the banks.
constexpr int INPUT_PITCH = round_up(OCTETS, 8) + 4;
// The lanes of a quad whose chunks may be summed together.
constexpr int GROUP_LANES = SCALES_SUMS && HAS_SCALES ? smaller(GROUP / CHUNK, 4) : 4;
constexpr int MOST_TOKENS = 2 * GROUP_LANES;
constexpr bool ADDS_BIASES = SCALES_SUMS && !FLOAT_LEVELS;

struct Inputs {
  uint4* octets;
  // Of each group of a step, by token.
  float (*sums)[MOST_TOKENS];
  float (*squares)[WARPS];

  template <typename Visit>
  static INLINE void each_octet(Visit visit) {
    UNROLL for (int i = 0; i < THREAD_OCTETS; i++) visit(i, i * THREADS + int(threadIdx.x));
  }

  INLINE uint4& at(int token, int octet) const { return octets[token * INPUT_PITCH + staged_position(octet)]; }

  INLINE void start_copies(Rows x, int tokens) const {
    _Pragma("unroll 1") for (int token = 0; token < tokens; token++) {
      each_octet([&](int, int octet) {
        const Real* source = x[token] + 8 * min(octet, COLUMNS / 8 - 1);
        if (OCTETS % THREADS == 0 || octet < OCTETS) start_partial_copy<16>(&at(token, octet), source, octet < COLUMNS / 8 ? 16 : 0);
      });
    }
  }

  // Each thread takes the octets that it copied. The norm's divisor is common to a token's whole sum, so it is applied
  // at the end and nothing waits for it.
  INLINE void prepare(int token, const uint4 (&norm_weights)[THREAD_OCTETS]) const {
    float products[4] = {};
    each_octet([&](int i, int octet) {
      bool exists = OCTETS % THREADS == 0 || octet < OCTETS;
      uint4 x = exists ? at(token, octet) : uint4{}, w = norm_weights[i];
      if (NORMED) {
        multiply_octets(products, x, x, x);
        x = {pair_fma(x.x, w.x, 0), pair_fma(x.y, w.y, 0), pair_fma(x.z, w.z, 0), pair_fma(x.w, w.w, 0)};
      }
      if (ADDS_BIASES) {
        // A quad has a chunk.
        float halves[4] = {};
        mma(halves, x, both(1), both(1));
        float sum = halves[0] + halves[2];
        UNROLL for (int lanes = 4; lanes < 4 * GROUP_LANES; lanes *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
        if (exists) sums[octet / (4 * GROUP_LANES)][token] = sum * PRODUCT_UNIT;
      }
      if (exists) at(token, octet) = SCALES_SUMS ? amplify(arrange(x)) : arrange(x);
    });
    if (!NORMED) return;
    // The squares are on the diagonal.
    float own = place_in_quad() != quad_index() / 2 ? 0 : quad_index() % 2 ? products[1] : products[0];
    squares[token][warp_index()] = across_lanes(own, Sum());
  }

  INLINE float norm_factor(int token, float eps) const {
    float sum = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) sum += squares[token][warp];
    return rsqrtf(sum / COLUMNS + eps);
  }

  // The blocks share the work.
  INLINE void store_normed(Rows x, int tokens, const Real* norm, float eps, Real* normed) const {
    for (u32 at = blockIdx.x * THREADS + threadIdx.x; at < tokens * (COLUMNS / 8); at += gridDim.x * THREADS) {
      u32 token = at / (COLUMNS / 8), octet = at % (COLUMNS / 8);
      float values[8], weights[8], factor = norm_factor(token, eps);
      widen_octet(values, reinterpret_cast<const uint4*>(x[token])[octet]);
      widen_octet(weights, reinterpret_cast<const uint4*>(norm)[octet]);
      UNROLL for (int i = 0; i < 8; i++) values[i] *= factor * weights[i];
      reinterpret_cast<uint4*>(normed)[at] = narrow_octet(values);
    }
  }
};
