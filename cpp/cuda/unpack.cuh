// Turns a chunk's levels into weights in the model's precision, in registers. Each weight is rounded once, so a scale
// that is finer than that precision is never rounded by itself.
#pragma once
#include "levels.cuh"

// Whether the bare levels of `level_pair` are scaled, which takes one instruction for a pair.
#define FROM_BARE_LEVELS (FLOAT_LEVELS || FORMAT == AFFINE && DTYPE == BF16 && (BITS == 4 || BITS == 8))

// Those have bf16's lowest exponents, and the scale that undoes that could overflow. So their weights stay too small by
// this much.
constexpr float SHORTFALL = FROM_BARE_LEVELS && DTYPE == BF16 ? 0x1p32f : 1;

// What a row's sums must be multiplied by, in f32.
INLINE float sum_scale(Matrix matrix, i64 row) { return SHORTFALL * row_scale(matrix, row); }

// Two levels times a scale, plus a bias. Written like this, choosing the halves of `affine` takes no instruction.
INLINE u32 scale_pair(u32 levels, u32 affine) {
  u32 weights;
  asm("{.reg .b16 s, b; .reg .b32 ss, bb; mov.b32 {s, b}, %2; mov.b32 ss, {s, s}; mov.b32 bb, {b, b};"
      "fma.rn." REAL "x2 %0, %1, ss, bb;}" : "=r"(weights) : "r"(levels), "r"(affine));
  return weights;
}

// Eight of a chunk's weights, as four pairs in the order of `arrange`. `affine` is the pair of scale and bias.
INLINE uint4 unpack(const Chunk& chunk, int octet, u32 affine) {
  u32 pairs[4];
  UNROLL for (int i = 0; i < 4; i++) {
#if BITS == 0
    pairs[i] = chunk.words[i];
#elif FROM_BARE_LEVELS
    // The upper halves of two powers of two in f32 are a pair of them in bf16.
    float gain = 1 / (SHORTFALL * LEVEL_UNIT * (i % 2 ? ODD_PAIR_GAIN : 1));
    u32 gained = pair_fma(affine, __float_as_uint(gain) >> 16 | __float_as_uint(1 / SHORTFALL), 0);
    pairs[i] = scale_pair(level_pair(chunk, octet, i), gained);
#elif BITS == 4
    // In an f16 whose last mantissa bit is worth one, OR-ing a level into the mantissa adds it, with no conversion.
    constexpr u32 BASE = 0x64006400, ONE = 0x3c003c00;
    u32 raised;
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(raised) : "r"(chunk.words[octet] >> 4 * i), "r"(BASE));
    u32 levels = pair_fma(raised, ONE, BASE | 0x80008000);
    pairs[i] = scale_pair(levels, affine);
#elif BITS == 8
    // The same trick in f32, with the byte in the mantissa of 32768.
    float scale = first_of(affine), offset = second_of(affine) - 32768 * scale;
    auto weight = [&](int byte) {
      return __uint_as_float(__byte_perm(chunk.words[2 * octet + i / 2], 0x47000000, 0x7404 | byte << 4)) * scale +
             offset;
    };
    pairs[i] = pair_of(weight(i % 2 * 2), weight(i % 2 * 2 + 1));
#else
    float weights[2];
    UNROLL for (int half = 0; half < 2; half++) {
      int bit = (octet * 8 + 2 * i + half) * BITS;
      u32 level = __funnelshift_r(chunk.words[bit / 32], chunk.words[(bit + BITS - 1) / 32], bit % 32) & LEVEL_MASK;
      // The same trick in f32, as the conversion instruction is slow.
      weights[half] = (__uint_as_float(level | 0x4b000000) - 8388608.0f) * first_of(affine) + second_of(affine);
    }
    pairs[i] = pair_of(weights[0], weights[1]);
#endif
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// Pair `i` of an octet.
#if E4M3_LEVELS
INLINE u32 unpack_pair(const Chunk& chunk, int octet, int i, const Affine& affine) {
  u32 levels = level_pair(chunk, octet, i);
  float scale = affine.scale() * (DTYPE == BF16 ? 0x1p120f / SHORTFALL : 0x1p8f);
  // An f32 scale is the sum of its rounding and a remainder.
  u32 remainders = HAS_SCALES ? pair_fma(levels, both(scale - first_of(both(scale))), 0) : 0;
  return pair_fma(levels, both(scale), remainders);
}
#elif E2M1_LEVELS
// A level times its scale has at most six significant bits, so nothing is rounded.
INLINE u32 unpack_pair(const Chunk& chunk, int octet, int i, const Affine& affine) {
  u32 levels = level_pair(chunk, octet, i);
  if (DTYPE == BF16) return pair_fma(levels, both(affine.scale() * (0x1p126f / SHORTFALL)), 0);
  return pair_fma(pair_fma(levels, both(0x1p14f), 0), both(affine.scale()), 0);
}
#else
constexpr int RAISED_BITS = BITS == 4 ? 7 : BITS;

// A level plus 2^RAISED_BITS. It is written at the top of the mantissa, so that taking that off again rounds little.
INLINE float raised_level(const Chunk& chunk, int octet, int place) {
  constexpr u32 BASE = (127 + RAISED_BITS) << 23;
  if (BITS == 4) {
    u32 bytes = chunk.words[octet] >> place % 2 * 4 & 0x0f0f0f0f;
    return __uint_as_float(__byte_perm(bytes, BASE, 0x7044 | place / 2 << 8));
  }
  int bit = (octet * 8 + place) * BITS, shift = bit % 32 - (23 - BITS);
  u32 low = chunk.words[bit / 32], high = chunk.words[(bit + BITS - 1) / 32];
  u32 moved = shift < 0 ? low << -shift : __funnelshift_r(low, high, shift), raised;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(raised) : "r"(moved), "n"(LEVEL_MASK << 23 - BITS), "r"(BASE));
  return __uint_as_float(raised);
}

INLINE u32 unpack_pair(const Chunk& chunk, int octet, int i, const Affine& affine) {
  float offset = affine.bias() - (1 << RAISED_BITS) * affine.scale();
  auto weight = [&](int place) { return raised_level(chunk, octet, place) * affine.scale() + offset; };
  return BITS == 4 ? pair_of(weight(i), weight(i + 4)) : pair_of(weight(2 * i), weight(2 * i + 1));
}
#endif

// The same eight weights in any format, but for `sum_scale`.
INLINE uint4 unpack(const Chunk& chunk, int octet, const ChunkAffines& affines) {
  const Affine& affine = affines.of_octet(octet);
#if FORMAT == AFFINE
  return unpack(chunk, octet, BITS ? affine.stored_scale.bits | u32(affine.stored_bias.bits) << 16 : 0);
#else
  // Here a pair holds the scale and the bias exactly, and takes fewer instructions.
  if (FORMAT == SYMMETRIC && DTYPE == F16 && BITS % 4 == 0) {
    return unpack(chunk, octet, pair_of(affine.scale(), affine.bias()));
  }
  auto pair = [&](int i) { return unpack_pair(chunk, octet, i, affine); };
  return {pair(0), pair(1), pair(2), pair(3)};
#endif
}
