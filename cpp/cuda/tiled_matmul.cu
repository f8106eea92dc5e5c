// The matmul of stored weights with tens of tokens, on tensor cores: batched decoding, short prompts and experts.
//
// A block takes 128 rows and TOKENS tokens. Its warps share the inputs through shared memory, and each streams its own
// 32 rows through registers.
#include "matmul.cuh"
#include "unpack.cuh"

constexpr int THREADS = 128;
constexpr int DEPTH = 2;
constexpr int STAGE_STEPS = BITS ? 1 : 2;
constexpr int STAGE_OCTETS = STAGE_STEPS * STEP / 8;

// A stage of a lane's four rows.
struct Weights {
  Chunk chunks[STAGE_STEPS][4];
  ChunkAffines affines[4];
};

// Past the last column it reads the last chunk again, which meets inputs of zero.
INLINE void load_weights(Weights& weights, const Matrix& matrix, const i64 (&rows)[4], int stage) {
  UNROLL for (int step = 0; step < STAGE_STEPS; step++) {
    int chunk = min((stage * STAGE_STEPS + step) * 4 + place_in_quad(), matrix.columns / CHUNK - 1);
    UNROLL for (int i = 0; i < 4; i++) {
      weights.chunks[step][i] = load_chunk(row_words(matrix, rows[i]), chunk);
      weights.affines[i].load(matrix.scales, matrix.biases, rows[i] * (matrix.columns / GROUP) + first_group(chunk));
    }
  }
}

// Odd tokens swap the halves of each 128 bytes, so that two quads reading together use different banks.
INLINE int swizzled(int token, int position) { return token * STAGE_OCTETS + (position ^ token % 2 * 4); }

KERNEL(THREADS) tiled_matmul(Matmul matmul) {
  extern __shared__ uint4 inputs[];
  __shared__ int output_rows[TOKENS];
  __shared__ const Real* input_rows[TOKENS];
  const Matrix& matrix = matmul.matrix;

  if (matmul.tiles) await_inputs();
  Share share = block_share(matmul, TOKENS);
  if (share.count == 0) return;
  int stages = ceil_div(matrix.columns, 8 * STAGE_OCTETS), split_stages = ceil_div(stages, matmul.splits);
  int begin = share.split * split_stages, end = min(begin + split_stages, stages);

  int first_row = blockIdx.x * 128 + warp_index() * 32 + quad_index();
  i64 rows[4];
  UNROLL for (int i = 0; i < 4; i++) rows[i] = share.first_row + min(first_row + 8 * i, matrix.rows - 1);
  Weights ring[DEPTH];
  UNROLL for (int slot = 0; slot < DEPTH; slot++) load_weights(ring[slot], matrix, rows, begin + slot);
  if (threadIdx.x < share.count) {
    output_rows[threadIdx.x] = output_row(matmul, share, threadIdx.x);
    input_rows[threadIdx.x] = share.x[output_rows[threadIdx.x] / matmul.top_k];
  }
  __syncthreads();
  if (!matmul.tiles) await_inputs();

  auto buffer = [&](int stage) { return inputs + stage % (DEPTH + 1) * TOKENS * STAGE_OCTETS; };
  auto stage_inputs = [&](int stage) {
    int octet = threadIdx.x % STAGE_OCTETS, column = (stage * STAGE_OCTETS + octet) * 8;
    bool present = column < matrix.columns;
    UNROLL for (int first = 0; first < TOKENS; first += THREADS / STAGE_OCTETS) {
      int token = first + threadIdx.x / STAGE_OCTETS;
      if (stage >= end || token >= share.count) break;
      start_copy(buffer(stage) + swizzled(token, staged_position(octet)), input_rows[token] + (present ? column : 0), present);
    }
    close_copy_group();
  };
  UNROLL for (int slot = 0; slot < DEPTH; slot++) stage_inputs(begin + slot);

  float sums[TOKENS / 8][2][4] = {};
  for (int first = begin; first < end; first += DEPTH) {
    UNROLL for (int slot = 0; slot < DEPTH; slot++) {
      int stage = first + slot;
      if (stage >= end) break;
      await_copies<DEPTH - 1>();
      stage_inputs(stage + DEPTH);
      Weights& weights = ring[slot];
      const uint4* staged = buffer(stage);
      UNROLL for (int octet = 0; octet < STAGE_OCTETS / 4; octet++) {
        uint4 unpacked[4];
        UNROLL for (int i = 0; i < 4; i++) {
          unpacked[i] = unpack(weights.chunks[octet / CHUNK_OCTETS][i], octet % CHUNK_OCTETS, weights.affines[i]);
        }
        // Skip empty tokens 16 at a time. An expert's tile is seldom full, but a branch for every 8 would leave too
        // little to overlap.
        UNROLL for (int tile = 0; tile < TOKENS / 8; tile++) {
          if (tile % 2 == 0 && tile > 0 && 8 * tile >= share.count) break;
          uint4 input = arrange(staged[swizzled(8 * tile + quad_index(), 4 * octet + place_in_quad())]);
          multiply_octets(sums[tile][0], unpacked[0], unpacked[1], input);
          multiply_octets(sums[tile][1], unpacked[2], unpacked[3], input);
        }
      }
      if (stage + DEPTH < end) load_weights(weights, matrix, rows, stage + DEPTH);
    }
  }

  float sum_scales[4];
  UNROLL for (int i = 0; i < 4; i++) sum_scales[i] = sum_scale(matrix, rows[i]);
  UNROLL for (int tile = 0; tile < TOKENS / 8; tile++) {
    UNROLL for (int odd = 0; odd < 2; odd++) {
      int token = 8 * tile + 2 * place_in_quad() + odd;
      if (token >= share.count) continue;
      float* out = share.out + i64(output_rows[token]) * matmul.out_stride;
      UNROLL for (int i = 0; i < 4; i++) {
        if (first_row + 8 * i < matrix.rows) {
          out[first_row + 8 * i] = sums[tile][i / 2][i % 2 * 2 + odd] * sum_scales[i];
        }
      }
    }
  }
}
