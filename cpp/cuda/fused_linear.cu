// A whole `linear` for up to 8 tokens in one launch: RMS norm, matmul and epilogue. Decoding spends its time here.
//
// A block takes TILES tiles of 16 rows, and its WARPS warps take turns along them. Each warp keeps DEPTH steps of
// weights in flight, and asks for the first of them before the previous kernel has finished. The matrix is HEIGHT by
// COLUMNS: a block lasts only microseconds, so index arithmetic would otherwise take half of its instructions.
// It may be one part of a layer with OUTPUTS outputs, and writes them from FIRST_OUTPUT on.
#include "affine_window.cuh"
#include "epilogue.cuh"
#include "unpack.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int ROWS = 16 * TILES;
constexpr int ROUNDS = ceil_div(COLUMNS, STEP * WARPS);
constexpr int RING = smaller(DEPTH, ROUNDS);
// Past the last column the inputs are zeros, and the last chunk of weights is read again.
constexpr int OCTETS = ROUNDS * WARPS * STEP / 8;
constexpr int THREAD_OCTETS = ceil_div(OCTETS, THREADS);
// The pitch spreads a warp's reads over the banks.
constexpr int INPUT_PITCH = round_up(OCTETS, 8) + 4;
constexpr int THREAD_OUTPUTS = ceil_div(ROWS * 8, THREADS);

// A gated tile is 8 rows of the gate over the 8 matching rows of the up projection.
constexpr int WIDTH = GATED ? HEIGHT / 2 : HEIGHT, BLOCK_WIDTH = GATED ? ROWS / 2 : ROWS;

INLINE u32 matrix_row(u32 row) {
  u32 column = blockIdx.x * BLOCK_WIDTH + (GATED ? row / 16 * 8 + row % 8 : row);
  return (WIDTH % BLOCK_WIDTH ? min(column, WIDTH - 1) : column) + (GATED && row & 8 ? WIDTH : 0);
}

INLINE int chunk_index(int round) {
  int index = (round * WARPS + warp_index()) * 4 + place_in_quad();
  return OCTETS * 8 == COLUMNS ? index : min(index, COLUMNS / CHUNK - 1);
}

// The block's scales and biases go through shared memory: in place, a warp would fetch them two bytes at a time from
// eight cache lines. `of_chunk` gives those of a lane's row `i`.
#if PAIRED
struct Affines {
  static constexpr int GROUPS = BITS ? COLUMNS / GROUP : 0;
  struct alignas(16) Staged {
    u32 pairs[ROWS][round_up(GROUPS, 8) + 4];
  };
  static constexpr int RUN = GROUPS % 8 == 0 ? 8 : GROUPS % 4 == 0 ? 4 : GROUPS % 2 == 0 ? 2 : 1;
  static constexpr int ROW_RUNS = BITS ? GROUPS / RUN : 1, COUNT = ceil_div(ROWS * ROW_RUNS, THREADS);
  struct alignas(2 * RUN) Run {
    u16 bits[RUN];
  };
  Run scales[COUNT], biases[COUNT];

  INLINE void load(const Matrix& matrix, i64 first_row, Staged&) {
    UNROLL for (int i = 0; i < COUNT && BITS; i++) {
      u32 at = min(i * THREADS + threadIdx.x, ROWS * ROW_RUNS - 1);
      i64 source = (first_row + matrix_row(at / ROW_RUNS)) * ROW_RUNS + at % ROW_RUNS;
      scales[i] = reinterpret_cast<const Run*>(matrix.scales)[source];
      biases[i] = reinterpret_cast<const Run*>(matrix.biases)[source];
    }
  }

  INLINE void stage(Staged& staged) const {
    UNROLL for (int i = 0; i < COUNT && BITS; i++) {
      u32 at = i * THREADS + threadIdx.x;
      if (at >= ROWS * ROW_RUNS) break;
      UNROLL for (int j = 0; j < RUN; j++) {
        staged.pairs[at / ROW_RUNS][at % ROW_RUNS * RUN + j] = scales[i].bits[j] | u32(biases[i].bits[j]) << 16;
      }
    }
  }

  INLINE void await() const { __syncthreads(); }

  INLINE u32 of_chunk(const Staged& staged, int i, int chunk) const {
    return BITS ? staged.pairs[8 * i + quad_index()][first_group(chunk)] : 0;
  }
};
#else
struct Affines {
  static constexpr int RECORDS = COLUMNS / RECORD_COLUMNS, LANES = THREADS / ROWS;
  using Staged = AffineWindow<ROWS, RECORDS, 16>;
  u32 first_records[2 * TILES];

  INLINE void load(const Matrix& matrix, i64 first_row, Staged& staged) {
    auto first_record = [&](u32 row) { return (first_row + matrix_row(row)) * RECORDS; };
    u32 row = threadIdx.x / LANES;
    staged.start_copies<LANES>(matrix, row, first_record(row), RECORDS, threadIdx.x % LANES);
    UNROLL for (int i = 0; i < 2 * TILES; i++) first_records[i] = first_record(8 * i + quad_index());
  }

  INLINE void stage(Staged&) const { close_copy_group(); }
  INLINE void await() const { await_copies<0>(); }

  INLINE ChunkAffines of_chunk(const Staged& staged, int i, int chunk) const {
    return staged.of_chunk(8 * i + quad_index(), first_records[i], chunk);
  }
};
#endif

