// A whole `linear` for up to 8 tokens in one launch: RMS norm, matmul and epilogue. Decoding spends its time here.
//
// A block's WARPS warps take turns along its rows. Each warp keeps DEPTH steps of weights in flight, and asks for the
// first of them before the previous kernel has finished. The matrix's shape is compiled in: a block lasts only
// microseconds, so index arithmetic would otherwise take half of its instructions. The matrix may be one part of a layer
// with OUTPUTS outputs, and writes them from FIRST_OUTPUT on.
//
// With SCALES_SUMS the matrix instruction takes bare levels. Its eight columns are then shared by the groups of a step:
// each has the inputs of its own group and zeros for the others, which leaves room for fewer tokens.
#include "epilogue.cuh"
#include "fused_inputs.cuh"
#include "unpack.cuh"

constexpr int RING = smaller(DEPTH, ROUNDS);
constexpr int THREAD_OUTPUTS = ceil_div(BLOCK_WIDTH * MOST_TOKENS, THREADS);

INLINE int chunk_index(int round) {
  int index = (round * WARPS + warp_index()) * 4 + place_in_quad();
  return OCTETS * 8 == COLUMNS ? index : min(index, COLUMNS / CHUNK - 1);
}

// A zero that cannot be known before `loaded` is. `small` is below 65,536, which the compiler cannot tell.
INLINE u32 zero_after(u32 loaded, int small) {
  u32 zero;
  asm volatile("and.b32 %0, %1, %2;" : "=r"(zero) : "r"(loaded), "r"(small >> 16));
  return zero;
}

