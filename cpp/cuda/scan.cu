// Mamba-2 or, with DELTA, Gated DeltaNet. Both decay a head's matrix, add a value along a key, and read it with a
// query.
//
// The rows of the matrix, each COLUMNS long, are independent. Eight lanes keep one in registers through all of a
// sequence's tokens, which the block stages in shared memory a batch at a time.
#include "step.cuh"

constexpr int THREADS = 128, ROWS = THREADS / 8;
constexpr int QUADS = ceil_div(COLUMNS, 32);
constexpr int BATCH = QUADS <= 4 ? 32 : QUADS <= 8 ? 16 : 4;

struct Scan {
  // For Mamba-2 these are x, B and C, and there are no betas.
  Rows values, keys, queries, steps, betas, out;
  // [slots, heads, rows, COLUMNS]
  float* matrices;
  const float* rate;
  const float* dt_bias;
  const float* skip;
  int rows, heads_per_key;
  float shortest_step, longest_step;
};

struct alignas(16) Staged {
  float key[32 * QUADS], query[32 * QUADS], values[ROWS];
  float fade, gain;
};

INLINE float dot(const float (&row)[QUADS][4], const float* vector) {
  float sums[4] = {};
  UNROLL for (int i = 0; i < QUADS; i++) {
    float4 v = *reinterpret_cast<const float4*>(vector + 32 * i);
    sums[0] += row[i][0] * v.x, sums[1] += row[i][1] * v.y, sums[2] += row[i][2] * v.z, sums[3] += row[i][3] * v.w;
  }
  return across_lanes<8>((sums[0] + sums[1]) + (sums[2] + sums[3]), Sum());
}

// Warps take turns at EACH tokens apiece, and load them all before using any.
template <int EACH>
INLINE void stage(Staged* staged, const Scan& scan, int first_row, int count, float rate, float dt_bias) {
  int head = blockIdx.y, first_column = head / scan.heads_per_key * COLUMNS, lane = lane_index();
  float keys[EACH][QUADS], queries[EACH][QUADS], values[EACH];
  UNROLL for (int n = 0; n < EACH; n++) {
    int row = first_row + min(4 * n + warp_index(), count - 1);
    UNROLL for (int i = 0; i < QUADS; i++) {
      bool inside = 32 * i + lane < COLUMNS;
      keys[n][i] = inside ? widen(scan.keys[row][first_column + 32 * i + lane]) : 0;
      queries[n][i] = inside ? widen(scan.queries[row][first_column + 32 * i + lane]) : 0;
    }
    values[n] = widen(scan.values[row][head * scan.rows + min(blockIdx.x * ROWS + lane % ROWS, scan.rows - 1)]);
  }
  if (threadIdx.x < count) {
    int row = first_row + threadIdx.x;
    float beta = DELTA ? widen(scan.betas[row][head]) : 0, step = softplus(widen(scan.steps[row][head]) + dt_bias);
    step = step < scan.shortest_step ? scan.shortest_step : step > scan.longest_step ? scan.longest_step : step;
    staged[threadIdx.x].fade = expf(rate * step);
    staged[threadIdx.x].gain = DELTA ? sigmoid(beta) : step;
  }
  UNROLL for (int n = 0; n < EACH; n++) {
    Staged& token = staged[4 * n + warp_index()];
    float key_factor = 1, query_factor = 1;
    if (DELTA) {
      float key_squares = 0, query_squares = 0;
      UNROLL for (int i = 0; i < QUADS; i++) key_squares += keys[n][i] * keys[n][i], query_squares += queries[n][i] * queries[n][i];
      key_factor = rsqrtf(across_lanes(key_squares, Sum()) + 1e-6f);
      query_factor = rsqrtf((across_lanes(query_squares, Sum()) + 1e-6f) * COLUMNS);
    }
    UNROLL for (int i = 0; i < QUADS; i++) {
      token.key[32 * i + lane] = keys[n][i] * key_factor;
      token.query[32 * i + lane] = queries[n][i] * query_factor;
    }
    if (lane < ROWS) token.values[lane] = values[n];
  }
}

// Block x is a run of rows, y a head and z a sequence. Decoding takes small batches, so that more blocks fit at once.
template <int TOKENS>
INLINE void scan_tokens(const Scan& scan, const Step& step) {
  __shared__ Staged staged[TOKENS];
  Sequence sequence = step.sequences[blockIdx.z];
  int head = blockIdx.y, own_row = threadIdx.x / 8, row = blockIdx.x * ROWS + own_row, column = threadIdx.x % 8 * 4;
  bool exists = row < scan.rows && sequence.count > 0;
  float* stored = scan.matrices + ((i64(sequence.slot) * gridDim.y + head) * scan.rows + row) * COLUMNS + column;
  float state[QUADS][4] = {};
  auto each_stored = [&](auto copy) {
    UNROLL for (int i = 0; i < QUADS; i++) {
      if (COLUMNS % 4 == 0) {
        if (exists && column + 32 * i < COLUMNS) copy(*reinterpret_cast<float4*>(state[i]), *reinterpret_cast<float4*>(stored + 32 * i));
      } else {
        UNROLL for (int j = 0; j < 4; j++) {
          if (exists && column + 32 * i + j < COLUMNS) copy(state[i][j], stored[32 * i + j]);
        }
      }
    }
  };
  each_stored([](auto& own, auto& pooled) { own = pooled; });
  float rate = scan.rate[head], dt_bias = scan.dt_bias[head], skip = DELTA ? 0 : scan.skip[head];
  await_inputs();

  for (int first = 0; first < sequence.count; first += TOKENS) {
    int count = min(TOKENS, sequence.count - first);
    __syncthreads();
    stage<TOKENS / 4>(staged, scan, sequence.row + first, count, rate, dt_bias);
    __syncthreads();
    _Pragma("unroll 4") for (int t = 0; t < count; t++) {
      const Staged& token = staged[t];
      float value = token.values[own_row], fade = token.fade;
      float change = token.gain * (DELTA ? value - fade * dot(state, token.key + column) : value);
      UNROLL for (int i = 0; i < QUADS; i++) {
        float4 k = *reinterpret_cast<const float4*>(token.key + column + 32 * i);
        float key[4] = {k.x, k.y, k.z, k.w};
        UNROLL for (int j = 0; j < 4; j++) state[i][j] = state[i][j] * fade + change * key[j];
      }
      float y = dot(state, token.query + column) + skip * value;
      if (exists && column == 0) scan.out[sequence.row + first + t][head * scan.rows + row] = narrow(y);
    }
  }
  if (!sequence.has_drafts) each_stored([](auto& own, auto& pooled) { pooled = own; });
}

KERNEL(THREADS) scan_few(Scan scan, Step step) { scan_tokens<4>(scan, step); }
KERNEL(THREADS) scan_many(Scan scan, Step step) { scan_tokens<BATCH>(scan, step); }
