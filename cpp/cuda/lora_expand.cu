// The second half of LoRA: adds each row's product with its adapter's B matrices to the base model's results, and then
// does the epilogue, whose ACTIVATION and whether it is GATED or BIASED are compiled in.
//
// A thread takes a RUN of columns for the rows of its block. Spans start on any run and have any rank, and there are few
// sums for each value that is read and written, so it does not use tensor cores.
#include "epilogue.cuh"
#include "lora.cuh"

constexpr int THREADS = 128;
// Decoding waits for each load that follows `await_inputs`. Small groups leave registers for all of a usual rank's weights
// before it, and for the splits of `Lora::low` at once after it.
constexpr int GROUP_SIZE = 4, STEP_RANKS = 16, SPLIT_BATCH = 8;
// This many ranks are in shared memory at a time.
constexpr int STAGED_RANKS = 64;
using Staged = float[STAGED_RANKS][GROUP_SIZE];

struct alignas(4 * RUN) Floats {
  float of[RUN];
};

#if RUN == 4
// In pairs, or the compiler gives each a register of its own.
struct Reals {
  uint2 pairs;
  static INLINE Reals of(const Floats& y) { return {{pair_of(y.of[0], y.of[1]), pair_of(y.of[2], y.of[3])}}; }
  INLINE float operator[](int j) const { return (j % 2 ? second_of : first_of)(j < 2 ? pairs.x : pairs.y); }
};
#else
struct Reals {
  Real only;
  static INLINE Reals of(const Floats& y) { return {narrow(y.of[0])}; }
  INLINE float operator[](int) const { return widen(only); }
};
#endif

// The run from `index`, which counts single numbers.
template <typename Run>
INLINE Run& run_at(const void* data, i64 index) {
  return *reinterpret_cast<Run*>(static_cast<u8*>(const_cast<void*>(data)) + index * (sizeof(Run) / RUN));
}

// The base model's results, in f32 or in the model's precision.
struct BaseResults {
  const void* data;
  int stride, is_f32;

  INLINE Floats at(int row, int column) const {
    i64 index = i64(row) * stride + column;
    if (is_f32) return run_at<Floats>(data, index);
    Reals rounded = run_at<Reals>(data, index);
    Floats run;
    UNROLL for (int j = 0; j < RUN; j++) run.of[j] = rounded[j];
    return run;
  }
};

// A run of the matmul's columns, for each of the block's rows.
struct Columns {
  int first;
  const Real* up;
  int stride, first_rank = 0, ranks = 0;
  Reals weights[STEP_RANKS];
  Floats sums[GROUP_SIZE] = {};

  INLINE void load_weights(int skipped) {
    UNROLL for (int i = 0; i < STEP_RANKS; i++) {
      if (skipped + i < ranks) weights[i] = run_at<Reals>(up, (skipped + i) * stride);
    }
  }

  // Reads only weights.
  INLINE void prepare(const Lora& lora, const Group& group, int column) {
    first = column;
    if (!group.adapter.down) return;
    LoraSpan span = span_of(lora, group.adapter, column);
    stride = span.end - span.begin, first_rank = span.first_rank, ranks = span.ranks;
    up = span.up + i64(group.member) * ranks * stride + column - span.begin;
    load_weights(0);
  }

  INLINE void start(const BaseResults& base, const Group& group) {
    UNROLL for (int i = 0; i < GROUP_SIZE; i++) {
      if (i < group.count) sums[i] = base.at(group.rows[i], first);
    }
    const Adapter& adapter = group.adapter;
    if (!adapter.scale && !adapter.bias) return;
    UNROLL for (int j = 0; j < RUN; j++) {
      float scale = adapter.scale ? widen(adapter.scale[first + j]) : 1, bias = adapter.bias ? widen(adapter.bias[first + j]) : 0;
      UNROLL for (Floats& sum : sums) sum.of[j] = sum.of[j] * scale + bias;
    }
  }