INLINE void load_octets(uint4 (&octets)[THREAD_OCTETS], const Real* vector) {
  UNROLL for (int i = 0; i < THREAD_OCTETS; i++) {
    int octet = i * THREADS + threadIdx.x;
    octets[i] = octet < COLUMNS / 8 ? reinterpret_cast<const uint4*>(vector)[octet] : uint4{};
  }
}

// With EXPERTS, block row y multiplies token y / top_k by matrix experts[y] of the stack, into output row y.
extern "C" __global__ __launch_bounds__(THREADS, 1) void
fused_linear(Matrix matrix, Rows x, int tokens, const Real* norm, float eps, Epilogue epilogue, const u32* experts,
             int top_k) {
  extern __shared__ uint4 inputs[];
  __shared__ Affines::Staged affines;
  __shared__ float partial_sums[WARPS][8][ROWS + 4], partial_squares[8][WARPS];

  // The compiler can then drop what this launch does not use.
  epilogue.gated = GATED;
  epilogue.width = OUTPUTS;
  if (EXPERTS) tokens = 1;
  i64 first_row = 0;
  if (EXPERTS) {
    await_inputs();
    if (experts[blockIdx.y] == SKIPPED_EXPERT) return;
    first_row = i64(experts[blockIdx.y]) * HEIGHT;
    x.data = x[blockIdx.y / top_k];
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
  }
  float sum_scales[2 * TILES];
  UNROLL for (int i = 0; i < 2 * TILES; i++) {
    sum_scales[i] = sum_scale(matrix, first_row + matrix_row(8 * i + quad_index()));
  }
  uint4 norm_weights[THREAD_OCTETS];
  if (NORMED) load_octets(norm_weights, norm);
  if (!EXPERTS) {
    loaded_affines.stage(affines);
    await_inputs();
  }

  Real residuals[THREAD_OUTPUTS];
  UNROLL for (int i = 0; i < THREAD_OUTPUTS; i++) {
    int at = i * THREADS + threadIdx.x, column = blockIdx.x * BLOCK_WIDTH + at % ROWS;
    bool is_output = at / ROWS < tokens && column < WIDTH;
    residuals[i] = is_output ? epilogue.residual_at(at / ROWS, FIRST_OUTPUT + column) : Real{};
  }

  // The norm's divisor is common to a token's whole sum, so it is applied at the end and nothing waits for it.
  _Pragma("unroll 1") for (int token = 0; token < tokens; token++) {
    uint4 octets[THREAD_OCTETS];
    load_octets(octets, x[token]);
    float squares = 0;
    UNROLL for (int i = 0; i < THREAD_OCTETS; i++) {
      uint4 v = NORMED ? weigh(octets[i], norm_weights[i], squares) : octets[i];
      int octet = i * THREADS + threadIdx.x;
      if (octet < OCTETS) inputs[token * INPUT_PITCH + staged_position(octet)] = arrange(v);
    }
    if (NORMED) partial_squares[token][warp_index()] = across_lanes(squares, Sum());
  }
  if (EXPERTS) loaded_affines.stage(affines);
  loaded_affines.await();

  float sums[TILES][4] = {};
  const uint4* own_inputs = inputs + min(quad_index(), tokens - 1) * INPUT_PITCH + place_in_quad();
  _Pragma("unroll 1") for (int first = 0; first < ROUNDS; first += RING) {
    UNROLL for (int slot = 0; slot < RING; slot++) {
      int round = first + slot;
      if (ROUNDS % RING && round >= ROUNDS) break;
      decltype(loaded_affines.of_chunk(affines, 0, 0)) affine[2 * TILES];
      UNROLL for (int i = 0; i < 2 * TILES; i++) affine[i] = loaded_affines.of_chunk(affines, i, chunk_index(round));
      UNROLL for (int octet = 0; octet < CHUNK_OCTETS; octet++) {
        uint4 input = own_inputs[((round * WARPS + warp_index()) * CHUNK_OCTETS + octet) * 4];
        UNROLL for (int i = 0; i < 2 * TILES; i += 2) {
          uint4 upper = unpack(ring[slot][i], octet, affine[i]), lower = unpack(ring[slot][i + 1], octet, affine[i + 1]);
          multiply_octets(sums[i / 2], upper, lower, input);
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
      partial_sums[warp_index()][2 * place_in_quad() + i % 2][16 * tile + i / 2 * 8 + quad_index()] = sum;
    }
  }
  __syncthreads();

  UNROLL for (int i = 0; i < THREAD_OUTPUTS; i++) {
    int at = i * THREADS + threadIdx.x, token = at / ROWS, place = at % ROWS;
    int column = blockIdx.x * BLOCK_WIDTH + place;
    if (token >= tokens || place >= BLOCK_WIDTH || column >= WIDTH) continue;
    int row = GATED ? place / 8 * 16 + place % 8 : place;
    float y = 0, up = 0, squares = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
      y += partial_sums[warp][token][row];
      if (GATED) up += partial_sums[warp][token][row | 8];
      if (NORMED) squares += partial_squares[token][warp];
    }
    float factor = NORMED ? rsqrtf(squares / COLUMNS + eps) : 1;
    epilogue.store(blockIdx.y + token, FIRST_OUTPUT + column, y * factor, up * factor, residuals[i]);
  }
}
