// The indexer of sparse attention, as crates/ops/src/sparse.rs defines it. No grid depends on the sequences' lengths,
// so a step can be replayed.
//
// It has HEADS query heads of KEY_DIM dimensions, of which PAIRS pairs rotate, and groups of GROUP entries.
#include "heads.cuh"
#include "kv_cache.cuh"
#include "select.cuh"
#include "selection.cuh"
#if DTYPE != F32
#include "tensor_cores.cuh"
#endif

// A raw key, then the cosines and the sines of its token's rotation.
constexpr int ENTRY_DIM = KEY_DIM + 2 * PAIRS;
// Queries and pooled keys are filled up with zeros to these.
constexpr int PADDED_HEADS = round_up(HEADS, 16), PADDED_DIM = round_up(KEY_DIM, 32);
constexpr int WARPS = 8, TILE_GROUPS = 64;
// Spreads the pooled keys that a warp reads together over the banks.
constexpr int PITCH = DTYPE == F32 ? PADDED_DIM + 1 : PADDED_DIM | 32;

struct Indexer {
  // `inputs` has the queries and then the key. `queries` has them again after their norm and RoPE, and padded.
  Rows inputs, queries;
  Entries<ENTRY_DIM> entries;
  Norm query_norm, key_norm;
  Rope rope;
  Selection selection;
  // A row for each token of a launch, with room for `most_groups`, which is a whole number of tiles.
  float* scores;
  i64 most_groups;

  // Those up to the token's own entry.
  INLINE int whole_groups(const Sequence& sequence, int row) const {
    return min(i64(sequence.kv_len + row - sequence.row + 1) / GROUP, most_groups);
  }
};

// A block takes a token. It prepares its queries, a warp to a head, and writes its entry.
KERNEL(32 * WARPS) prepare_index(const __grid_constant__ Indexer indexer, Step step) {
  __shared__ float2 rotations[KEY_DIM / 2];
  __shared__ float heads[WARPS][KEY_DIM];
  int row = blockIdx.x;
  const Token& token = step.tokens[row];
  Sequence sequence = step.sequences[token.sequence];
  find_rotations(rotations, indexer.rope, token);
  __syncthreads();
  await_inputs();
  if (sequence.count == 0) return;

  float* values = heads[warp_index()];
  for (int head = warp_index(); head < PADDED_HEADS; head += WARPS) {
    if (head < HEADS) {
      each_dimension<KEY_DIM>(KEY_DIM, [&](int i) { values[i] = widen(indexer.inputs[row][head * KEY_DIM + i]); });
      normalize_head(values, indexer.query_norm, 0);
      rotate_head(values, indexer.rope, [&](int pair) { return rotations[pair]; });
    }
    Real* target = indexer.queries[row] + head * PADDED_DIM;
    each_dimension<PADDED_DIM>(PADDED_DIM, [&](int i) {
      target[i] = narrow(head < HEADS && i < KEY_DIM ? values[i] : 0);
    });
  }
  if (warp_index() < WARPS - 1) return;
  const Real* key = indexer.inputs[row] + HEADS * KEY_DIM;
  indexer.entries.store(pool_row(sequence.full, sequence.kv_len + row - sequence.row), 0, [&](int i) {
    if (i < KEY_DIM) return widen(key[i]);
    return i < KEY_DIM + PAIRS ? rotations[i - KEY_DIM].x : rotations[i - KEY_DIM - PAIRS].y;
  });
}

// A warp works out a group's key in `values`: the mean of its entries' keys, normed, and rotated as the first was.
INLINE void pool_group(float* values, const Indexer& indexer, const u32* table, int group) {
  i64 rows[GROUP];
  UNROLL for (int i = 0; i < GROUP; i++) rows[i] = pool_row(table, group * GROUP + i);
  each_dimension<KEY_DIM>(KEY_DIM, [&](int i) {
    float sum = 0;
    UNROLL for (i64 row : rows) sum += indexer.entries.at(row, i);
    values[i] = sum / GROUP;
  });
  normalize_head(values, indexer.key_norm, 0);
  rotate_head(values, indexer.rope, [&](int pair) {
    return float2{indexer.entries.at(rows[0], KEY_DIM + pair), indexer.entries.at(rows[0], KEY_DIM + PAIRS + pair)};
  });
}

// A warp scores a tile of pooled `keys` for one token, and calls `store` with each group of the tile and its score.
template <typename Store>
INLINE void score_tile(const Real* queries, const Real* keys, Store store) {
#if DTYPE == F32
  for (int group = lane_index(); group < TILE_GROUPS; group += 32) {
    float score = 0;
    for (int head = 0; head < HEADS; head++) {
      float product = 0;
      for (int i = 0; i < KEY_DIM; i++) product += queries[head * PADDED_DIM + i] * keys[group * PITCH + i];
      score += fmaxf(product, 0);
    }
    store(group, score);
  }
#else
  float scores[TILE_GROUPS / 8][2] = {};
  // A dot product takes its dimensions in any order, so a lane loads eight in a row, for two instructions.
  auto octet = [](const Real* row, int column) { return reinterpret_cast<const uint4*>(row + column)[place_in_quad()]; };
  for (int head = quad_index(); head < PADDED_HEADS; head += 16) {
    float products[TILE_GROUPS / 8][4] = {};
    UNROLL for (int column = 0; column < PADDED_DIM; column += 32) {
      uint4 upper = octet(queries + head * PADDED_DIM, column);
      uint4 lower = octet(queries + (head + 8) * PADDED_DIM, column);
      UNROLL for (int n = 0; n < TILE_GROUPS / 8; n++) {
        uint4 key = octet(keys + (8 * n + quad_index()) * PITCH, column);
        mma(products[n], {upper.x, lower.x, upper.y, lower.y}, key.x, key.y);
        mma(products[n], {upper.z, lower.z, upper.w, lower.w}, key.z, key.w);
      }
    }
    UNROLL for (int i = 0; i < TILE_GROUPS / 2; i++) scores[i / 4][i % 2] += fmaxf(products[i / 4][i % 4], 0);
  }
  UNROLL for (int i = 0; i < TILE_GROUPS / 4; i++) {
    float score = scores[i / 2][i % 2];
    UNROLL for (int distance = 4; distance < 32; distance *= 2) score += __shfl_xor_sync(ALL_LANES, score, distance);
    if (quad_index() == i / 2) store(i / 2 * 8 + 2 * place_in_quad() + i % 2, score);
  }
#endif
}

