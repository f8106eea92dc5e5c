// Choosing each token's TOP_K of EXPERTS experts. They form GROUPS groups, of which KEPT_GROUPS are kept.
//
// Decoding waits for this one warp, so the router's shape is compiled in and its candidates stay in registers.
#include "common.cuh"

enum Scoring { SOFTMAX, SIGMOID, SPARSE_MIXER };

struct Router {
  // Either may be null.
  const float *bias, *expert_scales;
  int ranked_by, normalize;
  float scale, jitter;
};

// Candidates are ordinals. These two lie below every number, so even NaN logits choose distinct, real experts.
constexpr u32 TAKEN = 0, EXCLUDED = 1;

INLINE u32 candidate(float score) { return max(ordinal(score), EXCLUDED + 1); }

// Calls `visit` with each of this lane's places in an array of COUNT that the warp shares, and its index.
template <int COUNT, typename Visit>
INLINE void each_place(Visit visit) {
  UNROLL for (int place = 0; place < ceil_div(COUNT, 32); place++) {
    if (COUNT % 32 == 0 || 32 * place + lane_index() < COUNT) visit(place, 32 * place + lane_index());
  }
}

template <int COUNT>
struct Candidates {
  u32 own[ceil_div(COUNT, 32)];

  // The index of the warp's best, which is then taken.
  INLINE u32 take_best() {
    u32 best = TAKEN, first = ~0u;
    each_place<COUNT>([&](int place, int index) {
      if (own[place] > best) best = own[place], first = index;
    });
    first = __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? first : ~0u);
    each_place<COUNT>([&](int place, int index) { own[place] = index == first ? TAKEN : own[place]; });
    return first;
  }
};

INLINE void exclude_weak_groups(Candidates<EXPERTS>& candidates, int ranked_by) {
  constexpr int SIZE = EXPERTS / GROUPS;
  __shared__ float scores[EXPERTS];
  __shared__ bool is_kept[GROUPS];
  each_place<EXPERTS>([&](int place, int expert) { scores[expert] = from_ordinal(candidates.own[place]); });
  __syncwarp();
  Candidates<GROUPS> groups;
  each_place<GROUPS>([&](int place, int group) {
    float best = -INFINITY, second = -INFINITY;
    for (int i = 0; i < SIZE; i++) {
      second = fmaxf(second, fminf(best, scores[group * SIZE + i]));
      best = fmaxf(best, scores[group * SIZE + i]);
    }
    groups.own[place] = candidate(ranked_by == 2 ? best + second : best);
  });
  for (int i = 0; i < KEPT_GROUPS; i++) groups.take_best();
  each_place<GROUPS>([&](int place, int group) { is_kept[group] = groups.own[place] == TAKEN; });
  __syncwarp();
  each_place<EXPERTS>([&](int place, int expert) {
    if (!is_kept[expert / SIZE]) candidates.own[place] = EXCLUDED;
  });
}

// The weight of the expert just taken: a softmax over its logit and the remaining logits that are near it.
INLINE float sparse_mixer_weight(const float* logits, const Candidates<EXPERTS>& candidates, float best, float jitter) {
  float others = 0;
  each_place<EXPERTS>([&](int place, int expert) {
    bool too_far = (best - logits[expert]) / fmaxf(fabsf(logits[expert]), best) > 2 * jitter;
    if (candidates.own[place] != TAKEN && !too_far) others += expf(logits[expert] - best);
  });
  return 1 / (1 + across_lanes(others, Sum()));
}

// A block is one warp, and takes one token.
KERNEL(32) route(const float* logits, i64 stride, Router router, u32* experts, float* weights) {
  constexpr bool MIXES = SCORING == SPARSE_MIXER;
  __shared__ float scores[EXPERTS], expert_scales[EXPERTS], mixed_weights[TOP_K];
  __shared__ u32 chosen[TOP_K];
  float own[ceil_div(EXPERTS, 32)], biases[ceil_div(EXPERTS, 32)];
  each_place<EXPERTS>([&](int place, int expert) {
    biases[place] = router.bias && !MIXES ? router.bias[expert] : 0;
    expert_scales[expert] = router.expert_scales ? router.expert_scales[expert] : 1;
  });
  await_inputs();

  u32 top = 0;
  each_place<EXPERTS>([&](int place, int expert) { own[place] = __ldcg(logits + blockIdx.x * stride + expert); });
  float total = 0;
  if (SCORING == SOFTMAX) {
    each_place<EXPERTS>([&](int place, int) { top = max(top, ordinal(own[place])); });
    top = __reduce_max_sync(ALL_LANES, top);
    each_place<EXPERTS>([&](int place, int) { total += own[place] = expf(own[place] - from_ordinal(top)); });
    total = __fdividef(1, across_lanes(total, Sum()));
  }
  Candidates<EXPERTS> candidates;
  each_place<EXPERTS>([&](int place, int expert) {
    float score = MIXES ? own[place] : SCORING == SOFTMAX ? own[place] * total : sigmoid(own[place]);
    scores[expert] = score;
    candidates.own[place] = candidate(score + biases[place]);
  });
  __syncwarp();
  if (KEPT_GROUPS < GROUPS && !MIXES) exclude_weak_groups(candidates, router.ranked_by);

  _Pragma("unroll 1") for (int i = 0; i < TOP_K; i++) {
    u32 expert = candidates.take_best();
    chosen[i] = expert;
    if (MIXES) mixed_weights[i] = sparse_mixer_weight(scores, candidates, scores[expert], router.jitter);
  }
  __syncwarp();
  auto weight = [&](int i) { return MIXES ? mixed_weights[i] : scores[chosen[i]]; };
  total = 1e-20f;
  UNROLL for (int i = 0; i < TOP_K; i++) total += weight(i);
  each_place<TOP_K>([&](int, int i) {
    experts[blockIdx.x * TOP_K + i] = chosen[i];
    weights[blockIdx.x * TOP_K + i] = weight(i) * expert_scales[chosen[i]] / (router.normalize ? total : 1) * router.scale;
  });
}
