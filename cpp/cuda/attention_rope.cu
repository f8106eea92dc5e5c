// `rope_and_cache` for the usual head.
#include "usual_heads.cuh"

constexpr int THREADS = 256, TURN_HEADS = THREADS / HEAD_LANES;
// The loads of this many turns leave before the first is needed.
constexpr int BATCH = 3;

// A block takes a token, and each thread an octet of one head after another.
extern "C" __global__ __launch_bounds__(THREADS, 4) void
rope_and_cache(const __grid_constant__ Attention attention, Step step, int fewest_tokens) {
  __shared__ float2 rotations[KEY_DIM / 2];
  int row = blockIdx.x;
  const Token& token = step.tokens[row];
  Sequence sequence = step.sequences[token.sequence];
  if (sequence.count < fewest_tokens) return await_inputs();
  i64 cached_row = pool_row(attention.table(sequence), sequence.kv_len + row - sequence.row);
  find_rotations(rotations, attention.rope_of(token), token);
  __syncthreads();
  HeadOctets octets(attention, token, rotations);
  int heads = attention.heads + 2 * attention.kv_heads;
  await_inputs();

  for (int first = 0; first < heads; first += BATCH * TURN_HEADS) {
    auto head_of = [&](int turn) { return first + turn * TURN_HEADS + int(threadIdx.x / HEAD_LANES); };
    uint4 loaded[BATCH];
    UNROLL for (int turn = 0; turn < BATCH; turn++) loaded[turn] = *octets.source(row, min(head_of(turn), heads - 1));
    UNROLL for (int turn = 0; turn < BATCH; turn++) {
      if (first + turn * TURN_HEADS >= heads) break;
      int head = min(head_of(turn), heads - 1);
      float values[8];
      octets.prepare(values, head, loaded[turn], octets.norm_weights(head));
      if (octets.is_query(head)) octets.store_query(row, head, values);
      octets.cache(cached_row, head, values, head_of(turn) < heads);
    }
  }
}
