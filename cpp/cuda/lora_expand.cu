// The second half of LoRA: adds each row's product with its adapter's B matrices to the base model's results, and then
// does the epilogue.
//
// A thread takes one column of the output for all the rows of its block. Spans start anywhere and have any rank, and
// there are few sums for each value that is read and written, so it does not use tensor cores.
#include "epilogue.cuh"
#include "lora.cuh"

constexpr int THREADS = 128;
// This many ranks are in shared memory at a time, and a thread has the weights of STEP_RANKS in flight.
constexpr int STAGED_RANKS = 64, STEP_RANKS = 8;

// The base model's results, in f32 or in the model's precision.
struct BaseResults {
  const void* data;
  int stride, is_f32;

  INLINE float at(int row, int column) const {
    i64 index = i64(row) * stride + column;
    return is_f32 ? static_cast<const float*>(data)[index] : widen(static_cast<const Real*>(data)[index]);
  }
};

// One column of the matmul, for each of the block's rows.
struct Column {
  int index;
  const Real* up;
  int stride, first_rank = 0, ranks = 0;
  float scale = 1, bias = 0;
  float sums[TILE_SIZE] = {};

  // Reads only weights.
  INLINE void prepare(const Lora& lora, const Group& group, int column) {
    const Adapter& adapter = group.adapter;
    index = column;
    if (!adapter.down) return;
    if (adapter.scale) scale = widen(adapter.scale[column]);
    if (adapter.bias) bias = widen(adapter.bias[column]);
    const LoraSpan* span = lora.spans + adapter.first_span;
    while (span->end <= column) span++;
    stride = span->end - span->begin, first_rank = span->first_rank, ranks = span->ranks;
    up = span->up + i64(group.member) * ranks * stride + column - span->begin;
    // A warp's columns are neighbours, so each lane fetches a different rank for all of them.
    for (int rank = lane_index(); rank < ranks; rank += 32) prefetch(up + i64(rank) * stride);
  }

  INLINE void start(const BaseResults& base, const Group& group) {
    UNROLL for (int i = 0; i < TILE_SIZE; i++) {
      if (i < group.count) sums[i] = base.at(group.rows[i], index);
    }
    UNROLL for (float& sum : sums) sum = sum * scale + bias;
  }

  // `staged` has the ranks from `first`.
  INLINE void add(const float (&staged)[STAGED_RANKS][TILE_SIZE], int first, int count) {
    int end = min(first + STAGED_RANKS, first_rank + ranks);
    for (int rank = max(first, first_rank); rank < end; rank += STEP_RANKS) {
      float weights[STEP_RANKS];
      UNROLL for (int j = 0; j < STEP_RANKS; j++) {
        weights[j] = rank + j < end ? widen(up[i64(rank + j - first_rank) * stride]) : 0;
      }
      UNROLL for (int i = 0; i < TILE_SIZE; i += 4) {
        if (i >= count) break;
        UNROLL for (int j = 0; j < STEP_RANKS; j++) {
          float4 low = *reinterpret_cast<const float4*>(&staged[min(rank + j, end - 1) - first][i]);
          sums[i] += weights[j] * low.x, sums[i + 1] += weights[j] * low.y;
          sums[i + 2] += weights[j] * low.z, sums[i + 3] += weights[j] * low.w;
        }
      }
    }
  }
};

// Sums the splits of some ranks, and divides them by the RMS if `lora_shrink` had a norm.
INLINE void stage(float (&staged)[STAGED_RANKS][TILE_SIZE], const Lora& lora, const Group& group, int first, bool is_normed,
                  float eps) {
  int ranks = min(STAGED_RANKS, group.adapter.ranks - first);
  for (int at = threadIdx.x; at < ranks * group.count; at += THREADS) {
    int i = at / ranks, rank = at % ranks;
    float sum = 0, squares = 0;
    _Pragma("unroll 4") for (int split = 0; split < lora.splits; split++) {
      const float* low = low_row(lora, split, group.rows[i]);
      sum += low[first + rank];
      if (is_normed) squares += low[lora.pitch - 1];
    }
    staged[rank][i] = is_normed ? sum * rsqrtf(squares / lora.inputs + eps) : sum;
  }
}

extern "C" __global__ __launch_bounds__(THREADS, GATED ? 5 : 6) void
lora_expand(Lora lora, BaseResults base, int is_normed, float eps, Epilogue epilogue) {
  __shared__ alignas(16) float staged[STAGED_RANKS][TILE_SIZE];
  epilogue.gated = GATED;
  Group group = block_group(lora, true);
  if (group.count == 0) return await_inputs();
  int column = min(blockIdx.x * THREADS + threadIdx.x, epilogue.width - 1);
  Column y, up;
  y.prepare(lora, group, column);
  if (GATED) up.prepare(lora, group, epilogue.width + column);
  await_inputs();

  Real residuals[TILE_SIZE];
  UNROLL for (int i = 0; i < TILE_SIZE; i++) {
    if (i < group.count) residuals[i] = epilogue.residual_at(group.rows[i], column);
  }
  y.start(base, group);
  if (GATED) up.start(base, group);
  for (int first = 0; first < group.adapter.ranks; first += STAGED_RANKS) {
    if (first > 0) __syncthreads();
    stage(staged, lora, group, first, is_normed, eps);
    __syncthreads();
    y.add(staged, first, group.count);
    if (GATED) up.add(staged, first, group.count);
  }
  if (blockIdx.x * THREADS + threadIdx.x >= epilogue.width) return;
  UNROLL for (int i = 0; i < TILE_SIZE; i++) {
    if (i < group.count) epilogue.store(group.rows[i], column, y.sums[i], up.sums[i], residuals[i]);
  }
}