// With KEEPS_NORMED it also stores the inputs after their norm, as `normed`.
//
// With EXPERTS, block row y multiplies token y / top_k by matrix experts[y] of the stack, into output row y. The first
// projection lets the next kernel start only once the experts are chosen, so with KNOWS_EXPERTS the second need not wait
// to ask for their weights.
extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void
fused_linear(Matrix matrix, Rows x, int tokens, const Real* norm, float eps, Epilogue epilogue, const u32* experts,
             int top_k, Real* normed) {
  constexpr bool WAITS_FIRST = EXPERTS && !KNOWS_EXPERTS;
  extern __shared__ uint4 memory[];
  __shared__ Affines::Staged affines;
  __shared__ float partial_sums[WARPS][MOST_TOKENS][ROWS + 4], partial_squares[MOST_TOKENS][WARPS];
  __shared__ alignas(8) float input_sums[ADDS_BIASES ? OCTETS / (4 * GROUP_LANES) : 1][MOST_TOKENS];
  Inputs inputs{memory, input_sums, partial_squares};

  // The compiler can then drop what this launch does not use.
  epilogue.gated = GATED;
  epilogue.width = OUTPUTS;
  if (EXPERTS) tokens = 1;
  i64 first_row = 0;
  if (EXPERTS) {
    if (WAITS_FIRST) await_inputs_then_continue();
    u32 expert = __ldcg(experts + blockIdx.y);
    if (expert == SKIPPED_EXPERT) return await_inputs();
    first_row = i64(expert) * HEIGHT;
    x.data = x[blockIdx.y / top_k];
    if (WAITS_FIRST) inputs.start_copies(x, tokens);
  }

  Affines loaded_affines;
  loaded_affines.load(matrix, first_row, affines);
  const u32* rows[2 * TILES];
  Chunk ring[RING][2 * TILES];
  UNROLL for (int i = 0; i < 2 * TILES; i++) {
    rows[i] = matrix.words + (first_row + matrix_row(8 * i + quad_index())) * (COLUMNS / CHUNK * CHUNK_WORDS);
  }
  UNROLL for (int round = 0; round < RING; round++) {
    UNROLL for (int i = 0; i < 2 * TILES; i++) ring[round][i] = load_chunk(rows[i], chunk_index(round));
    // Asking for all the rounds at once would hold up the loads of the kernels that still run. Nibbles are few enough
    // to ask for each round only once the last has come.
    if (SCALES_SUMS && BITS == 4 && !WAITS_FIRST && round + 1 < RING) {
      u32 zero = zero_after(ring[round][0].words[0], top_k);
      UNROLL for (int i = 0; i < 2 * TILES; i++) rows[i] += zero;
    }
  }
  float sum_scales[2 * TILES];
  UNROLL for (int i = 0; i < 2 * TILES; i++) {
    i64 row = first_row + matrix_row(8 * i + quad_index());
    sum_scales[i] = SCALES_SUMS ? row_scale(matrix, row) / PRODUCT_UNIT : sum_scale(matrix, row);
  }
  uint4 norm_weights[THREAD_OCTETS];
  Inputs::each_octet([&](int i, int octet) {
    if (NORMED) norm_weights[i] = reinterpret_cast<const uint4*>(norm)[min(octet, COLUMNS / 8 - 1)];
  });
  if (!WAITS_FIRST) {
    loaded_affines.stage(affines);
    await_inputs();
    inputs.start_copies(x, tokens);
  }

  Real residuals[THREAD_OUTPUTS];
  UNROLL for (int i = 0; i < THREAD_OUTPUTS; i++) {
    int at = i * THREADS + threadIdx.x, column = blockIdx.x * BLOCK_WIDTH + at % BLOCK_WIDTH;
    bool is_output = at / BLOCK_WIDTH < tokens && column < WIDTH;
    residuals[i] = is_output ? epilogue.residual_at(at / BLOCK_WIDTH, FIRST_OUTPUT + column) : Real{};
  }
  if (WAITS_FIRST) loaded_affines.stage(affines);
  await_own_copies();
  _Pragma("unroll 1") for (int token = 0; token < tokens && (NORMED || BITS); token++) inputs.prepare(token, norm_weights);
  __syncthreads();
  if (KEEPS_NORMED) inputs.store_normed(x, tokens, norm, eps, normed);

  // This lane gives column `quad_index()` its inputs, and gets the sums of two tokens in its own chunk's group.
  float sums[TILES][4] = {};
  const uint4* own_inputs = memory + min(quad_index() % MOST_TOKENS, tokens - 1) * INPUT_PITCH + place_in_quad();
  bool gives_inputs = quad_index() / MOST_TOKENS == place_in_quad() / GROUP_LANES;
  int first_token = place_in_quad() % GROUP_LANES * 2;
  uint4 operands[CHUNK_OCTETS] = {};
  _Pragma("unroll 1") for (int first = 0; first < ROUNDS; first += RING) {
    UNROLL for (int slot = 0; slot < RING; slot++) {
      int round = first + slot, step = round * WARPS + warp_index();
      if (ROUNDS % RING && round >= ROUNDS) break;
      UNROLL for (int octet = 0; octet < CHUNK_OCTETS; octet++) {
        if (gives_inputs) operands[octet] = own_inputs[(step * CHUNK_OCTETS + octet) * 4];
      }
      UNROLL for (int tile = 0; tile < TILES; tile++) {
        const Chunk &upper = ring[slot][2 * tile], &lower = ring[slot][2 * tile + 1];
        auto affine = [&](int half) { return loaded_affines.of_chunk(affines, 2 * tile + half, chunk_index(round)); };
        decltype(affine(0)) own[2] = {affine(0), affine(1)};
        float group_sums[4] = {};
        UNROLL for (int octet = 0; octet < CHUNK_OCTETS; octet++) {
          if constexpr (SCALES_SUMS) {
            multiply_octets(group_sums, level_octet(upper, octet), level_octet(lower, octet), operands[octet]);
          } else {
            multiply_octets(sums[tile], unpack(upper, octet, own[0]), unpack(lower, octet, own[1]), operands[octet]);
          }
        }
        UNROLL for (int i = 0; i < 4 && SCALES_SUMS; i++) {
          float2 factors = scale_and_bias(own[i / 2]);
          sums[tile][i] += factors.x * group_sums[i];
          if (ADDS_BIASES) sums[tile][i] += factors.y * input_sums[(4 * step + place_in_quad()) / GROUP_LANES][first_token + i % 2];
        }
      }
      if (round + RING < ROUNDS) {
        UNROLL for (int i = 0; i < 2 * TILES; i++) ring[slot][i] = load_chunk(rows[i], chunk_index(round + RING));
      }
    }
  }

  UNROLL for (int tile = 0; tile < TILES; tile++) {
    UNROLL for (int i = 0; i < 4; i++) {
      float sum = sums[tile][i] * sum_scales[2 * tile + i / 2];
      UNROLL for (int lanes = GROUP_LANES; lanes < 4; lanes *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
      partial_sums[warp_index()][first_token + i % 2][16 * tile + i / 2 * 8 + quad_index()] = sum;
    }
  }
  __syncthreads();

  UNROLL for (int i = 0; i < THREAD_OUTPUTS; i++) {
    int at = i * THREADS + threadIdx.x, token = at / BLOCK_WIDTH, place = at % BLOCK_WIDTH;
    int column = blockIdx.x * BLOCK_WIDTH + place;
    if (token >= tokens || column >= WIDTH) continue;
    int row = GATED ? place / 8 * 16 + place % 8 : place;
    float y = 0, up = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
      y += partial_sums[warp][token][row];
      if (GATED) up += partial_sums[warp][token][row | 8];
    }
    float factor = NORMED ? inputs.norm_factor(token, eps) : 1;
    epilogue.store(blockIdx.y + token, FIRST_OUTPUT + column, y * factor, up * factor, residuals[i]);
  }
}
