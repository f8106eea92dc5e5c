// Choosing each token's experts, and grouping the assignments by expert.
#include "matmul.cuh"

enum Scoring { SOFTMAX, SIGMOID, SPARSE_MIXER };

struct Router {
  const float* bias;
  int experts, top_k;
  Scoring scoring;
  // There is one group, which is kept, where experts are not grouped.
  int groups, kept_groups, ranked_by;
  int normalize;
  float scale, jitter;
  int padding;
  // Read if EXPERT_SCALES.
  const float* expert_scales;
};

// Candidates are ordinals. These two lie below every number, so even NaN logits choose distinct, real experts.
constexpr u32 TAKEN = 0, EXCLUDED = 1;

INLINE u32 candidate(float score) { return max(ordinal(score), EXCLUDED + 1); }

// The index of the warp's best candidate, which is then taken.
INLINE int take_best(u32* candidates, int count) {
  __syncwarp();
  u32 best = TAKEN, index = 0;
  _Pragma("unroll 4") for (int i = lane_index(); i < count; i += 32) {
    if (candidates[i] > best) best = candidates[i], index = i;
  }
  u32 overall = __reduce_max_sync(ALL_LANES, best);
  index = __reduce_min_sync(ALL_LANES, best == overall ? index : ~0u);
  if (lane_index() == 0) candidates[index] = TAKEN;
  __syncwarp();
  return index;
}

INLINE void exclude_weak_groups(u32* candidates, u32* ranks, const Router& router) {
  int size = router.experts / router.groups;
  __syncwarp();
  for (int group = lane_index(); group < router.groups; group += 32) {
    float best = -INFINITY, second = -INFINITY;
    for (int i = 0; i < size; i++) {
      float score = from_ordinal(candidates[group * size + i]);
      second = fmaxf(second, fminf(best, score));
      best = fmaxf(best, score);
    }
    ranks[group] = candidate(router.ranked_by == 2 ? best + second : best);
  }
  for (int i = 0; i < router.kept_groups; i++) take_best(ranks, router.groups);
  for (int i = lane_index(); i < router.experts; i += 32) {
    if (ranks[i / size] != TAKEN) candidates[i] = EXCLUDED;
  }
}

// The weight of the expert just taken: a softmax over its logit and the remaining logits that are near it.
INLINE float sparse_mixer_weight(const float* logits, const u32* candidates, float best, const Router& router) {
  float others = 0;
  for (int i = lane_index(); i < router.experts; i += 32) {
    bool too_far = (best - logits[i]) / fmaxf(fabsf(logits[i]), best) > 2 * router.jitter;
    if (candidates[i] != TAKEN && !too_far) others += expf(logits[i] - best);
  }
  return 1 / (1 + across_lanes(others, Sum()));
}

// A block is one warp, and takes one token.
KERNEL(32) route(const float* logits, i64 stride, Router router, u32* experts, float* weights) {
  extern __shared__ float scores[];
  float* top_k_weights = scores + router.experts;
  u32* candidates = reinterpret_cast<u32*>(top_k_weights + router.top_k);
  float* expert_scales = reinterpret_cast<float*>(candidates + router.experts + router.groups);
  auto each_expert = [&](auto visit) {
    _Pragma("unroll 8") for (int i = lane_index(); i < router.experts; i += 32) visit(i);
  };
  if (EXPERT_SCALES) each_expert([&](int i) { expert_scales[i] = router.expert_scales[i]; });
  await_inputs();
  logits += blockIdx.x * stride;

  float top = -INFINITY, total = 0;
  each_expert([&](int i) { top = fmaxf(top, scores[i] = __ldcg(logits + i)); });
  if (router.scoring == SOFTMAX) {
    top = across_lanes(top, Max());
    each_expert([&](int i) { total += scores[i] = expf(scores[i] - top); });
    total = 1 / across_lanes(total, Sum());
  }
  bool mixes = router.scoring == SPARSE_MIXER;
  each_expert([&](int i) {
    if (!mixes) scores[i] = router.scoring == SOFTMAX ? scores[i] * total : sigmoid(scores[i]);
    candidates[i] = candidate(router.bias && !mixes ? scores[i] + router.bias[i] : scores[i]);
  });
  if (router.kept_groups < router.groups && !mixes) exclude_weak_groups(candidates, candidates + router.experts, router);

  total = 1e-20f;
  for (int i = 0; i < router.top_k; i++) {
    int expert = take_best(candidates, router.experts);
    float weight = mixes ? sparse_mixer_weight(scores, candidates, scores[expert], router) : scores[expert];
    total += weight;
    if (EXPERT_SCALES) weight *= expert_scales[expert];
    if (lane_index() == 0) experts[blockIdx.x * router.top_k + i] = expert, top_k_weights[i] = weight;
  }
  __syncwarp();
  for (int i = lane_index(); i < router.top_k; i += 32) {
    weights[blockIdx.x * router.top_k + i] = top_k_weights[i] / (router.normalize ? total : 1) * router.scale;
  }
}

// One block sorts the assignments by expert, and cuts each expert's into tiles. Tiles that are left over are empty.
// The order within an expert varies from run to run, but no sum depends on it.
KERNEL(1024)
group_by_expert(const u32* experts, int assignments, int expert_count, int tile_size, int* order, ExpertTile* tiles, int tile_count) {
  extern __shared__ int counts[];
  int* cursors = counts + expert_count;
  for (int i = threadIdx.x; i < expert_count; i += 1024) counts[i] = 0;
  await_inputs();
  for (int i = threadIdx.x; i < tile_count; i += 1024) tiles[i] = {};
  __syncthreads();
  for (int i = threadIdx.x; i < assignments; i += 1024) {
    if (experts[i] != SKIPPED_EXPERT) atomicAdd(counts + experts[i], 1);
  }
  __syncthreads();
  int shift = __ffs(tile_size) - 1;  // The size is a power of two.
  for (int expert = threadIdx.x; expert < expert_count; expert += 1024) {
    int first = 0, tile = 0;
    for (int i = 0; i < expert; i++) first += counts[i], tile += (counts[i] + tile_size - 1) >> shift;
    cursors[expert] = first;
    for (int done = 0; done < counts[expert]; done += tile_size) {
      tiles[tile++] = {expert, first + done, min(tile_size, counts[expert] - done)};
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < assignments; i += 1024) {
    if (experts[i] != SKIPPED_EXPERT) order[atomicAdd(cursors + experts[i], 1)] = i;
  }
}
