// Attention for sequences with one token in the step, including its norms, rotation and cache write.
//
// The query heads that share a key head are the rows of one matmul, so the cache is read once for all of them. The
// entries are split among up to 32 blocks, whose results a second kernel merges if there are several. The grid
// does not depend on the sequences' lengths, which lets it be replayed.
#include "attention_tiles.cuh"

// A split's sums for one head, then its largest score and its total weight.
constexpr int PARTIAL_SIZE = VALUE_DIM + 2;

INLINE int split_length(int2 visible, int splits) { return round_up(ceil_div(visible.y - visible.x, splits), TILE_ENTRIES); }

INLINE float* partial_of(float* partials, const Attention& attention, int head, int splits) {
  return partials + (i64(blockIdx.z) * attention.heads + head) * splits * PARTIAL_SIZE;
}

// Block x is a split, y a slice of up to 16 heads of one group, and z a sequence. A warp takes a quarter of each tile.
KERNEL(THREADS) decode_attention(Attention attention, Step step, float* partials) {
  extern __shared__ uint4 memory[];
  __shared__ float2 rotations[KEY_DIM / 2], warp_results[4][16];
  __shared__ Real new_key[KEY_DIM], new_value[SLICE];
  Real* queries = reinterpret_cast<Real*>(memory);
  Real* buffers = queries + 16 * KEY_PITCH;
  // The new key, then the queries, while they are being placed.
  float* raw = reinterpret_cast<float*>(buffers + STAGES * TILE_SIZE);

  Slot slot = step.slots[blockIdx.z];
  int2 visible = attention.visible(slot, 0);
  int length = split_length(visible, gridDim.x), begin = visible.x + blockIdx.x * length, end = min(begin + length, visible.y);
  if (slot.count != 1 || begin >= end) {
    // Idle blocks exit at once. The first still waits, because some block must wait for the kernel before.
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) await_inputs();
    return;
  }
  int group = attention.heads / attention.kv_heads, group_blocks = ceil_div(group, 16);
  int slice = blockIdx.y % SLICES, part = blockIdx.y / SLICES % group_blocks, kv_head = blockIdx.y / SLICES / group_blocks;
  int first_head = kv_head * group + 16 * part, heads = min(16, group - 16 * part);

  Tiles tiles{buffers, cached_keys(slot, kv_head), cached_values(slot, kv_head), slice, begin, end, slot.kv_len};
  tiles.stage_first();
  const Token& token = step.tokens[slot.row];
  if (attention.query_norm.weight && threadIdx.x * 16 < attention.query_norm.span) prefetch(attention.query_norm.weight + threadIdx.x * 16);
  if (attention.key_norm.weight && threadIdx.x * 16 < attention.key_norm.span) prefetch(attention.key_norm.weight + threadIdx.x * 16);
  find_rotations(rotations, attention.rope, token);
  float scaling = attention.scaling(token);
  for (int at = threadIdx.x; at < 16 * KEY_PITCH / 8; at += THREADS) memory[at] = {};
  await_inputs();

  const Real* key_source = attention.keys[slot.row] + kv_head * KEY_DIM;
  const Real* query_source = attention.queries[slot.row] + first_head * KEY_DIM - KEY_DIM;
  Real value[ceil_div(SLICE, THREADS)];
  UNROLL for (int i = 0; i < ceil_div(SLICE, THREADS) && !LATENT; i++) {
    value[i] = attention.values[slot.row][kv_head * VALUE_DIM + slice * SLICE + min(i * THREADS + threadIdx.x, SLICE - 1)];
  }
  // In batches whose loads all leave before the first is needed.
  for (int first = threadIdx.x, count = (1 + heads) * KEY_DIM; first < count; first += 9 * THREADS) {
    Real batch[9];
    UNROLL for (int i = 0; i < 9; i++) {
      int at = min(first + i * THREADS, count - 1);
      batch[i] = (at < KEY_DIM ? key_source : query_source)[at];
    }
    UNROLL for (int i = 0; i < 9; i++) {
      if (first + i * THREADS < count) raw[first + i * THREADS] = attention.clipped(batch[i]);
    }
  }
  UNROLL for (int i = 0; i < ceil_div(SLICE, THREADS) && !LATENT; i++) {
    if (i * THREADS + threadIdx.x < SLICE) new_value[i * THREADS + threadIdx.x] = narrow(attention.clipped(value[i]));
  }
  __syncthreads();
  // Only the last split needs the new key.
  for (int job = warp_index() + (end < visible.y); job <= heads; job += 4) {
    float* values = raw + job * KEY_DIM;
    Norm norm = job ? attention.query_norm : attention.key_norm;
    norm_and_rope(values, attention, norm, job ? first_head + job - 1 : kv_head, rotations);
    Real* target = job ? queries + (job - 1) * KEY_PITCH : new_key;
    each_dimension<KEY_DIM>(KEY_DIM, [&](int i) { target[i] = narrow(job ? values[i] * scaling : values[i]); });
  }

  Softmax softmax;
  tiles.each([&](int entry) {
    Real *keys = tiles.keys_at(entry), *values = tiles.values_at(entry);
    if (int row = slot.kv_len - entry; row < TILE_ENTRIES) {
      for (int i = threadIdx.x; i < KEY_DIM; i += THREADS) {
        keys[row * KEY_PITCH + i] = new_key[i];
        if (part + slice == 0) cached_keys(slot, kv_head)[i64(slot.kv_len) * KEY_DIM + i] = new_key[i];
      }
      for (int i = threadIdx.x; i < SLICE && !LATENT; i += THREADS) {
        values[row * VALUE_PITCH + i] = new_value[i];
        if (part == 0) cached_values(slot, kv_head)[i64(slot.kv_len) * VALUE_DIM + slice * SLICE + i] = new_value[i];
      }
      __syncthreads();
    }
    int own = 16 * warp_index();
    softmax.absorb<16>(queries, keys + own * KEY_PITCH, values + own * VALUE_PITCH, entry + own, {visible, visible}, attention.scale);
  });

  // The warps' results meet in the tiles' memory.
  constexpr int SUM_PITCH = SLICE + 2;
  static_assert(4 * 16 * SUM_PITCH * sizeof(float) <= STAGES * TILE_SIZE * sizeof(Real));
  float* warp_sums = reinterpret_cast<float*>(buffers);
  UNROLL for (int half = 0; half < 2; half++) {
    int head = quad_index() + 8 * half;
    float total = across_lanes<4>(softmax.total[half], Sum());
    if (head >= heads) continue;
    warp_results[warp_index()][head] = {softmax.top[half], total};
    softmax.each_sum(half, [&](int i, float sum) { warp_sums[(16 * warp_index() + head) * SUM_PITCH + i] = sum; });
  }
  __syncthreads();
  for (int head = warp_index(); head < heads; head += 4) {
    float top = -LARGEST, total = 0, weights[4];
    UNROLL for (int warp = 0; warp < 4; warp++) top = fmaxf(top, warp_results[warp][head].x);
    UNROLL for (int warp = 0; warp < 4; warp++) {
      weights[warp] = power_of_two(warp_results[warp][head].x - top);
      total += weights[warp] * warp_results[warp][head].y;
    }
    float* partial = partial_of(partials, attention, first_head + head, gridDim.x) + blockIdx.x * PARTIAL_SIZE;
    each_dimension<SLICE>(SLICE, [&](int i) {
      float sum = 0;
      UNROLL for (int warp = 0; warp < 4; warp++) sum += weights[warp] * warp_sums[(16 * warp + head) * SUM_PITCH + i];
      if (gridDim.x == 1) attention.store(slot.row, first_head + head, slice * SLICE + i, __fdividef(sum, total));
      partial[slice * SLICE + i] = sum;
    });
    if (slice == 0 && lane_index() < 2) partial[VALUE_DIM + lane_index()] = lane_index() ? total : top;
  }
}

