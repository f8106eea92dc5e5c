// With RANKS, ADAPTER_WARPS more warps in each block of `fused_linear` do the second half of LoRA for its rows while the others
// multiply. That saves a launch, and hides their chain of loads.
//
// No adapter has more than that many, or a scale or a bias, and each of its spans starts on a multiple of four.
#pragma once
#include "fused_rows.cuh"
#include "lora.cuh"

struct StagedAdapters {
  // The sum of the splits of `Lora::low`. Like `changes`, it still lacks the divisor of any norm.
  alignas(16) float low[TOKENS][RANKS];
  alignas(16) float changes[TOKENS][ROWS];
};

// Four rows of the block, for one token.
struct AdaptedRun {
  static constexpr int STEP_RANKS = 16, TOKEN_RUNS = ROWS / 4;
  int token, row, stride, first_rank, ranks;
  const Real* up;
  uint2 weights[STEP_RANKS];

  INLINE void load_weights(int skipped) {
    UNROLL for (int i = 0; i < STEP_RANKS; i++) {
      if (skipped + i < ranks) weights[i] = *reinterpret_cast<const uint2*>(up + i64(skipped + i) * stride);
    }
  }

  // Reads only weights and the step's table.
  INLINE void prepare(const Lora& lora, u32 index) {
    token = index / TOKEN_RUNS, row = index % TOKEN_RUNS * 4, ranks = 0;
    u32 slot = token < lora.rows ? lora.slots[token] : 0;
    if (slot == 0 || slot >= lora.slot_count) return;
    Adapter adapter = lora.adapters[slot];
    if (!adapter.down) return;
    int column = FIRST_OUTPUT + matrix_row(row) / 4 * 4;
    LoraSpan span = span_of(lora, adapter, column);
    stride = span.end - span.begin, first_rank = span.first_rank, ranks = span.ranks;
    up = span.up + column - span.begin;
    load_weights(0);
  }

  INLINE void multiply(StagedAdapters& staged) {
    float4 sum = {};
    _Pragma("unroll 1") for (int skipped = 0; skipped < ranks; skipped += STEP_RANKS) {
      if (skipped > 0) load_weights(skipped);
      UNROLL for (int i = 0; i < STEP_RANKS; i++) {
        if (skipped + i >= ranks) break;
        float low = staged.low[token][first_rank + skipped + i];
        sum.x += low * first_of(weights[i].x), sum.y += low * second_of(weights[i].x);
        sum.z += low * first_of(weights[i].y), sum.w += low * second_of(weights[i].y);
      }
    }
    *reinterpret_cast<float4*>(&staged.changes[token][row]) = sum;
  }
};

INLINE void stage_low(StagedAdapters& staged, const Lora& lora, u32 thread) {
  constexpr int BATCH = 8;
  _Pragma("unroll 1") for (u32 at = 4 * thread; at < lora.rows * RANKS; at += 4 * ADAPTER_THREADS) {
    float4 sum = {};
    _Pragma("unroll 1") for (int first = 0; first < lora.splits; first += BATCH) {
      const float* low = low_row(lora, first, at / RANKS) + at % RANKS;
      float4 parts[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        parts[i] = first + i < lora.splits ? *reinterpret_cast<const float4*>(low + i * lora.rows * lora.pitch) : float4{};
      }
      UNROLL for (float4 part : parts) sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    *reinterpret_cast<float4*>(&staged.low[at / RANKS][at % RANKS]) = sum;
  }
}

INLINE void apply_adapters(StagedAdapters& staged, const Lora& lora) {
  u32 thread = threadIdx.x - THREADS;
  prefetch_tables(lora);
  AdaptedRun run;
  run.prepare(lora, thread);
  await_inputs();
  stage_low(staged, lora, thread);
  sync_threads<2, ADAPTER_THREADS>();
  _Pragma("unroll 1") for (u32 index = thread; index < lora.rows * AdaptedRun::TOKEN_RUNS; index += ADAPTER_THREADS) {
    if (index > thread) run.prepare(lora, index);
    run.multiply(staged);
  }
}