// Block x is a token from `first_row`, but only the first of each span works, for the whole span, so that a prompt
// pools each group once for many tokens. The blocks along y take turns at the tiles. A token scores later groups -1.
KERNEL(32 * WARPS) score_groups(const __grid_constant__ Indexer indexer, Step step, int first_row) {
  extern __shared__ uint4 memory[];
  Real* keys = reinterpret_cast<Real*>(memory);
  float* values = reinterpret_cast<float*>(keys + TILE_GROUPS * PITCH) + warp_index() * KEY_DIM;
  int begin = first_row + blockIdx.x;
  Sequence sequence = step.sequences[step.tokens[begin].sequence];
  int offset = begin - sequence.row;
  int end = min(sequence.row + min(round_up(offset + 1, SPAN_TOKENS), sequence.count), first_row + int(gridDim.x));
  await_inputs();
  if (sequence.count == 0 || (offset % SPAN_TOKENS && blockIdx.x)) return;
  int groups = indexer.whole_groups(sequence, end - 1);
  if (groups <= indexer.selection.top_k) return;

  for (int first = blockIdx.y * TILE_GROUPS; first < groups; first += gridDim.y * TILE_GROUPS) {
    for (int place = warp_index(); place < min(TILE_GROUPS, groups - first); place += WARPS) {
      pool_group(values, indexer, sequence.full, first + place);
      Real* key = keys + place * PITCH;
      each_dimension<PADDED_DIM>(PADDED_DIM, [&](int i) { key[i] = narrow(i < KEY_DIM ? values[i] : 0); });
    }
    __syncthreads();
    for (int row = begin + warp_index(); row < end; row += WARPS) {
      float* scores = indexer.scores + (row - first_row) * indexer.most_groups + first;
      int present = indexer.whole_groups(sequence, row) - first;
      score_tile(indexer.queries[row], keys, [&](int i, float score) { scores[i] = i < present ? score : -1; });
    }
    __syncthreads();
  }
}

// The sum of `own` over the threads before this one, in a block of 1024.
INLINE int sum_before(int own) {
  __shared__ int by_warp[32];
  int sum = own;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    int earlier = __shfl_up_sync(ALL_LANES, sum, distance);
    if (lane_index() >= distance) sum += earlier;
  }
  __syncthreads();
  if (lane_index() == 31) by_warp[warp_index()] = sum;
  __syncthreads();
  return sum - own + across_lanes(lane_index() < warp_index() ? by_warp[lane_index()] : 0, Sum());
}

// A block writes the selection of a token from `first_row`. The earlier of two equal groups wins.
KERNEL(1024) select_groups(const __grid_constant__ Indexer indexer, Step step, int first_row) {
  int row = first_row + blockIdx.x, top_k = indexer.selection.top_k;
  Sequence sequence = step.sequences[step.tokens[row].sequence];
  await_inputs();
  if (sequence.count == 0) return;
  u32* selected = indexer.selection.of(row);
  int seen = sequence.kv_len + row - sequence.row + 1, groups = indexer.whole_groups(sequence, row);
  if (groups <= top_k) {
    for (int i = threadIdx.x; i < indexer.selection.length(seen); i += 1024) selected[i] = pool_row(sequence.full, i);
    return;
  }
  int tail = seen % GROUP;
  for (int i = threadIdx.x; i < tail; i += 1024) selected[top_k * GROUP + i] = pool_row(sequence.full, seen - tail + i);

  const float* scores = indexer.scores + blockIdx.x * indexer.most_groups;
  float lowest = kth_largest(scores, round_up(groups, 4), top_k, 0);
  // Each thread takes a run of groups, so that they stay in order.
  int length = ceil_div(groups, 1024), begin = threadIdx.x * length, end = min(begin + length, groups);
  int better = 0, ties = 0;
  for (int group = begin; group < end; group++) better += scores[group] > lowest, ties += scores[group] == lowest;
  int wanted_ties = top_k - across_block(better, 0, Sum());
  better = sum_before(better);
  ties = sum_before(ties);
  for (int group = begin; group < end; group++) {
    if (scores[group] > lowest || (scores[group] == lowest && ties < wanted_ties)) {
      u32* target = selected + (better + min(ties, wanted_ties)) * GROUP;
      UNROLL for (int i = 0; i < GROUP; i++) target[i] = pool_row(sequence.full, group * GROUP + i);
    }
    better += scores[group] > lowest;
    ties += scores[group] == lowest;
  }
}
