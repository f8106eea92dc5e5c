// The table that describes a step. Whatever differs between two steps of the same size is here, so that a CUDA
// graph can be replayed.
#pragma once
#include "common.cuh"

constexpr int SPAN_TOKENS = 64;

struct Token {
  // Where an earlier step sampled it, or null if `id` is known.
  const u32* sampled;
  u32 id;
  int sequence;
  int position[3];
  int padding;
};

// One sequence at one layer: its two cache arrays, and its rows of the batch.
struct Slot {
  void* first;
  void* second;
  int capacity, kv_len, row, count;
};

// Up to SPAN_TOKENS tokens of a sequence, from its token `offset` in this step.
struct Span {
  int sequence, offset;
};

struct Step {
  const Token* tokens;
  // Of one layer, by sequence.
  const Slot* slots;
  const Span* spans;
};
