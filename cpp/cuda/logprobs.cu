// The log-probability of each row's target, then its `top` largest, then their tokens. A block takes a row.
#include "common.cuh"

KERNEL(1024) row_logprobs(const float* logits, i64 stride, int vocabulary, const u32* targets, int top, float* out) {
  await_inputs();
  logits += blockIdx.x * stride;
  out += i64(blockIdx.x) * (1 + 2 * top);
  auto best_below = [&](u64 limit) {
    u64 best = 0;
    _Pragma("unroll 8") for (int token = threadIdx.x; token < vocabulary; token += 1024) {
      u64 rank = ranked(logits[token], token);
      if (rank < limit) best = max(best, rank);
    }
    return best;
  };

  u64 own = best_below(~0ull), best = across_block(own, 0ull, Max());
  float largest = value_of(best), total = 0;
  _Pragma("unroll 8") for (int token = threadIdx.x; token < vocabulary; token += 1024) total += __expf(logits[token] - largest);
  float log_total = logf(across_block(total, 0.0f, Sum()));
  if (threadIdx.x == 0) out[0] = logits[min(targets[blockIdx.x], u32(vocabulary - 1))] - largest - log_total;

  // Only the thread whose candidate was just taken searches for a new one.
  for (int i = 0; i < top; i++) {
    if (own == best) {
      out[1 + i] = value_of(best) - largest - log_total;
      out[1 + top + i] = index_of(best);
      if (i + 1 < top) own = best_below(best);
    }
    best = across_block(own, 0ull, Max());
  }
}
