// Rotates keys of WIDTH dimensions to new positions, in place. A warp takes a row.
//
// With KV_BITS, WIDTH includes the padding, and GROUP dimensions share a scale.
#include "kv_cache.cuh"
#include "rope.cuh"

KERNEL(128) shift_keys(Entries<WIDTH, GROUP> keys, int rows, Rope rope, int shift) {
  __shared__ float by_warp[4][WIDTH];
  await_inputs();
  int row = blockIdx.x * 4 + warp_index();
  if (row >= rows) return;
  float* key = by_warp[warp_index()];
  for (int i = lane_index(); i < WIDTH; i += 32) key[i] = keys.at(row, i);
  __syncwarp();
  for (int pair = lane_index(); pair < rope.pairs; pair += 32) {
    int2 at = rope.dimensions(pair);
    float2 result = rotated(key[at.x], key[at.y], rope.rotation(pair, shift));
    key[at.x] = result.x;
    key[at.y] = result.y;
  }
  __syncwarp();
  keys.store(row, 0, [&](int i) { return key[i]; });
}
