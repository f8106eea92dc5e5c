// Grouping the assignments of tokens by expert.
#include "matmul.cuh"

// One block sorts the assignments by expert, and cuts each expert's into tiles. Tiles that are left over are empty.
// The order within an expert varies from run to run, but no sum depends on it.
KERNEL(1024)
group_by_expert(const u32* experts, int assignments, int expert_count, int tile_size, int* order, ExpertTile* tiles, int tile_count) {
  extern __shared__ int counts[];
  int* cursors = counts + expert_count;
  for (int i = threadIdx.x; i < expert_count; i += 1024) counts[i] = 0;
  await_inputs();
  for (int i = threadIdx.x; i < tile_count; i += 1024) tiles[i] = {};
  __syncthreads();
  for (int i = threadIdx.x; i < assignments; i += 1024) {
    if (experts[i] != SKIPPED_EXPERT) atomicAdd(counts + experts[i], 1);
  }
  __syncthreads();
  int shift = __ffs(tile_size) - 1;  // The size is a power of two.
  for (int expert = warp_index(); expert < expert_count; expert += 32) {
    int first = 0, tile = 0, count = counts[expert];
    for (int i = lane_index(); i < expert; i += 32) first += counts[i], tile += (counts[i] + tile_size - 1) >> shift;
    first = __reduce_add_sync(ALL_LANES, first);
    tile = __reduce_add_sync(ALL_LANES, tile);
    cursors[expert] = first;
    for (int done = lane_index() << shift; done < count; done += 32 << shift) {
      tiles[tile + (done >> shift)] = {expert, first + done, min(tile_size, count - done)};
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < assignments; i += 1024) {
    if (experts[i] != SKIPPED_EXPERT) order[atomicAdd(cursors + experts[i], 1)] = i;
  }
}