// Block x is a run of dimensions, y a head and z a sequence. Each lane weighs one split.
KERNEL(THREADS) merge_splits(Attention attention, Step step, float* partials, int splits) {
  Slot slot = step.slots[blockIdx.z];
  int2 visible = attention.visible(slot, 0);
  int used = ceil_div(visible.y - visible.x, split_length(visible, splits)), dimension = blockIdx.x * THREADS + threadIdx.x;
  await_inputs();
  if (slot.count != 1) return;

  const float* partial = partial_of(partials, attention, blockIdx.y, splits);
  float2 own = {-INFINITY, 0};
  if (lane_index() < used) own = *reinterpret_cast<const float2*>(partial + lane_index() * PARTIAL_SIZE + VALUE_DIM);
  float sums[32];
  UNROLL for (int split = 0; split < 32; split++) {
    sums[split] = split < used && dimension < VALUE_DIM ? partial[split * PARTIAL_SIZE + dimension] : 0;
  }
  float weight = power_of_two(own.x - across_lanes(own.x, Max())), y = 0;
  UNROLL for (int split = 0; split < 32; split++) y += sums[split] * __shfl_sync(ALL_LANES, weight, split);
  float total = across_lanes(weight * own.y, Sum());
  if (dimension < VALUE_DIM) attention.store(slot.row, blockIdx.y, dimension, __fdividef(y, total));
}
