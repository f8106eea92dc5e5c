// Attention for up to 16 queries in a block: they are the rows of one matmul, and each warp takes a quarter of each tile.
#pragma once
#include "attention_tiles.cuh"

// Each run of eight threads copies one query, from its own `source`.
INLINE void start_query_copy(Real* queries, const Real* source) {
  for (int column = threadIdx.x % 8 * 8; column < KEY_WIDTH; column += 64) {
    start_copy(queries + threadIdx.x / 8 * KEY_PITCH + column, source + column, column < KEY_DIM);
  }
}

INLINE void absorb_quarter(Softmax& softmax, const Real* queries, const Tiles& tiles, int entry, const int2 (&visible)[2]) {
  int own = 16 * warp_index();
  const Real* keys = tiles.keys_at(entry) + own * KEY_PITCH;
  const Real* values = tiles.values_at(entry) + own * VALUE_PITCH;
  absorb<16>(softmax, queries, keys, values, entry + own, visible, tiles.attention.scale);
}

// Where a query's result goes: to one of the partial results, or with a negative `partial` to the output.
struct Destination {
  int row, head, partial;
};

// The warps' results for `count` of up to MOST queries meet in the tiles' `buffers`. Then a run of threads takes each.
template <int MOST, typename DestinationOf>
INLINE void join_warps(const Softmax& softmax, Real* buffers, int count, const Attention& attention, const Plan& plan,
                       int slice, DestinationOf destination_of) {
  __shared__ float2 warp_results[4][16];
  constexpr int SUM_PITCH = SLICE + 2;
  static_assert(4 * 16 * SUM_PITCH * sizeof(float) <= STAGES * TILE_SIZE * sizeof(Real));
  float* warp_sums = reinterpret_cast<float*>(buffers);
  UNROLL for (int half = 0; half < (MOST > 8 ? 2 : 1); half++) {
    int query = quad_index() + 8 * half;
    float total = across_lanes<4>(softmax.total[half], Sum());
    if (query >= count) continue;
    warp_results[warp_index()][query] = {softmax.top[half], total};
    float* own_sums = warp_sums + (16 * warp_index() + query) * SUM_PITCH;
    softmax.each_pair(half, [&](int i, float2 sums) { *reinterpret_cast<float2*>(own_sums + i) = sums; });
  }
  __syncthreads();
  constexpr int LANES = MOST > 8 ? 8 : MOST > 4 ? 16 : 32, PAIRS = ceil_div(SLICE, 2 * LANES);
  int query = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  if (query >= count) return;
  float top = -LARGEST, total = 0;
  float2 sums[PAIRS] = {};
  UNROLL for (int warp = 0; warp < 4; warp++) top = fmaxf(top, warp_results[warp][query].x);
  auto each_pair = [&](auto visit) {
    UNROLL for (int i = 0; i < PAIRS; i++) {
      if (SLICE % (2 * LANES) == 0 || 2 * (i * LANES + lane) < SLICE) visit(sums[i], 2 * (i * LANES + lane));
    }
  };
  UNROLL for (int warp = 0; warp < 4; warp++) {
    float weight = power_of_two(warp_results[warp][query].x - top);
    total += weight * warp_results[warp][query].y;
    each_pair([&](float2& sum, int at) {
      float2 part = *reinterpret_cast<const float2*>(warp_sums + (16 * warp + query) * SUM_PITCH + at);
      sum = {sum.x + weight * part.x, sum.y + weight * part.y};
    });
  }
  Destination to = destination_of(query);
  if (to.partial >= 0) {
    float* partial = plan.partial(to.partial, to.head);
    each_pair([&](float2 sum, int at) { *reinterpret_cast<float2*>(partial + slice * SLICE + at) = sum; });
    if (slice + lane == 0) *reinterpret_cast<float2*>(partial + VALUE_DIM) = {top, total};
  } else {
    float factor = __fdividef(1, attention.denominator(to.head, top, total));
    each_pair([&](float2 sum, int at) {
      attention.store(to.row, to.head, slice * SLICE + at, sum.x * factor);
      attention.store(to.row, to.head, slice * SLICE + at + 1, sum.y * factor);
    });
  }
}

// A block's share of one token: a slice of up to 16 query heads of one key head. There are QUERY_GROUP in all.
struct TokenShare {
  // `part` counts the runs of 16 in the group.
  int slice, part, kv_head, first_head, heads;

  INLINE explicit TokenShare(u32 block) {
    constexpr int PARTS = ceil_div(QUERY_GROUP, 16);
    slice = block % SLICES;
    part = block / SLICES % PARTS;
    kv_head = block / SLICES / PARTS;
    first_head = kv_head * QUERY_GROUP + 16 * part;
    heads = PARTS == 1 ? QUERY_GROUP : min(16, QUERY_GROUP - 16 * part);
  }

  INLINE void store(const Softmax& softmax, Real* buffers, const Attention& attention, const Plan& plan,
                    const TokenPlan& own_plan, u32 split, int row) const {
    int partial = plan.decode_splits + own_plan.item_partials > 1 ? own_plan.first_partial + own_plan.item_partials + split : -1;
    join_warps<QUERY_GROUP>(softmax, buffers, heads, attention, plan, slice,
                            [&](int head) { return Destination{row, first_head + head, partial}; });
  }
};
