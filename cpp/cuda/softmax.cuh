// An online softmax, with its weighted sums of values, in the layout of the matrix instructions' results.
//
// A block computes SLICE of the value's dimensions, since the sums of a wider head would not fit in registers.
#pragma once
#include "attention_plan.cuh"
#include "tensor_cores.cuh"

constexpr int SLICES = VALUE_DIM / SLICE, SLICE_WIDTH = round_up(SLICE, 16);

// A warp's 16 queries. A lane has a part of two of them: its quad's, and the one 8 further on.
struct Softmax {
  float sums[SLICE_WIDTH / 8][4] = {};
  float top[2] = {-LARGEST, -LARGEST};
  // This lane's part.
  float total[2] = {};
  // What `sums` must be multiplied by before the newest weights are added.
  float fade[2];

  // Turns the scores of the entries from `entry` into weights, as far as each query has them `visible`. `scale` is
  // positive.
  template <int OCTETS>
  INLINE void weigh(float (&scores)[OCTETS][4], int entry, const int2 (&visible)[2], float scale) {
    bool is_cut = entry < max(visible[0].x, visible[1].x) || entry + 8 * OCTETS > min(visible[0].y, visible[1].y);
    if (__any_sync(ALL_LANES, is_cut)) {
      UNROLL for (int half = 0; half < 2; half++) {
        int own = entry + 2 * place_in_quad(), begin = visible[half].x - own, end = visible[half].y - own;
        UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
          int at = i / 2 * 8 + i % 2;
          if (at < begin || at >= end) scores[i / 2][2 * half + i % 2] = -INFINITY;
        }
      }
    }
    UNROLL for (int half = 0; half < 2; half++) {
      float largest[2] = {scores[0][2 * half], scores[0][2 * half + 1]}, added[2] = {};
      UNROLL for (int i = 2; i < 2 * OCTETS; i++) largest[i % 2] = fmaxf(largest[i % 2], scores[i / 2][2 * half + i % 2]);
      float new_top = fmaxf(top[half], scale * across_lanes<4>(fmaxf(largest[0], largest[1]), Max()));
      fade[half] = power_of_two(top[half] - new_top);
      top[half] = new_top;
      UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = power_of_two(score * scale - new_top);
        added[i % 2] += score;
      }
      total[half] = total[half] * fade[half] + (added[0] + added[1]);
    }
  }

  INLINE void fade_sums() {
    UNROLL for (int i = 0; i < SLICE_WIDTH / 2; i++) sums[i / 4][i % 4] *= fade[i % 4 / 2];
  }

  // Calls `visit` with each pair of dimensions of the slice that this lane holds for one of its queries.
  template <typename Visit>
  INLINE void each_pair(int half, Visit visit) const {
    UNROLL for (int i = 0; i < SLICE / 8; i++) visit(8 * i + 2 * place_in_quad(), float2{sums[i][2 * half], sums[i][2 * half + 1]});
  }
};

// The weights of 16 entries, as the first operand of a matrix instruction.
INLINE uint4 as_operand(const float (&first)[4], const float (&second)[4]) {
  return {pair_of(first[0], first[1]), pair_of(first[2], first[3]), pair_of(second[0], second[1]), pair_of(second[2], second[3])};
}
