// Mamba-1, where each of a channel's STATE numbers decays at its own rate.
//
// Four lanes keep a channel's state in registers through all of a sequence's tokens, which the block stages in shared
// memory a batch at a time.
#include "step.cuh"

constexpr int THREADS = 128, CHANNELS = THREADS / 4;
// A lane has four consecutive numbers of every 16.
constexpr int QUADS = ceil_div(STATE, 16), PADDED = 16 * QUADS, WARP_LOADS = 2 * PADDED / 32;
constexpr int BATCH = QUADS <= 4 ? 32 : QUADS <= 16 ? 16 : 4;

struct SelectiveScan {
  Rows x, steps, bc, out;
  // [slots, channels, STATE]
  float* states;
  // [channels, STATE]
  float* rate;
  const float* skip;
  i64 channels;
};

struct alignas(16) Staged {
  // B, then C, each padded with zeros.
  float bc[2 * PADDED];
  float x[CHANNELS], dt[CHANNELS];
};

// Warps take turns at EACH tokens apiece, and load them all before using any.
template <int EACH>
INLINE void stage(Staged* staged, const SelectiveScan& scan, int first_row, int count) {
  int lane = lane_index(), channel = min(int(blockIdx.x) * CHANNELS + lane, int(scan.channels) - 1);
  float x[EACH], steps[EACH], bc[EACH][WARP_LOADS];
  UNROLL for (int n = 0; n < EACH; n++) {
    int row = first_row + min(4 * n + warp_index(), count - 1);
    x[n] = widen(scan.x[row][channel]);
    steps[n] = widen(scan.steps[row][channel]);
    UNROLL for (int i = 0; i < WARP_LOADS; i++) {
      int at = 32 * i + lane;
      bc[n][i] = at % PADDED < STATE ? widen(scan.bc[row][at / PADDED * STATE + at % PADDED]) : 0;
    }
  }
  UNROLL for (int n = 0; n < EACH; n++) {
    Staged& token = staged[4 * n + warp_index()];
    token.x[lane] = x[n];
    token.dt[lane] = softplus(steps[n]);
    UNROLL for (int i = 0; i < WARP_LOADS; i++) token.bc[32 * i + lane] = bc[n][i];
  }
}

// Calls `copy` on a lane's numbers and their places in a channel's `stored` row.
template <typename Copy>
INLINE void each_number(float (&own)[QUADS][4], float* stored, int column, Copy copy) {
  UNROLL for (int i = 0; i < QUADS; i++) {
    int at = column + 16 * i;
    if (STATE % 4 == 0) {
      if (at < STATE) copy(*reinterpret_cast<float4*>(own[i]), *reinterpret_cast<float4*>(stored + at));
    } else {
      UNROLL for (int j = 0; j < 4; j++) {
        if (at + j < STATE) copy(own[i][j], stored[at + j]);
      }
    }
  }
}

// Block x is a run of channels, and y a sequence.
template <int TOKENS>
INLINE void scan_tokens(const SelectiveScan& scan, const Step& step) {
  __shared__ Staged staged[TOKENS];
  Sequence sequence = step.sequences[blockIdx.y];
  int own_channel = threadIdx.x / 4, channel = blockIdx.x * CHANNELS + own_channel, column = threadIdx.x % 4 * 4;
  bool exists = channel < scan.channels && sequence.count > 0;
  float* stored = scan.states + (sequence.slot * scan.channels + channel) * STATE;
  alignas(16) float state[QUADS][4] = {}, rate[QUADS][4] = {};
  float skip = 0;
  if (exists) {
    auto load = [](auto& own, auto& source) { own = source; };
    each_number(state, stored, column, load);
    each_number(rate, scan.rate + i64(channel) * STATE, column, load);
    skip = scan.skip[channel];
  }
  await_inputs();

  for (int first = 0; first < sequence.count; first += TOKENS) {
    int count = min(TOKENS, sequence.count - first);
    __syncthreads();
    stage<TOKENS / 4>(staged, scan, sequence.row + first, count);
    __syncthreads();
    _Pragma("unroll 4") for (int t = 0; t < count; t++) {
      const Staged& token = staged[t];
      float x = token.x[own_channel], dt = token.dt[own_channel], y = 0;
      UNROLL for (int i = 0; i < QUADS; i++) {
        float4 b = *reinterpret_cast<const float4*>(token.bc + column + 16 * i);
        float4 c = *reinterpret_cast<const float4*>(token.bc + PADDED + column + 16 * i);
        float keys[4] = {b.x, b.y, b.z, b.w}, queries[4] = {c.x, c.y, c.z, c.w};
        UNROLL for (int j = 0; j < 4; j++) {
          state[i][j] = state[i][j] * exp2f(rate[i][j] * (dt * LOG2_E)) + dt * x * keys[j];
          y += state[i][j] * queries[j];
        }
      }
      y = across_lanes<4>(y, Sum()) + skip * x;
      if (exists && column == 0) scan.out[sequence.row + first + t][channel] = narrow(y);
    }
  }
  if (exists && !sequence.has_drafts) each_number(state, stored, column, [](auto& own, auto& target) { target = own; });
}

KERNEL(THREADS) scan_few(SelectiveScan scan, Step step) { scan_tokens<4>(scan, step); }
KERNEL(THREADS) scan_many(SelectiveScan scan, Step step) { scan_tokens<BATCH>(scan, step); }
