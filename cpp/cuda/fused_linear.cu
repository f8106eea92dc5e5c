// A whole `linear` for a few tokens in one launch: RMS norm, matmul and epilogue. Decoding and verifying drafts spend their
// time here.
//
// A block's WARPS warps take turns along its rows, and meet only at the end. Each keeps DEPTH tiles of weights in flight,
// and asks for the first of them before the previous kernel has finished. The matrix's shape is compiled in: a block
// lasts only microseconds, so index arithmetic would otherwise take half of its instructions. The matrix may be one part
// of a layer with OUTPUTS outputs, and writes them from FIRST_OUTPUT on.
#include "epilogue.cuh"
#include "fused_sums.cuh"
#include "lora.cuh"
#if RANKS
#include "fused_adapters.cuh"
#endif

constexpr int THREAD_OUTPUTS = ceil_div(BLOCK_WIDTH * TOKENS, THREADS);
// The tiles that are asked for before the wait. More levels would hold up the loads of the kernels that still run.
constexpr int EARLY_TILES = BITS && (!EXPERTS || KNOWS_EXPERTS) ? smaller(DEPTH, 2) : DEPTH;
constexpr int NORM_OCTETS = NORMED ? STEPS * STEP_OCTETS : 0;

// `Problem::shared_bytes` in crates/ops/src/cuda/fused_tiling.rs. The norm's weights follow it.
struct Shared {
  union {
    Ring ring;
    StagedSums sums;
  } warps[WARPS];
  Affines::Staged affines;
#if RANKS
  StagedAdapters adapters;
#endif

  INLINE float total(int token, int row) const {
    float sum = 0;
    UNROLL for (auto& warp : warps) sum += warp.sums[token][row];
    return sum;
  }

  INLINE float norm_factor(int token, float eps) const { return NORMED ? rsqrtf(total(token, ROWS) / COLUMNS + eps) : 1; }
};

// The blocks share the work.
INLINE void store_normed(const Shared& shared, Rows x, int tokens, const uint4* norm, float eps, Real* normed) {
  for (u32 at = blockIdx.x * THREADS + threadIdx.x; at < tokens * (COLUMNS / 8); at += gridDim.x * THREADS) {
    u32 token = at / (COLUMNS / 8), octet = at % (COLUMNS / 8);
    float values[8], weights[8], factor = shared.norm_factor(token, eps);
    widen_octet(values, reinterpret_cast<const uint4*>(x[token])[octet]);
    widen_octet(weights, norm[octet]);
    UNROLL for (int i = 0; i < 8; i++) values[i] *= factor * weights[i];
    reinterpret_cast<uint4*>(normed)[at] = narrow_octet(values);
  }
}

