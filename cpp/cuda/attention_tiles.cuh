// Attention on tensor cores, by an online softmax over tiles of the cache.
//
// A block of four warps keeps STAGES tiles in shared memory, after its queries. It computes SLICE of the value's
// dimensions, since the sums of a wider head would not fit in registers.
#pragma once
#include "attention.cuh"
#include "tensor_cores.cuh"

constexpr int THREADS = 128;
constexpr int TILE_ENTRIES = 64;
constexpr int SLICES = VALUE_DIM / SLICE;
// Rows are filled with zeros to the instruction's 16 columns. Eight more spread them over the banks.
constexpr int KEY_WIDTH = round_up(KEY_DIM, 16), SLICE_WIDTH = round_up(SLICE, 16);
constexpr int KEY_PITCH = KEY_WIDTH + 8, VALUE_PITCH = LATENT ? KEY_PITCH : SLICE_WIDTH + 8;
constexpr int TILE_SIZE = TILE_ENTRIES * (KEY_PITCH + (LATENT ? 0 : VALUE_PITCH));

// Starts copying COUNT rows, of which the first `present` exist. The others become zeros.
template <int COUNT, int COLUMNS>
INLINE void stage_rows(Real* target, int pitch, const Real* source, i64 stride, int present) {
  constexpr int OCTETS = round_up(COLUMNS, 16) / 8;
  _Pragma("unroll 8") for (u32 at = threadIdx.x; at < COUNT * OCTETS; at += THREADS) {
    int row = at / OCTETS, column = at % OCTETS * 8;
    bool exists = row < present && column < COLUMNS;
    start_copy(target + row * pitch + column, exists ? source + row * stride + column : source, exists);
  }
}

// The entries from `begin` to `end` of one head, of which those before `stored` are in the cache.
struct Tiles {
  Real* buffers;
  const Real* keys;
  const Real* values;
  int slice, begin, end, stored;

  INLINE Real* keys_at(int entry) const { return buffers + (entry - begin) / TILE_ENTRIES % STAGES * TILE_SIZE; }
  INLINE Real* values_at(int entry) const { return keys_at(entry) + (LATENT ? slice * SLICE : TILE_ENTRIES * KEY_PITCH); }

  INLINE void stage(int entry) const {
    if (entry < end) {
      stage_rows<TILE_ENTRIES, KEY_DIM>(keys_at(entry), KEY_PITCH, keys + i64(entry) * KEY_DIM, KEY_DIM, stored - entry);
      const Real* source = values + i64(entry) * VALUE_DIM + slice * SLICE;
      if (!LATENT) stage_rows<TILE_ENTRIES, SLICE>(values_at(entry), VALUE_PITCH, source, VALUE_DIM, stored - entry);
    }
    close_copy_group();
  }

  INLINE void stage_first() const {
    _Pragma("unroll 1") for (int i = 0; i < STAGES; i++) stage(begin + i * TILE_ENTRIES);
  }

  template <typename Visit>
  INLINE void each(Visit visit) const {
    for (int entry = begin; entry < end; entry += TILE_ENTRIES) {
      await_copies<STAGES - 1>();
      visit(entry);
      __syncthreads();
      stage(entry + STAGES * TILE_ENTRIES);
    }
  }
};

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A warp's 16 queries. A lane has a part of two of them: its quad's, and the one 8 further on.
struct Softmax {
  float sums[SLICE_WIDTH / 8][4] = {};
  float top[2] = {-LARGEST, -LARGEST};
  // This lane's part.
  float total[2] = {};

  // Takes in COUNT entries from `entry`, as far as each query has `visible` them.
  template <int COUNT>
  INLINE void absorb(const Real* queries, const Real* keys, const Real* values, int entry, const int2 (&visible)[2], float scale) {
    int lane = lane_index();
    float scores[COUNT / 8][4] = {};
    UNROLL for (int column = 0; column < KEY_WIDTH; column += 16) {
      uint4 query = load_blocks(queries + lane % 16 * KEY_PITCH + column + lane / 16 * 8);
      UNROLL for (int n = 0; n < COUNT / 8; n += 2) {
        uint4 key = load_blocks(keys + (8 * n + lane / 16 * 8 + lane % 8) * KEY_PITCH + column + lane / 8 % 2 * 8);
        mma(scores[n], query, key.x, key.y);
        mma(scores[n + 1], query, key.z, key.w);
      }
    }

    UNROLL for (int half = 0; half < 2; half++) {
      float new_top = top[half];
      UNROLL for (int i = 0; i < COUNT / 4; i++) {
        int at = entry + i / 2 * 8 + 2 * place_in_quad() + i % 2;
        float& score = scores[i / 2][2 * half + i % 2];
        score = at >= visible[half].x && at < visible[half].y ? score * scale : -INFINITY;
        new_top = fmaxf(new_top, score);
      }
      new_top = across_lanes<4>(new_top, Max());
      float fade = power_of_two(top[half] - new_top);
      top[half] = new_top;
      total[half] *= fade;
      UNROLL for (int i = 0; i < COUNT / 4; i++) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = power_of_two(score - new_top);
        total[half] += score;
      }
      UNROLL for (int i = 0; i < SLICE_WIDTH / 4; i++) sums[i / 2][2 * half + i % 2] *= fade;
    }

    UNROLL for (int n = 0; n < COUNT / 8; n += 2) {
      uint4 weights = {pair_of(scores[n][0], scores[n][1]), pair_of(scores[n][2], scores[n][3]),
                       pair_of(scores[n + 1][0], scores[n + 1][1]), pair_of(scores[n + 1][2], scores[n + 1][3])};
      UNROLL for (int d = 0; d < SLICE_WIDTH / 8; d += 2) {
        uint4 value = load_blocks_transposed(values + (8 * n + lane % 16) * VALUE_PITCH + 8 * d + lane / 16 * 8);
        mma(sums[d], weights, value.x, value.y);
        mma(sums[d + 1], weights, value.z, value.w);
      }
    }
  }

  // Calls `visit` with each dimension of the slice that this lane holds for one of its queries, and its sum.
  template <typename Visit>
  INLINE void each_sum(int half, Visit visit) const {
    UNROLL for (int i = 0; i < SLICE / 4; i++) visit(i / 2 * 8 + 2 * place_in_quad() + i % 2, sums[i / 2][2 * half + i % 2]);
  }
};
