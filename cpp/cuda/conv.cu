// A causal depthwise convolution of TAPS taps, then SiLU if ACTIVATED. A thread takes one channel of one span.
//
// If GATED, `before` multiplies its input and `after` its output.
#include "step.cuh"

// Only a sequence's first span reads its history, so that span can also replace it.
static_assert(TAPS <= SPAN_TOKENS);

KERNEL(128)
convolve(Rows x, const Real* weight, const Real* bias, int channels, Real* histories, Step step, Rows out, Rows before,
         Rows after) {
  int channel = min(blockIdx.x * 128 + threadIdx.x, channels - 1);
  Span span = step.spans[blockIdx.y];
  Sequence sequence = step.sequences[span.sequence];
  Real* history = histories + i64(sequence.slot) * (TAPS - 1) * channels + channel;
  float taps[TAPS], window[TAPS], offset = bias ? widen(bias[channel]) : 0;
  UNROLL for (int i = 0; i < TAPS; i++) taps[i] = widen(weight[i * channels + channel]);
  UNROLL for (int i = 1; i < TAPS; i++) window[i] = span.offset ? 0 : widen(history[(i - 1) * channels]);
  await_inputs();
  if (blockIdx.x * 128 + threadIdx.x >= channels) return;

  auto read = [&](Rows rows, int token) { return widen(rows[sequence.row + token][channel]); };
  // A product is rounded as the history would round it, so that it does not matter where a chunk ends.
  auto input = [&](int token) { return GATED ? widen(narrow(read(x, token) * read(before, token))) : read(x, token); };
  if (span.offset) {
    UNROLL for (int i = 1; i < TAPS; i++) window[i] = input(span.offset - TAPS + i);
  }
  int end = min(span.offset + SPAN_TOKENS, sequence.count);
  for (int first = span.offset; first < end; first += 16) {
    float inputs[16], gates[16];
    UNROLL for (int i = 0; i < 16; i++) inputs[i] = first + i < end ? input(first + i) : 0;
    UNROLL for (int i = 0; i < 16; i++) gates[i] = GATED && first + i < end ? read(after, first + i) : 1;
    UNROLL for (int i = 0; i < 16; i++) {
      if (first + i >= end) break;
      float y = offset;
      UNROLL for (int tap = 0; tap < TAPS; tap++) {
        window[tap] = tap + 1 < TAPS ? window[tap + 1] : inputs[i];
        y += window[tap] * taps[tap];
      }
      if (ACTIVATED) y = silu(y);
      out[sequence.row + first + i][channel] = narrow(GATED ? y * gates[i] : y);
    }
  }
  if (span.offset || sequence.has_drafts || sequence.count == 0) return;
  UNROLL for (int i = 1; i < TAPS; i++) {
    history[(i - 1) * channels] = narrow(end == sequence.count ? window[i] : input(sequence.count - TAPS + i));
  }
}
