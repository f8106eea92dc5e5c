// A block's share of one token's attention: a slice of up to 16 query heads of one key head, over some of its entries.
// There are QUERY_GROUP in all. The heads are the rows of one matmul, and each warp takes a quarter of each tile.
#pragma once
#include "attention_tiles.cuh"

struct TokenShare {
  const Attention& attention;
  // `part` counts the runs of 16 in the group.
  int slice, part, kv_head, first_head, heads;

  INLINE TokenShare(const Attention& attention, u32 block) : attention(attention) {
    constexpr int PARTS = ceil_div(QUERY_GROUP, 16);
    slice = block % SLICES;
    part = block / SLICES % PARTS;
    kv_head = block / SLICES / PARTS;
    first_head = kv_head * QUERY_GROUP + 16 * part;
    heads = PARTS == 1 ? QUERY_GROUP : min(16, QUERY_GROUP - 16 * part);
  }

  INLINE void absorb_tile(Softmax& softmax, const Real* queries, const Tiles& tiles, int entry, int2 visible) const {
    int own = 16 * warp_index();
    const Real* keys = tiles.keys_at(entry) + own * KEY_PITCH;
    const Real* values = tiles.values_at(entry) + own * VALUE_PITCH;
    absorb<16>(softmax, queries, keys, values, entry + own, {visible, visible}, attention.scale);
  }

  // The warps' results meet in the tiles' `buffers`, and become the output of `row`, or one of its partial results.
  INLINE void store(const Softmax& softmax, Real* buffers, const Plan& plan, const TokenPlan& own_plan, u32 split,
                    int row) const {
    __shared__ float2 warp_results[4][16];
    constexpr int SUM_PITCH = SLICE + 2;
    static_assert(4 * 16 * SUM_PITCH * sizeof(float) <= STAGES * TILE_SIZE * sizeof(Real));
    float* warp_sums = reinterpret_cast<float*>(buffers);
    UNROLL for (int half = 0; half < (QUERY_GROUP > 8 ? 2 : 1); half++) {
      int head = quad_index() + 8 * half;
      float total = across_lanes<4>(softmax.total[half], Sum());
      if (head >= heads) continue;
      warp_results[warp_index()][head] = {softmax.top[half], total};
      float* own_sums = warp_sums + (16 * warp_index() + head) * SUM_PITCH;
      softmax.each_pair(half, [&](int i, float2 sums) { *reinterpret_cast<float2*>(own_sums + i) = sums; });
    }
    __syncthreads();
    // A run of lanes takes a head.
    constexpr int LANES = QUERY_GROUP > 8 ? 8 : QUERY_GROUP > 4 ? 16 : 32, PAIRS = ceil_div(SLICE, 2 * LANES);
    int head = threadIdx.x / LANES, lane = threadIdx.x % LANES;
    if (head >= heads) return;
    float top = -LARGEST, total = 0;
    float2 sums[PAIRS] = {};
    UNROLL for (int warp = 0; warp < 4; warp++) top = fmaxf(top, warp_results[warp][head].x);
    auto each_pair = [&](auto visit) {
      UNROLL for (int i = 0; i < PAIRS; i++) {
        if (SLICE % (2 * LANES) == 0 || 2 * (i * LANES + lane) < SLICE) visit(sums[i], 2 * (i * LANES + lane));
      }
    };
    UNROLL for (int warp = 0; warp < 4; warp++) {
      float weight = power_of_two(warp_results[warp][head].x - top);
      total += weight * warp_results[warp][head].y;
      each_pair([&](float2& sum, int at) {
        float2 part = *reinterpret_cast<const float2*>(warp_sums + (16 * warp + head) * SUM_PITCH + at);
        sum = {sum.x + weight * part.x, sum.y + weight * part.y};
      });
    }
    if (plan.decode_splits + own_plan.item_partials > 1) {
      float* partial = plan.partial(own_plan.first_partial + own_plan.item_partials + split, first_head + head);
      each_pair([&](float2 sum, int at) { *reinterpret_cast<float2*>(partial + slice * SLICE + at) = sum; });
      if (slice + lane == 0) *reinterpret_cast<float2*>(partial + VALUE_DIM) = {top, total};
    } else {
      float factor = __fdividef(1, attention.denominator(first_head + head, top, total));
      each_pair([&](float2 sum, int at) {
        attention.store(row, first_head + head, slice * SLICE + at, sum.x * factor);
        attention.store(row, first_head + head, slice * SLICE + at + 1, sum.y * factor);
      });
    }
  }
};
