// The first half of LoRA: each row's inputs times its adapter's A matrices.
//
// Block x takes RANKS ranks over one split of the columns, which is `split_columns` long and a whole number of rounds.
// Row i reads row i / x_repeats of x.
#include "lora.cuh"

// A block is small enough to wait, with its weights, beside one of `fused_linear`.
constexpr int WARPS = 4, RANKS = 16, ROUND_COLUMNS = 512;

struct Part {
  int split, first_rank, begin, end;
};

INLINE Part block_part(const Lora& lora, int split_columns) {
  int split = blockIdx.x % lora.splits, first_rank = blockIdx.x / lora.splits * RANKS, begin = split * split_columns;
  return {split, first_rank, begin, min(begin + split_columns, lora.inputs)};
}

INLINE const Real* down_row(const Lora& lora, const Group& group, int rank) {
  const Adapter& adapter = group.adapter;
  return adapter.down + (i64(group.member) * adapter.ranks + min(rank, adapter.ranks - 1)) * lora.inputs;
}

// For any shape and precision. A warp takes a rank at a time.
KERNEL(32 * WARPS) plain_lora_shrink(Lora lora, Rows x, int x_repeats, int split_columns) {
  Group group = block_group(lora, false);
  Part part = block_part(lora, split_columns);
  await_inputs();
  for (int rank = part.first_rank + warp_index(); rank < min(part.first_rank + RANKS, group.adapter.ranks); rank += WARPS) {
    const Real* weights = down_row(lora, group, rank);
    for (int i = 0; i < group.count; i++) {
      const Real* inputs = x[group.rows[i] / x_repeats];
      float sum = 0;
      for (int column = part.begin + lane_index(); column < part.end; column += 32) {
        sum += widen(weights[column]) * widen(inputs[column]);
      }
      sum = across_lanes(sum, Sum());
      if (lane_index() == 0) low_row(lora, part.split, group.rows[i])[rank] = sum;
    }
  }
}

#if DTYPE != F32
#include "chunks.cuh"

constexpr int OCTETS = ROUND_COLUMNS / (8 * 4 * WARPS);

// A lane's part of a row in the round from column `first`, with zeros from `end` on.
INLINE void load_round(uint4 (&octets)[OCTETS], const Real* row, int first, int end) {
  UNROLL for (int i = 0; i < OCTETS; i++) {
    int column = first + 8 * ((warp_index() * OCTETS + i) * 4 + place_in_quad());
    octets[i] = column < end ? *reinterpret_cast<const uint4*>(row + column) : uint4{};
  }
}

// Inputs times the weights of an RMS norm. The sum of their squares gives its divisor later.
INLINE u32 weigh(u32 x, u32 weights, float& squares) {
  squares += first_of(x) * first_of(x) + second_of(x) * second_of(x);
  return pair_fma(x, weights, 0);
}
INLINE uint4 weigh(uint4 x, uint4 w, float& squares) {
  return {weigh(x.x, w.x, squares), weigh(x.y, w.y, squares), weigh(x.z, w.z, squares), weigh(x.w, w.w, squares)};
}

// On tensor cores. `norm` is null or the weights of an RMS norm, whose divisor `lora_expand` applies.
extern "C" __global__ __launch_bounds__(32 * WARPS, 5) void
lora_shrink(Lora lora, Rows x, int x_repeats, int split_columns, const Real* norm) {
  __shared__ float partial_sums[WARPS][TILE_SIZE][RANKS + 1];
  Group group = block_group(lora, false);
  Part part = block_part(lora, split_columns);
  if (part.first_rank >= group.adapter.ranks) return leave();

  uint4 upper[OCTETS], lower[OCTETS], norm_weights[OCTETS];
  auto load_weights = [&](int first) {
    load_round(upper, down_row(lora, group, part.first_rank + quad_index()), first, part.end);
    load_round(lower, down_row(lora, group, part.first_rank + quad_index() + 8), first, part.end);
    load_round(norm_weights, norm, first, norm ? part.end : 0);
  };
  load_weights(part.begin);
  await_inputs();

  float sums[2][4] = {}, squares[2] = {};
  for (int first = part.begin; first < part.end; first += ROUND_COLUMNS) {
    UNROLL for (int half = 0; half < 2; half++) {
      if (8 * half >= group.count) break;
      uint4 inputs[OCTETS];
      int token = 8 * half + quad_index();
      load_round(inputs, x[group.rows[min(token, group.count - 1)] / x_repeats], first, token < group.count ? part.end : 0);
      UNROLL for (int i = 0; i < OCTETS; i++) {
        multiply_octets(sums[half], upper[i], lower[i], norm ? weigh(inputs[i], norm_weights[i], squares[half]) : inputs[i]);
      }
    }
    if (first + ROUND_COLUMNS < part.end) load_weights(first + ROUND_COLUMNS);
  }

  auto own = partial_sums[warp_index()];
  UNROLL for (int half = 0; half < 2; half++) {
    UNROLL for (int i = 0; i < 4; i++) own[8 * half + 2 * place_in_quad() + i % 2][i / 2 * 8 + quad_index()] = sums[half][i];
    own[8 * half + quad_index()][RANKS] = across_lanes<4>(squares[half], Sum());
  }
  __syncthreads();

  for (int i = threadIdx.x / RANKS, place = threadIdx.x % RANKS; i < group.count; i += 32 * WARPS / RANKS) {
    auto total = [&](int place) {
      float sum = 0;
      UNROLL for (int warp = 0; warp < WARPS; warp++) sum += partial_sums[warp][i][place];
      return sum;
    };
    float* low = low_row(lora, part.split, group.rows[i]);
    if (part.first_rank + place < group.adapter.ranks) low[part.first_rank + place] = total(place);
    if (norm && part.first_rank + place == 0) low[lora.pitch - 1] = total(RANKS);
  }
}
#endif