// With KEEPS_NORMED it also stores the inputs after their norm, as `normed`.
//
// With EXPERTS, `tokens` counts assignments: number i multiplies token i / top_k by matrix experts[i] of the stack, into
// output row i. The first projection lets the next kernel start only once the experts are chosen, so with KNOWS_EXPERTS
// the second need not wait to ask for their weights.
extern "C" __global__ __launch_bounds__(THREADS + ADAPTER_THREADS, RESIDENT) void
fused_linear(Matrix matrix, Rows x, int tokens, const Real* norm, float eps, Epilogue epilogue, const u32* experts,
             int top_k, Real* normed, Lora lora) {
  constexpr bool WAITS_FIRST = EXPERTS && !KNOWS_EXPERTS;
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  uint4* norm_weights = reinterpret_cast<uint4*>(&shared + 1);
  // The compiler can then drop what this launch does not use.
  epilogue.gated = GATED;
  epilogue.width = OUTPUTS;

#if RANKS
  if (threadIdx.x >= THREADS) {
    apply_adapters(shared.adapters, lora);
    return sync_threads<0, THREADS + ADAPTER_THREADS>();
  }
#endif

  if (WAITS_FIRST) await_inputs_then_continue();
  BlockShare share{tokens, 0, nullptr, 1};
  if (EXPERTS) share = share_of_expert(experts, tokens, top_k);
  if (EXPERTS && share.tokens == 0) return leave();
  // The same in every lane. Saying so keeps the loop's counters in uniform registers.
  int warp = __shfl_sync(ALL_LANES, warp_index(), 0);
  Ring& ring = shared.warps[warp].ring;
  Streams streams(ring, share, warp, matrix, x);
  Affines affines;
  affines.load(matrix, share.first_row, shared.affines);
  for (int octet = threadIdx.x; octet < NORM_OCTETS; octet += THREADS) {
    start_copy(norm_weights + octet, norm + 8 * min(octet, COLUMNS / 8 - 1), true);
  }
  UNROLL for (int slot = 0; slot < EARLY_TILES; slot++) streams.start_weights(slot / TILES, slot % TILES, slot);
  Sums sums;
  if (!WAITS_FIRST) await_inputs();
  UNROLL for (int slot = 0; slot < DEPTH; slot++) {
    if (slot % TILES == 0) streams.start_inputs(slot / TILES, slot / TILES);
    if (slot >= EARLY_TILES) streams.start_weights(slot / TILES, slot % TILES, slot);
    close_copy_group();
  }

  // A thread's outputs, each with the first of its one or two rows.
  auto each_output = [&](auto visit) {
    UNROLL for (int i = 0; i < THREAD_OUTPUTS; i++) {
      u32 at = i * THREADS + threadIdx.x, place = at % BLOCK_WIDTH;
      int token = at / BLOCK_WIDTH, column = blockIdx.x * BLOCK_WIDTH + place;
      if (token < share.tokens && column < WIDTH) visit(i, token, FIRST_OUTPUT + column, place / TILE_WIDTH * 16 + place % TILE_WIDTH);
    }
  };
  Real residuals[THREAD_OUTPUTS] = {};
  if (!EXPERTS) each_output([&](int i, int token, int column, int) { residuals[i] = epilogue.residual_at(token, column); });
  affines.stage(shared.affines);
  await_warp_copies<DEPTH - 1>();
  if (NORMED || HAS_SCALES) sync_threads<1, THREADS>();

  int slot = 0;
  _Pragma("unroll 1") for (u32 round = 0; STEPS % WARPS ? !streams.has_ended() : round < ROUNDS; round++, streams.advance()) {
    u32 chunk = 4 * streams.step + place_in_quad();
    if (COLUMNS % STEP) chunk = min(chunk, COLUMNS / CHUNK - 1);
    UNROLL for (int tile = 0; tile < TILES; tile++) {
      await_warp_copies<DEPTH - 1>();
      if (tile == 0) sums.start_round(ring.inputs[round % INPUT_SLOTS], norm_weights + streams.step * STEP_OCTETS);
      Chunk chunks[2] = {staged_chunk(ring.weights[slot], quad_index()), staged_chunk(ring.weights[slot], 8 + quad_index())};
      __syncwarp();
      int ahead = (tile + DEPTH) / TILES, next_tile = (tile + DEPTH) % TILES;
      if (next_tile == 0) streams.start_inputs(ahead, (round + ahead) % INPUT_SLOTS);
      streams.start_weights(ahead, next_tile, slot);
      close_copy_group();
      slot = TILES % DEPTH == 0 ? (tile + 1) % DEPTH : slot + 1 < DEPTH ? slot + 1 : 0;
      auto affine = [&](int half) { return affines.of_chunk(shared.affines, 2 * tile + half, chunk); };
      sums.add<decltype(affine(0))>(tile, chunks, {affine(0), affine(1)});
    }
  }
  __syncwarp();
  sums.stage(shared.warps[warp].sums);
  sync_threads<0, THREADS + ADAPTER_THREADS>();

  each_output([&](int i, int token, int column, int row) {
    float factor = shared.norm_factor(token, eps);
    auto result = [&](int row) {
      float sum = shared.total(token, row) * Sums::scale(matrix, share.first_row + matrix_row(row));
#if RANKS
      sum += shared.adapters.changes[token][row];
#endif
      return sum * factor;
    };
    epilogue.store(share.output_row(token), column, result(row), GATED ? result(row + 8) : 0, residuals[i]);
  });
  if (KEEPS_NORMED) store_normed(shared, x, tokens, norm_weights, eps, normed);
}