  // `staged` has the ranks from `staged_rank`.
  INLINE void add(const Staged& staged, int staged_rank) {
    int end = min(staged_rank + STAGED_RANKS, first_rank + ranks);
    _Pragma("unroll 1") for (int rank = max(staged_rank, first_rank); rank < end; rank += STEP_RANKS) {
      if (rank > first_rank) load_weights(rank - first_rank);
      UNROLL for (int step = 0; step < STEP_RANKS; step++) {
        if (rank + step >= end) break;
        UNROLL for (int i = 0; i < GROUP_SIZE; i++) {
          float low = staged[rank + step - staged_rank][i];
          UNROLL for (int j = 0; j < RUN; j++) sums[i].of[j] += weights[step][j] * low;
        }
      }
    }
  }
};

// Sums the splits of some ranks, and divides them by the RMS if `lora_shrink` had a norm.
INLINE void stage(Staged& staged, const Lora& lora, const Group& group, int first, bool is_normed, float eps) {
  int ranks = min(STAGED_RANKS, group.adapter.ranks - first);
  _Pragma("unroll 1") for (u32 at = threadIdx.x; at < ranks * group.count; at += THREADS) {
    int i = at / ranks, rank = at % ranks;
    float sum = 0, squares = 0;
    _Pragma("unroll 1") for (int split = 0; split < lora.splits; split += SPLIT_BATCH) {
      float2 loaded[SPLIT_BATCH];
      UNROLL for (int j = 0; j < SPLIT_BATCH; j++) {
        const float* low = low_row(lora, split, group.rows[i]) + j * lora.rows * lora.pitch;
        bool exists = split + j < lora.splits;
        loaded[j] = {exists ? low[first + rank] : 0, exists && is_normed ? low[lora.pitch - 1] : 0};
      }
      UNROLL for (float2 pair : loaded) sum += pair.x, squares += pair.y;
    }
    staged[rank][i] = is_normed ? sum * rsqrtf(squares / lora.inputs + eps) : sum;
  }
}

extern "C" __global__ __launch_bounds__(THREADS, GATED ? 3 : 4) void
lora_expand(Lora lora, BaseResults base, int is_normed, float eps, Epilogue epilogue) {
  __shared__ alignas(16) Staged staged;
  epilogue.activation = Activation(ACTIVATION);
  epilogue.gated = GATED;
  if (!BIASED) epilogue.bias = nullptr, epilogue.gate = nullptr;
  Group group = block_group<GROUP_SIZE>(lora, true);
  if (group.count == 0) return leave();
  int own = RUN * (blockIdx.x * THREADS + threadIdx.x), column = min(own, epilogue.width - RUN);
  Columns y, up;
  y.prepare(lora, group, column);
  if (GATED) up.prepare(lora, group, epilogue.width + column);
  await_inputs();

  Reals residuals[GROUP_SIZE] = {};
  UNROLL for (int i = 0; i < GROUP_SIZE; i++) {
    if (i < group.count && epilogue.residual.data) residuals[i] = run_at<Reals>(epilogue.residual[group.rows[i]], column);
  }
  y.start(base, group);
  if (GATED) up.start(base, group);
  _Pragma("unroll 1") for (int first = 0; first < group.adapter.ranks; first += STAGED_RANKS) {
    if (first > 0) __syncthreads();
    stage(staged, lora, group, first, is_normed, eps);
    __syncthreads();
    y.add(staged, first);
    if (GATED) up.add(staged, first);
  }
  UNROLL for (int i = 0; i < GROUP_SIZE; i++) {
    if (i >= group.count || own != column) break;
    int row = group.rows[i];
    UNROLL for (int j = 0; j < RUN; j++) {
      y.sums[i].of[j] = epilogue.apply(row, column + j, y.sums[i].of[j], up.sums[i].of[j], residuals[i][j]);
    }
    i64 at = i64(row) * epilogue.width + column;
    if (epilogue.f32_output) {
      run_at<Floats>(epilogue.out, at) = y.sums[i];
    } else {
      run_at<Reals>(epilogue.out, at) = Reals::of(y.sums[i]);
    }
  }
}
