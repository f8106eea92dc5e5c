// Sampling without a sort. Each token has fixed Gumbel noise, and the sample is the token with the largest noisy logit
// among those that top-k, top-p and min-p keep. So we take the largest of a wider set: if it is kept, it is the
// sample. If not, no less likely token is kept either, and we search again among the likelier ones.
#include "select.cuh"

constexpr int SLICE = 2048;
constexpr u32 NO_TOKEN = 0xffffffff;

struct LogitAdjustment {
  u32 token;
  float repetition, add;
};

// The adjustments and the mask are at these offsets, in words, from the first row's parameters.
struct SamplingParams {
  int adjustments, adjustment_count, allowed, allowed_words, has_mask;
  // Zero is off.
  int top_k;
  float temperature, top_p, log_min_p;
  u32 key;

  INLINE float sharpness() const { return fminf(1 / temperature, LARGEST); }
};

struct Summary {
  u64 best;
  u32 noisy_best, is_broken;
};

// `gumbel` in crates/ops/src/sampling.rs.
INLINE float gumbel(u32 key, u32 token) {
  u32 hash = token * 0x9E3779B1 + key;
  hash = (hash ^ hash >> 16) * 0x85EBCA6B;
  hash = (hash ^ hash >> 13) * 0xC2B2AE35;
  return -logf(-logf(((hash >> 9) + 0.5f) / (1 << 23)));
}

// Block x takes a slice of row y. Unless sampling is greedy, it leaves the adjusted logits and the noise in `scratch`,
// as [rows, 2, slices * SLICE].
KERNEL(256)
prepare_logits(const float* logits, i64 stride, int vocabulary, const SamplingParams* row_params, float* scratch, Summary* summaries) {
  __shared__ float values[SLICE];
  await_inputs();
  SamplingParams params = row_params[blockIdx.y];
  const u32* words = reinterpret_cast<const u32*>(row_params);
  int first = blockIdx.x * SLICE;
  auto each_token = [&](auto visit) {
    UNROLL for (int i = 0; i < SLICE; i += 256) visit(first + i + threadIdx.x, values[i + threadIdx.x]);
  };

  bool is_broken = false;
  each_token([&](int token, float& value) {
    value = token < vocabulary ? __ldcg(logits + blockIdx.y * stride + token) : -INFINITY;
    is_broken |= !(value < INFINITY);
  });
  is_broken = __syncthreads_or(is_broken);
  for (int i = threadIdx.x; i < params.adjustment_count; i += 256) {
    LogitAdjustment adjustment = reinterpret_cast<const LogitAdjustment*>(words + params.adjustments)[i];
    if (adjustment.token - first >= SLICE) continue;
    float& value = values[adjustment.token - first];
    value = (value > 0 ? value / adjustment.repetition : value * adjustment.repetition) + adjustment.add;
    value = fminf(fmaxf(value, -INFINITY), LARGEST);
  }
  __syncthreads();

  u64 best = 0, noisy_best = 0;
  each_token([&](int token, float& value) {
    if (params.has_mask && !(token / 32 < params.allowed_words && words[params.allowed + token / 32] >> token % 32 & 1)) value = -INFINITY;
    best = max(best, ranked(value, token));
  });
  best = across_block(best, 0ull, Max());
  if (params.temperature > 0) {
    float top = fmaxf(value_of(best), -LARGEST), *row = scratch + i64(blockIdx.y) * 2 * gridDim.x * SLICE;
    each_token([&](int token, float& value) {
      float noise = gumbel(params.key, token);
      row[token] = value;
      row[gridDim.x * SLICE + token] = noise;
      noisy_best = max(noisy_best, ranked((value - top) * params.sharpness() + noise, token));
    });
    noisy_best = across_block(noisy_best, 0ull, Max());
  }
  if (threadIdx.x == 0) summaries[blockIdx.y * gridDim.x + blockIdx.x] = {best, index_of(noisy_best), is_broken};
}

INLINE float top_k_floor(const float* values, int count, int k) {
  // The k-th largest of the threads' maxima is a lower bound, which lets nearly every value skip the atomic add.
  __shared__ alignas(16) float maxima[1024];
  float own = -INFINITY;
  each_value(values, count, [&](float value) { own = fmaxf(own, value); });
  maxima[threadIdx.x] = own;
  return kth_largest(values, count, k, k <= 1024 ? kth_largest(maxima, 1024, k, -INFINITY) : -INFINITY);
}

// A block takes a row.
KERNEL(1024) sample_tokens(const SamplingParams* row_params, const float* scratch, const Summary* summaries, int slices, u32* tokens) {
  await_inputs();
  SamplingParams params = row_params[blockIdx.x];
  summaries += blockIdx.x * slices;
  u64 best = 0;
  bool is_broken = false;
  for (int i = threadIdx.x; i < slices; i += 1024) best = max(best, summaries[i].best), is_broken |= summaries[i].is_broken;
  best = across_block(best, 0ull, Max());
  float top = value_of(best);
  is_broken = __syncthreads_or(is_broken) || top == -INFINITY;
  if (is_broken || !(params.temperature > 0)) {
    if (threadIdx.x == 0) tokens[blockIdx.x] = is_broken ? NO_TOKEN : index_of(best);
    return;
  }

  int count = slices * SLICE;
  const float *values = scratch + i64(blockIdx.x) * 2 * count, *noise = values + count;
  float sharpness = params.sharpness();
  u64 sampled = 0;
  for (int i = threadIdx.x; i < slices; i += 1024) {
    u32 token = summaries[i].noisy_best;
    sampled = max(sampled, ranked((values[token] - top) * sharpness + noise[token], token));
  }
  float kth = params.top_k ? top_k_floor(values, count, params.top_k) : -INFINITY;
  float floor = fminf(fmaxf(kth, top + params.log_min_p * params.temperature), top);
  while (true) {
    sampled = across_block(sampled, 0ull, Max());
    float candidate = values[index_of(sampled)];
    if (candidate >= floor) {
      if (params.top_p >= 1 || candidate == top) break;
      float above = 0, total = 0;
      each_value(values, count, [&](float value) {
        float mass = __expf((value - top) * sharpness);
        if (value >= kth) total += mass;
        if (value > candidate) above += mass;
      });
      if (across_block(above, 0.0f, Sum()) < params.top_p * across_block(total, 0.0f, Sum())) break;
      floor = from_ordinal(ordinal(candidate) + 1);
    }
    sampled = 0;
    _Pragma("unroll 4") for (int i = 4 * threadIdx.x; i < count; i += 4 * 1024) {
      float4 v = *reinterpret_cast<const float4*>(values + i), n = *reinterpret_cast<const float4*>(noise + i);
      float four[4] = {v.x, v.y, v.z, v.w}, noises[4] = {n.x, n.y, n.z, n.w};
      UNROLL for (int j = 0; j < 4; j++) {
        if (four[j] >= floor) sampled = max(sampled, ranked((four[j] - top) * sharpness + noises[j], i + j));
      }
    }
  }
  if (threadIdx.x == 0) tokens[blockIdx.x] = index_of(sampled);
}
