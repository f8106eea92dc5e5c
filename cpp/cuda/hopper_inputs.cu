// Lays out the inputs of `hopper_matmul` as they must lie in its shared memory, so that the copy engine can move them as
// they are: [tiles of tokens, steps, a matrix of panels], with the columns in the order that unpacking the weights gives.
#include "chunks.cuh"
#include "matmul.cuh"
#include "warpgroups.cuh"

// A job is the same octet of a step's four chunks.
struct Job {
  uint4 octets[4];

  // A RAGGED row ends within a step. Past its last column the inputs are zeros.
  INLINE void load(const Real* row, int job, int columns) {
    UNROLL for (int chunk = 0; chunk < 4; chunk++) {
      int octet = job / 4 * 16 + 4 * chunk + job % 4;
      octets[chunk] = RAGGED && 8 * octet >= columns ? uint4{} : reinterpret_cast<const uint4*>(row)[octet];
    }
  }

  INLINE void store(u8* arranged, int tile_size, int steps, int tile, int token, int job) {
    UNROLL for (uint4& v : octets) v = arrange(v);
    u8* panel = arranged + ((i64(tile) * steps + job / 4) * 2 + job % 4 / 2) * tile_size * PANEL_ROW_BYTES;
    auto unit = [&](int pair) { return reinterpret_cast<uint4*>(panel + panel_offset<0>(token, job % 2 * 4 + pair)); };
    *unit(0) = {octets[0].x, octets[1].x, octets[2].x, octets[3].x};
    *unit(1) = {octets[0].y, octets[1].y, octets[2].y, octets[3].y};
    *unit(2) = {octets[0].z, octets[1].z, octets[2].z, octets[3].z};
    *unit(3) = {octets[0].w, octets[1].w, octets[2].w, octets[3].w};
  }
};

INLINE u32 normed(u32 x, u32 weights, float factor) {
  return pair_of(first_of(x) * (factor * first_of(weights)), second_of(x) * (factor * second_of(weights)));
}

// Block x is a token. `norm` is an RMS norm's weights, or null.
KERNEL(128) arrange_tokens(Rows x, int steps, int tile_size, const Real* norm, float eps, u8* arranged, int columns) {
  if (!RAGGED) columns = steps * STEP;
  int index = blockIdx.y * 128 + threadIdx.x, clamped = min(index, 4 * steps - 1);
  Job job, weights;
  if (norm) weights.load(norm, clamped, columns);
  await_inputs();
  job.load(x[blockIdx.x], clamped, columns);
  if (norm) {
    float squares = 0;
    _Pragma("unroll 4") for (int at = threadIdx.x; at < columns / 8; at += 128) {
      uint4 v = reinterpret_cast<const uint4*>(x[blockIdx.x])[at];
      u32 pairs[4] = {v.x, v.y, v.z, v.w};
      UNROLL for (u32 pair : pairs) squares += first_of(pair) * first_of(pair) + second_of(pair) * second_of(pair);
    }
    float factor = rsqrtf(across_block(squares, 0.0f, Sum()) / columns + eps);
    UNROLL for (int chunk = 0; chunk < 4; chunk++) {
      uint4 v = job.octets[chunk], w = weights.octets[chunk];
      job.octets[chunk] = {normed(v.x, w.x, factor), normed(v.y, w.y, factor), normed(v.z, w.z, factor), normed(v.w, w.w, factor)};
    }
  }
  if (index == clamped) job.store(arranged, tile_size, steps, blockIdx.x / tile_size, blockIdx.x % tile_size, index);
}

// Block x is a tile of an expert's assignments, whose jobs the blocks along y share.
KERNEL(256) arrange_assignments(Rows x, int steps, int tile_size, const ExpertTile* tiles, const int* order,
                                int top_k, u8* arranged, int columns) {
  await_inputs();
  ExpertTile tile = tiles[blockIdx.x];
  for (int index = blockIdx.y * 256 + threadIdx.x; index < tile.count * 4 * steps; index += gridDim.y * 256) {
    int token = index / (4 * steps);
    Job job;
    job.load(x[order[tile.first + token] / top_k], index % (4 * steps), columns);
    job.store(arranged, tile_size, steps, blockIdx.x, token, index % (4 * steps));
  }
}
