// What a block of `fused_linear` takes: TILES tiles of 16 rows, from a matrix of HEIGHT by COLUMNS, and up to TOKENS tokens.
#pragma once
#include "affine_window.cuh"

constexpr int THREADS = 32 * WARPS, ADAPTER_THREADS = 32 * ADAPTER_WARPS;
constexpr int ROWS = 16 * TILES;
// A gated tile is 8 rows of the gate over the 8 matching rows of the up projection.
constexpr int WIDTH = GATED ? HEIGHT / 2 : HEIGHT, TILE_WIDTH = GATED ? 8 : 16, BLOCK_WIDTH = TILES * TILE_WIDTH;

INLINE u32 matrix_row(u32 row) {
  u32 column = blockIdx.x * BLOCK_WIDTH + (GATED ? row / 16 * 8 + row % 8 : row);
  return (WIDTH % BLOCK_WIDTH ? min(column, WIDTH - 1) : column) + (GATED && row & 8 ? WIDTH : 0);
}

// With EXPERTS its tokens are assignments to one matrix of a stack, and each reads the inputs of its own token.
struct BlockShare {
  int tokens;
  i64 first_row;
  // In shared memory.
  const int* assignments;
  u32 top_k;

  INLINE int output_row(int token) const { return EXPERTS ? assignments[token] : token; }
  INLINE int input_row(int token) const { return EXPERTS ? assignments[token] / top_k : token; }
};

// Block y takes assignment y and the next of the same expert, unless an earlier block has room for it. So an expert is
// read once for TOKENS of them, and no kernel need sort them first. Each warp works that out for itself.
INLINE BlockShare share_of_expert(const u32* experts, int count, int top_k) {
  constexpr int BATCH = 4;
  __shared__ int assignments[WARPS][TOKENS];
  int first = blockIdx.y, earlier = 0, found = 0, *own = assignments[warp_index()];
  u32 expert = __ldcg(experts + first);
  _Pragma("unroll 1") for (int start = lane_index(); start - lane_index() < count; start += 32 * BATCH) {
    u32 loaded[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) loaded[i] = start + 32 * i < count ? __ldcg(experts + start + 32 * i) : SKIPPED_EXPERT;
    UNROLL for (int i = 0; i < BATCH; i++) {
      int at = start + 32 * i;
      u32 same = __ballot_sync(ALL_LANES, loaded[i] == expert), later = same & __ballot_sync(ALL_LANES, at >= first);
      int token = found + __popc(later & ((1u << lane_index()) - 1));
      if (later >> lane_index() & 1 && token < TOKENS) own[token] = at;
      earlier += __popc(same ^ later), found += __popc(later);
    }
  }
  __syncwarp();
  bool leads = expert != SKIPPED_EXPERT && earlier % TOKENS == 0;
  return {leads ? min(found, TOKENS) : 0, i64(expert) * HEIGHT, own, u32(top_k)};
}

// The block's scales and biases go through shared memory: in place, a warp would fetch them two bytes at a time from
// eight cache lines. `of_chunk` gives those of a lane's row `i`.
#if PAIRED
struct Affines {
  static constexpr int GROUPS = BITS ? COLUMNS / GROUP : 0;
  struct alignas(16) Staged {
    u32 pairs[ROWS][round_up(GROUPS, 8) + 4];
  };
  static constexpr int RUN = GROUPS % 8 == 0 ? 8 : GROUPS % 4 == 0 ? 4 : GROUPS % 2 == 0 ? 2 : 1;
  static constexpr int ROW_RUNS = BITS ? GROUPS / RUN : 1, COUNT = ceil_div(ROWS * ROW_RUNS, THREADS);
  struct alignas(2 * RUN) Run {
    u16 bits[RUN];
  };
  Run scales[COUNT], biases[COUNT];

  INLINE void load(const Matrix& matrix, i64 first_row, Staged&) {
    UNROLL for (int i = 0; i < COUNT && BITS; i++) {
      u32 at = min(i * THREADS + threadIdx.x, ROWS * ROW_RUNS - 1);
      i64 source = (first_row + matrix_row(at / ROW_RUNS)) * ROW_RUNS + at % ROW_RUNS;
      scales[i] = reinterpret_cast<const Run*>(matrix.scales)[source];
      biases[i] = reinterpret_cast<const Run*>(matrix.biases)[source];
    }
  }

  INLINE void stage(Staged& staged) const {
    UNROLL for (int i = 0; i < COUNT && BITS; i++) {
      u32 at = i * THREADS + threadIdx.x;
      if (at >= ROWS * ROW_RUNS) break;
      UNROLL for (int j = 0; j < RUN; j++) {
        staged.pairs[at / ROW_RUNS][at % ROW_RUNS * RUN + j] = scales[i].bits[j] | u32(biases[i].bits[j]) << 16;
      }
    }
  }

  INLINE u32 of_chunk(const Staged& staged, int i, int chunk) const {
    return BITS ? staged.pairs[8 * i + quad_index()][first_group(chunk)] : 0;
  }
};
#else
struct Affines {
  static constexpr int RECORDS = COLUMNS / RECORD_COLUMNS, LANES = THREADS < ROWS ? 1 : THREADS / ROWS;
  using Staged = AffineWindow<ROWS, RECORDS, 16>;
  u32 first_records[2 * TILES];

  INLINE void load(const Matrix& matrix, i64 first_row, Staged& staged) {
    auto first_record = [&](u32 row) { return (first_row + matrix_row(row)) * RECORDS; };
    UNROLL for (int first = 0; first < ROWS * LANES; first += THREADS) {
      u32 row = (first + threadIdx.x) / LANES;
      if (row < ROWS) staged.start_copies<LANES>(matrix, row, first_record(row), RECORDS, threadIdx.x % LANES);
    }
    UNROLL for (int i = 0; i < 2 * TILES; i++) first_records[i] = first_record(8 * i + quad_index());
  }

  INLINE void stage(Staged&) const {}

  INLINE ChunkAffines of_chunk(const Staged& staged, int i, int chunk) const {
    return staged.of_chunk(8 * i + quad_index(), first_records[i], chunk);
  }
};
#endif

INLINE float2 scale_and_bias(u32 pair) { return {first_of(pair), second_of(pair)}; }
INLINE float2 scale_and_bias(const ChunkAffines& affines) { return {affines.groups[0].scale(), affines.groups[0].bias()}; }
