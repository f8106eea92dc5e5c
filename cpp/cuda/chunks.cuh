// How stored weights are loaded as operands of the matrix instruction.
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

// This lane's chunk of a row, from one step of some rows that has been copied to shared memory.
INLINE Chunk staged_chunk(const void* step, int row) {
  struct alignas(CHUNK_WORDS % 4 ? 4 : 16) Aligned : Chunk {};
  return Aligned(static_cast<const Aligned*>(step)[4 * row + place_in_quad()]);
}

// The scales and biases of a chunk.
struct ChunkAffines {
  static constexpr int GROUPS = GROUP < 32 ? 32 / GROUP : 1;
  Affine groups[GROUPS];

  INLINE void load(const Record* scales, const Record* biases, i64 first_group) {
    UNROLL for (int i = 0; i < GROUPS; i++) groups[i].load(scales, biases, first_group + i);
  }

  INLINE const Affine& of_octet(int octet) const { return groups[octet * GROUPS / 4]; }
};

template <typename Index>
INLINE Index first_group(Index chunk) {
  return chunk * ChunkAffines::GROUPS / ceil_div(GROUP, 32);
}

INLINE u32 pair_fma(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn." REAL "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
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
