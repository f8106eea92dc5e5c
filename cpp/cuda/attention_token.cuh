// A block's share of one token's attention: a slice of up to 16 query heads of one key head, over some of its entries.
// The heads are the rows of one matmul, and each warp takes a quarter of each tile.
#pragma once
#include "attention_tiles.cuh"

struct TokenShare {
  const Attention& attention;
  // `part` counts the runs of 16 in the group.
  int slice, part, kv_head, first_head, heads;

  INLINE TokenShare(const Attention& attention, u32 block) : attention(attention) {
    int group = attention.heads / attention.kv_heads, parts = ceil_div(group, 16);
    slice = block % SLICES;
    part = block / SLICES % parts;
    kv_head = block / SLICES / parts;
    first_head = kv_head * group + 16 * part;
    heads = min(16, group - 16 * part);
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
    UNROLL for (int half = 0; half < 2; half++) {
      int head = quad_index() + 8 * half;
      float total = across_lanes<4>(softmax.total[half], Sum());
      if (head >= heads) continue;
      warp_results[warp_index()][head] = {softmax.top[half], total};
      float* own_sums = warp_sums + (16 * warp_index() + head) * SUM_PITCH;
      softmax.each_pair(half, [&](int i, float2 sums) { *reinterpret_cast<float2*>(own_sums + i) = sums; });
    }
    __syncthreads();
    for (int head = warp_index(); head < heads; head += 4) {
      float top = -LARGEST, total = 0, weights[4];
      UNROLL for (int warp = 0; warp < 4; warp++) top = fmaxf(top, warp_results[warp][head].x);
      UNROLL for (int warp = 0; warp < 4; warp++) {
        weights[warp] = power_of_two(warp_results[warp][head].x - top);
        total += weights[warp] * warp_results[warp][head].y;
      }
      float* partial = plan.partial(own_plan.first_partial + own_plan.item_partials + split, first_head + head);
      bool is_whole = plan.decode_splits + own_plan.item_partials == 1;
      if (is_whole) total = attention.denominator(first_head + head, top, total);
      each_dimension<SLICE>(SLICE, [&](int i) {
        float sum = 0;
        UNROLL for (int warp = 0; warp < 4; warp++) {
          sum += weights[warp] * warp_sums[(16 * warp + head) * SUM_PITCH + i];
        }
        if (is_whole) {
          attention.store(row, first_head + head, slice * SLICE + i, __fdividef(sum, total));
        } else {
          partial[slice * SLICE + i] = sum;
        }
      });
      if (!is_whole && slice == 0 && lane_index() < 2) partial[VALUE_DIM + lane_index()] = lane_index() ? total : top;
    }
  }
};
