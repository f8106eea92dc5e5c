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

struct Sequence {
  // Block tables, by layer group.
  const u32* full;
  const u32* sliding;
  // `count` is zero for one that only pads a batch to the size of a graph. Such a sequence has no blocks and no slot.
  // The rows and spans that pad a batch belong to one of them.
  int kv_len, row, count;
  int slot, has_drafts, padding;
};

// Up to SPAN_TOKENS tokens of a sequence, from its token `offset` in this step.
struct Span {
  int sequence, offset;
};

struct Step {
  const Token* tokens;
  const Sequence* sequences;
  const Span* spans;
};
