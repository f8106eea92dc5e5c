// A chunk's levels as operands of the matrix instruction, unscaled. Where `unpack` must go through f32, this takes a
// third of its instructions, but the sums of each group must then be kept apart, and scaled afterwards.
//
// A level's bits are only moved to the bottom of a float, so most come out subnormal. Hopper's tensor cores keep those.
#pragma once
#include "chunks.cuh"

// What a level of one comes out as, and what the inputs are multiplied by so that the products are normal in f32.
constexpr float LEVEL_UNIT = DTYPE == F16 ? (E4M3_LEVELS ? 0x1p-8f : E2M1_LEVELS ? 0x1p-14f : 0x1p-24f)
                                          : (E4M3_LEVELS ? 0x1p-120f : E2M1_LEVELS ? 0x1p-126f : 0x1p-133f);
constexpr float INPUT_GAIN = DTYPE == F16 ? 1 : 0x1p64f;
constexpr float PRODUCT_UNIT = LEVEL_UNIT * INPUT_GAIN;
// The upper nibble of a byte is left where it is, so the odd pairs of an octet are this much larger.
constexpr float ODD_PAIR_GAIN = BITS == 4 && !FLOAT_LEVELS ? 16 : 1;

// Pair `i` of an octet, in the order of `arrange`.
INLINE u32 level_pair(const Chunk& chunk, int octet, int i) {
#if E4M3_LEVELS
  // Two bytes, each extended by its sign.
  u32 extended;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(chunk.words[2 * octet + i / 2]), "r"(i % 2 ? 0xb3a2 : 0x9180));
  return DTYPE == BF16 ? extended << 4 & 0x87f087f0 : extended << 7 & 0xbf80bf80;
#elif E2M1_LEVELS
  u32 word = chunk.words[octet];
  if (DTYPE == F16) return (word << 12 - 4 * i & 0x80008000) | (word >> 4 * i << 9 & 0x0e000e00);
  // One multiplication makes two copies of each nibble: one gives the sign, and the other the magnitude.
  u32 nibbles = word >> i / 2 * 8 & 0x000f000f << i % 2 * 4;
  return nibbles * (0x1040 >> i % 2 * 4) & 0x81c081c0;
#elif BITS == 8
  return __byte_perm(chunk.words[2 * octet + i / 2], 0, i % 2 ? 0x4342 : 0x4140);
#else
  return chunk.words[octet] >> i / 2 * 8 & 0x000f000f << i % 2 * 4;
#endif
}

INLINE uint4 level_octet(const Chunk& chunk, int octet) {
  auto pair = [&](int i) { return level_pair(chunk, octet, i); };
  return {pair(0), pair(1), pair(2), pair(3)};
}

INLINE u32 both(float x) { return pair_of(x, x); }

// Eight arranged inputs, as they must meet those levels.
INLINE uint4 amplify(uint4 x) {
  u32 even = both(INPUT_GAIN), odd = both(INPUT_GAIN / ODD_PAIR_GAIN);
  return {pair_fma(x.x, even, 0), pair_fma(x.y, odd, 0), pair_fma(x.z, even, 0), pair_fma(x.w, odd, 0)};
}
