// The sums that a warp of `fused_linear` keeps, over its own steps of the block's rows.
//
// With SCALES_SUMS the matrix instruction takes bare levels. Its eight columns are then shared by the groups of a step:
// each has the inputs of its own group and zeros for the others, which leaves room for fewer tokens.
#pragma once
#include "fused_streams.cuh"
#include "unpack.cuh"

// The lanes of a quad whose chunks may be summed together.
constexpr int GROUP_LANES = SCALES_SUMS && HAS_SCALES ? smaller(GROUP / CHUNK, 4) : 4;
// A run is the tokens of one matrix instruction.
constexpr int RUN_TOKENS = 2 * GROUP_LANES, RUNS = TOKENS / RUN_TOKENS;
constexpr bool ADDS_BIASES = SCALES_SUMS && !FLOAT_LEVELS;

// By token and row. After the rows comes the sum of the squares of the token's inputs.
using StagedSums = float[TOKENS][ROWS + 4];

struct Sums {
  float of_tiles[TILES][RUNS][4] = {};
  // Of the inputs with each other, so the squares are on the diagonal.
  float products[RUNS][4] = {};
  // These two are of the round under way.
  uint4 operands[RUNS][CHUNK_OCTETS];
  float input_sums[RUNS][4];

  // Where this lane's octets are among the inputs of a run, in bytes.
  u32 places[CHUNK_OCTETS];

  INLINE Sums() {
    UNROLL for (int i = 0; i < CHUNK_OCTETS; i++) {
      u32 token = quad_index() % RUN_TOKENS;
      places[i] = (token * STEP_OCTETS + swizzled(token, place_in_quad() * CHUNK_OCTETS + i)) * sizeof(uint4);
      // As for the addresses of `Streams`.
      asm volatile("" : "+r"(places[i]));
    }
  }

  // The norm's divisor is common to a token's whole sum, so it is applied at the end and nothing waits for it.
  INLINE void start_round(const StagedInputs& inputs, const uint4* norm) {
    bool gives_inputs = quad_index() / RUN_TOKENS == place_in_quad() / GROUP_LANES;
    UNROLL for (int run = 0; run < RUNS; run++) {
      UNROLL for (float& sum : input_sums[run]) sum = 0;
      UNROLL for (int i = 0; i < CHUNK_OCTETS; i++) {
        uint4 x = *reinterpret_cast<const uint4*>(reinterpret_cast<const u8*>(inputs[run * RUN_TOKENS]) + places[i]);
        if (NORMED) {
          multiply_octets(products[run], x, x, x);
          uint4 w = norm[place_in_quad() * CHUNK_OCTETS + i];
          x = {pair_fma(x.x, w.x, 0), pair_fma(x.y, w.y, 0), pair_fma(x.z, w.z, 0), pair_fma(x.w, w.w, 0)};
        }
        if (SCALES_SUMS && !gives_inputs) x = {};
        uint4 ones = {both(1), both(1), both(1), both(1)};
        if (ADDS_BIASES) multiply_octets(input_sums[run], ones, ones, x);
        operands[run][i] = SCALES_SUMS ? amplify(arrange(x)) : arrange(x);
      }
      UNROLL for (float& sum : input_sums[run]) sum *= PRODUCT_UNIT;
    }
  }

  // A lane has a chunk of each of two rows.
  template <typename Affines>
  INLINE void add(int tile, const Chunk (&chunks)[2], const Affines (&affines)[2]) {
    float group_sums[RUNS][4] = {};
    UNROLL for (int octet = 0; octet < CHUNK_OCTETS; octet++) {
      auto weights = [&](int half) { return SCALES_SUMS ? level_octet(chunks[half], octet) : unpack(chunks[half], octet, affines[half]); };
      uint4 upper = weights(0), lower = weights(1);
      UNROLL for (int run = 0; run < RUNS; run++) {
        multiply_octets(SCALES_SUMS ? group_sums[run] : of_tiles[tile][run], upper, lower, operands[run][octet]);
      }
    }
    UNROLL for (int at = 0; at < 4 * RUNS && SCALES_SUMS; at++) {
      int run = at / 4, i = at % 4;
      float2 factors = scale_and_bias(affines[i / 2]);
      of_tiles[tile][run][i] += factors.x * group_sums[run][i];
      if (ADDS_BIASES) of_tiles[tile][run][i] += factors.y * input_sums[run][i % 2];
    }
  }

  INLINE void stage(StagedSums& staged) const {
    UNROLL for (int run = 0; run < RUNS; run++) {
      UNROLL for (int i = 0; i < 4 * TILES; i++) {
        float sum = of_tiles[i / 4][run][i % 4];
        UNROLL for (int lanes = GROUP_LANES; lanes < 4; lanes *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
        staged[run * RUN_TOKENS + place_in_quad() % GROUP_LANES * 2 + i % 2][i / 2 * 8 + quad_index()] = sum;
      }
      if (NORMED && place_in_quad() == quad_index() / 2 && quad_index() < RUN_TOKENS) {
        staged[run * RUN_TOKENS + quad_index()][ROWS] = quad_index() % 2 ? products[run][1] : products[run][0];
      }
    }
  }

  // What the total of a row's sums must be multiplied by.
  static INLINE float scale(const Matrix& matrix, i64 row) {
    return SCALES_SUMS ? row_scale(matrix, row) / PRODUCT_UNIT : sum_scale(matrix, row);
  }
};
