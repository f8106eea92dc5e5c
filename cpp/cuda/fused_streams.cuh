// How a warp of `fused_linear` streams its steps of the weights and the inputs through shared memory of its own.
#pragma once
#include "fused_rows.cuh"

// In each round, a warp takes one step of every tile.
constexpr int STEPS = ceil_div(COLUMNS, STEP), ROUNDS = ceil_div(STEPS, WARPS), STEP_OCTETS = STEP / 8;
// It has DEPTH tiles on their way, and the inputs of each round that starts among them.
constexpr int INPUT_SLOTS = ceil_div(DEPTH, TILES);
constexpr int ROW_WORDS = COLUMNS / CHUNK * CHUNK_WORDS, STEP_WORDS = 4 * CHUNK_WORDS;

using StagedInputs = uint4[TOKENS][STEP_OCTETS];

struct Ring {
  alignas(16) u32 weights[DEPTH][16 * STEP_WORDS];
  StagedInputs inputs[INPUT_SLOTS];
};

// Spreads over the banks both a run of octets and the same octet of eight chunks.
INLINE u32 swizzled(u32 token, u32 octet) { return BITS ? octet ^ (octet / 8 + token % 2 * 2) : octet; }

// A round is named by how far it is `ahead`, which leaves the compiler only constants to add to these addresses. Past the
// last column, both weights and inputs are zeros.
struct Streams {
  // What a lane copies in one turn.
  static constexpr int UNIT_WORDS = ROW_WORDS % 4 ? 1 : 4, TURNS = ceil_div(16 * STEP_WORDS, 32 * UNIT_WORDS);
  Ring& ring;
  const BlockShare& share;
  int step;
  const u32* weights[TURNS];
  Rows inputs;
  // In shared memory.
  u32 input_target;

  static INLINE u32 word_of(int turn) { return (32 * turn + threadIdx.x % 32) * UNIT_WORDS; }
  static INLINE int column_of(int turn) { return blockIdx.x * BLOCK_WIDTH + word_of(turn) / STEP_WORDS % TILE_WIDTH; }
  static INLINE u32 first_token() { return threadIdx.x % 32 / STEP_OCTETS; }
  static INLINE u32 own_octet() { return threadIdx.x % STEP_OCTETS; }

  INLINE Streams(Ring& ring, const BlockShare& share, int step, const Matrix& matrix, Rows x) : ring(ring), share(share), step(step) {
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      i64 row = share.first_row + column_of(turn) + word_of(turn) / STEP_WORDS / TILE_WIDTH * WIDTH;
      weights[turn] = matrix.words + row * ROW_WORDS + step * STEP_WORDS + word_of(turn) % STEP_WORDS;
    }
    inputs = {x[EXPERTS ? 0 : first_token()] + step * STEP + 8 * own_octet(), x.stride};
    input_target = shared_address(&ring.inputs[0][first_token()][swizzled(first_token(), own_octet())]);
    // Or the compiler works them out after the wait, where every instruction delays the step.
    asm volatile("" : "+l"(inputs.data), "+r"(input_target));
  }

  INLINE bool has(int ahead) const { return ahead == 0 || (ahead < ROUNDS && step + ahead * WARPS < STEPS); }
  INLINE bool has_ended() const { return step >= STEPS; }

  INLINE void advance() {
    step += WARPS, inputs.data += WARPS * STEP;
    UNROLL for (auto& source : weights) source += WARPS * STEP_WORDS;
  }

  INLINE void start_weights(int ahead, int tile, int slot) const {
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      bool is_row = WIDTH % BLOCK_WIDTH == 0 || column_of(turn) + tile * TILE_WIDTH < WIDTH;
      if (!is_row || !has(ahead) || word_of(turn) >= 16 * STEP_WORDS) continue;
      u32* target = ring.weights[slot] + word_of(0) + 32 * UNIT_WORDS * turn;
      const u32* source = weights[turn] + (ahead * WARPS * STEP_WORDS + tile * TILE_WIDTH * ROW_WORDS);
      if (COLUMNS % STEP && (step + ahead * WARPS) * STEP_WORDS + word_of(turn) % STEP_WORDS >= ROW_WORDS) {
        UNROLL for (int word = 0; word < UNIT_WORDS; word++) target[word] = 0;
      } else if (UNIT_WORDS == 4) {
        start_streaming_copy<128>(target, source);
      } else {
        start_word_copy(target, source);
      }
    }
  }

  INLINE void start_inputs(int ahead, int slot) const {
    if (!has(ahead)) return;
    UNROLL for (int skipped = 0; skipped < TOKENS; skipped += 32 / STEP_OCTETS) {
      if (skipped > 0 && skipped >= share.tokens) break;
      int token = first_token() + skipped;
      bool exists = COLUMNS % STEP == 0 || (step + ahead * WARPS) * STEP + 8 * own_octet() < COLUMNS;
      const Real* source = inputs[EXPERTS ? share.input_row(min(token, share.tokens - 1)) : skipped] + ahead * WARPS * STEP;
      u32 target = input_target + (slot * TOKENS + skipped) * STEP_OCTETS * sizeof(uint4);
      if (token < share.tokens) start_copy(target, source, exists);
    }
  }
};
