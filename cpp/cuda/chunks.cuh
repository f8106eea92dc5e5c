// Turns stored weights into operands of the matrix instruction, in registers.
//
// Weights are its 16-row operand and tokens its 8-column one. A lane loads a chunk of consecutive weights from each of
// two rows, and a quad's four chunks make a step along those rows. A sum does not care about the order of its terms,
// so the weights stay in the lane that loaded them, and the inputs are laid out to match.
#pragma once
#include "matrix.cuh"
#include "tensor_cores.cuh"

constexpr int CHUNK = BITS ? 32 : 8;
constexpr int CHUNK_WORDS = BITS ? BITS : 4;
constexpr int CHUNK_OCTETS = CHUNK / 8;
constexpr int STEP = 4 * CHUNK;

struct Chunk {
  u32 words[CHUNK_WORDS];
};

INLINE const u32* row_words(const Matrix& matrix, i64 row) {
  return matrix.words + row * (matrix.columns / CHUNK * CHUNK_WORDS);
}

// Volatile, so that the load is issued where it is written, long before its use.
INLINE Chunk load_chunk(const u32* row, int index) {
  Chunk chunk;
  const u32* source = row + index * CHUNK_WORDS;
  u32* words = chunk.words;
  if constexpr (CHUNK_WORDS == 4) {
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(source));
  } else if constexpr (CHUNK_WORDS == 8) {
    UNROLL for (int i = 0; i < CHUNK_WORDS; i += 4) {
      asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                   : "l"(source + i));
    }
  } else {
    UNROLL for (int i = 0; i < CHUNK_WORDS; i++) {
      asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(words[i]) : "l"(source + i));
    }
  }
  return chunk;
}

INLINE u32 pair_fma(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn." REAL "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Eight of a chunk's weights, as four pairs in the order of `arrange`. `affine` is the pair of scale and bias.
INLINE uint4 unpack(const Chunk& chunk, int octet, u32 affine) {
  u32 pairs[4];
  UNROLL for (int i = 0; i < 4; i++) {
#if BITS == 0
    pairs[i] = chunk.words[i];
#elif BITS == 4
    // In a float whose last mantissa bit is worth one, OR-ing a level into the mantissa adds it, with no conversion.
    constexpr u32 BASE = DTYPE == BF16 ? 0x43004300 : 0x64006400, ONE = DTYPE == BF16 ? 0x3f803f80 : 0x3c003c00;
    u32 raised;
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(raised) : "r"(chunk.words[octet] >> 4 * i), "r"(BASE));
    u32 levels = pair_fma(raised, ONE, BASE | 0x80008000);
    pairs[i] = pair_fma(levels, __byte_perm(affine, 0, 0x1010), __byte_perm(affine, 0, 0x3232));
#elif BITS == 8
    // The same trick in f32, with the byte in the mantissa of 32768.
    float scale = first_of(affine), offset = second_of(affine) - 32768 * scale;
    auto weight = [&](int byte) { return __uint_as_float(__byte_perm(chunk.words[2 * octet + i / 2], 0x47000000, 0x7404 | byte << 4)) * scale + offset; };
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

// Four-bit weights come out paired with the one four columns on, so eight inputs must be paired likewise.
INLINE uint4 arrange(uint4 x) {
  if (BITS != 4) return x;
  return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632), __byte_perm(x.y, x.w, 0x5410),
          __byte_perm(x.y, x.w, 0x7632)};
}

// Where an octet of inputs goes in shared memory, so that the lanes of a quad read neighbours.
INLINE int staged_position(int octet) { return BITS ? (octet & ~15) + octet % 4 * 4 + octet / 4 % 4 : octet; }

INLINE void multiply_octets(float (&sums)[4], uint4 upper_row, uint4 lower_row, uint4 x) {
  mma(sums, {upper_row.x, lower_row.x, upper_row.y, lower_row.y}, x.x, x.y);
  mma(sums, {upper_row.z, lower_row.z, upper_row.w, lower_row.w}, x.z, x.w);
}

// Inputs times the weights of an RMS norm. The sum of their squares gives its divisor later.
INLINE u32 weigh(u32 x, u32 weights, float& squares) {
  squares += first_of(x) * first_of(x) + second_of(x) * second_of(x);
  return pair_fma(x, weights, 0);
}
INLINE uint4 weigh(uint4 x, uint4 w, float& squares) {
  return {weigh(x.x, w.x, squares), weigh(x.y, w.y, squares), weigh(x.z, w.z, squares), weigh(x.w, w.w, squares)};
}
