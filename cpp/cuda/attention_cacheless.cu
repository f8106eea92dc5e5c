// An encoder's attention: each token sees its whole sequence, whose keys and values are read where they were computed.
#if TENSOR_CORES
#include "attention_tiles.cuh"
#else
#include "attention_plan.cuh"
#endif

struct Cacheless {
  Rows queries, keys, values, out;
  // Null, or [heads, 2 * reach + 1].
  const float* relative_bias;
  int reach;
  float scale;

  INLINE float bias(int head, int query, int key) const {
    return relative_bias[head * (2 * reach + 1) + reach + max(-reach, min(key - query, reach))];
  }
};

#if TENSOR_CORES
static_assert(SPAN_TOKENS == BLOCK_SIZE && KEY_PITCH == VALUE_PITCH, "queries, keys and values are staged alike");

// One head of a sequence's tokens from `first`, with zeros after its last.
INLINE void start_tile_copy(Real* tile, const Rows& source, const Sequence& sequence, int first) {
  constexpr int OCTETS = KEY_WIDTH / 8;
  UNROLL for (int turn = 0; turn < BLOCK_SIZE * OCTETS / THREADS; turn++) {
    int2 at = staged_unit<OCTETS>(turn);
    bool exists = first + at.x < sequence.count && 8 * at.y < KEY_DIM;
    const Real* octet = source[sequence.row + first + at.x] + blockIdx.y * KEY_DIM + 8 * at.y;
    start_copy(tile + at.x * KEY_PITCH + 8 * at.y, exists ? octet : source.data, exists);
  }
}

// A block takes one head of a span of tokens, and each warp 16 of them. Texts are mostly a tile or two long, so the
// copies are hidden by other blocks rather than by a second stage.
KERNEL(THREADS) cacheless_attention(Cacheless attention, Step step) {
  extern __shared__ uint4 memory[];
  Real *queries = reinterpret_cast<Real*>(memory), *keys = queries + BLOCK_SIZE * KEY_PITCH;
  Real* values = keys + BLOCK_SIZE * KEY_PITCH;
  Span span = step.spans[blockIdx.x];
  Sequence sequence = step.sequences[span.sequence];
  int head = blockIdx.y, first_query = span.offset + 16 * warp_index(), query = first_query + quad_index();
  int2 visible[2] = {{0, sequence.count}, {0, sequence.count}};
  await_inputs();

  start_tile_copy(queries, attention.queries, sequence, span.offset);
  Softmax softmax;
  for (int entry = 0; entry < sequence.count; entry += BLOCK_SIZE) {
    if (entry > 0) __syncthreads();
    start_tile_copy(keys, attention.keys, sequence, entry);
    start_tile_copy(values, attention.values, sequence, entry);
    close_copy_group();
    await_copies<0>();
    auto add_bias = [&](float (&scores)[BLOCK_SIZE / 8][4]) {
      if (!attention.relative_bias) return;
      float factor = 1 / attention.scale;
      UNROLL for (int i = 0; i < BLOCK_SIZE / 2; i++) {
        int key = entry + i / 4 * 8 + 2 * place_in_quad() + i % 2;
        scores[i / 4][i % 4] += factor * attention.bias(head, query + i % 4 / 2 * 8, key);
      }
    };
    if (first_query < sequence.count) {
      const Real* own_queries = queries + 16 * warp_index() * KEY_PITCH;
      absorb<BLOCK_SIZE>(softmax, own_queries, keys, values, entry, visible, attention.scale * LOG2_E, add_bias);
    }
  }

  UNROLL for (int half = 0; half < 2; half++) {
    float factor = 1 / across_lanes<4>(softmax.total[half], Sum());
    if (query + 8 * half >= sequence.count) continue;
    Real* out = attention.out[sequence.row + query + 8 * half] + head * KEY_DIM;
    softmax.each_pair(half, [&](int dimension, float2 sums) {
      *reinterpret_cast<u32*>(out + dimension) = pair_of(sums.x * factor, sums.y * factor);
    });
  }
}
#else
// For any shape and precision. A warp takes one head of one token.
KERNEL(32) cacheless_attention(Cacheless attention, Step step) {
  int row = blockIdx.x, head = blockIdx.y, column = head * KEY_DIM;
  Sequence sequence = step.sequences[step.tokens[row].sequence];
  await_inputs();

  float query[ceil_div(KEY_DIM, 32)], sums[ceil_div(KEY_DIM, 32)] = {}, top = -LARGEST, total = 0;
  each_dimension<KEY_DIM>(KEY_DIM, [&](int i) { query[i / 32] = widen(attention.queries[row][column + i]); });
  for (int key = sequence.row; key < sequence.row + sequence.count; key++) {
    float score = 0;
    each_dimension<KEY_DIM>(KEY_DIM, [&](int i) { score += query[i / 32] * widen(attention.keys[key][column + i]); });
    score = across_lanes(score, Sum()) * attention.scale + (attention.relative_bias ? attention.bias(head, row, key) : 0);
    float new_top = fmaxf(top, score), fade = expf(top - new_top), weight = expf(score - new_top);
    each_dimension<KEY_DIM>(KEY_DIM, [&](int i) {
      sums[i / 32] = sums[i / 32] * fade + weight * widen(attention.values[key][column + i]);
    });
    total = total * fade + weight;
    top = new_top;
  }
  each_dimension<KEY_DIM>(KEY_DIM, [&](int i) { attention.out[row][column + i] = narrow(sums[i / 32] / total); });
}
#endif
