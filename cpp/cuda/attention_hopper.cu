// `prefill_attention` for Hopper, for heads of 64, 128 or 256 dimensions. It follows FlashAttention 3.
//
// One warpgroup streams tiles of keys and values into shared memory. Two more have 64 queries each. Each works out a
// tile's softmax while the tensor cores add in the values of the tile before.
#include "attention_items.cuh"
#include "kv_staging.cuh"
#include "warpgroups.cuh"

constexpr int QUERIES = 128;
constexpr int TILE_ENTRIES = KEY_DIM == 256 ? 64 : 128, TILE_BLOCKS = TILE_ENTRIES / BLOCK_SIZE;
constexpr int TILE_BYTES = TILE_ENTRIES * KEY_DIM * sizeof(Real), QUERY_BYTES = QUERIES * KEY_DIM * sizeof(Real);
// The three warpgroups share 504 registers a thread. Dequantising takes more than copying.
constexpr int PRODUCER_REGISTERS = KV_BITS ? 88 : 56, CONSUMER_REGISTERS = (504 - PRODUCER_REGISTERS) / 2;
constexpr int STAGES = 2;

// The barriers of STAGES tiles of keys, or of values.
struct Ring {
  Barrier filled[STAGES], emptied[STAGES];

  INLINE void await_filled(int tile) { filled[tile % STAGES].await(tile / STAGES); }

  INLINE void release(int tile) {
    if (lane_index() == 0) emptied[tile % STAGES].arrive();
  }
};

struct Shared {
  u8* queries;
  Ring& key_ring;
  Ring& value_ring;

  INLINE u8* keys(int tile) const { return queries + QUERY_BYTES + tile % STAGES * TILE_BYTES; }
  INLINE u8* values(int tile) const { return keys(tile) + STAGES * TILE_BYTES; }
};

struct TileBlocks {
  u32 ids[TILE_BLOCKS];
};

INLINE void produce(const ItemShare<QUERIES>& share, const Shared& shared, int tiles) {
  const Attention& attention = share.attention;
  const u32* table = share.table();
  int2 present = share.present();
  // A block past the end stands for the last one, with no row present.
  auto blocks_of = [&](int tile) {
    TileBlocks blocks;
    UNROLL for (int i = 0; i < TILE_BLOCKS; i++) {
      blocks.ids[i] = table[min(share.item.begin + tile * TILE_ENTRIES + i * BLOCK_SIZE, present.y - 1) / BLOCK_SIZE];
    }
    return blocks;
  };
  auto fill = [&](Ring& ring, const Entries<KEY_DIM>& entries, u8* target, int tile, const TileBlocks& blocks) {
    auto first_row = [&](int i) { return share.kv_head * attention.pool_rows + i64(blocks.ids[i]) * BLOCK_SIZE; };
    LoadedLevels<KEY_DIM> loaded[TILE_BLOCKS];
    UNROLL for (int i = 0; i < TILE_BLOCKS && KV_BITS; i++) loaded[i].load(entries, first_row(i), 0);
    ring.emptied[tile % STAGES].await(tile / STAGES - 1);
    UNROLL for (int i = 0; i < TILE_BLOCKS; i++) {
      int entry = share.item.begin + tile * TILE_ENTRIES + i * BLOCK_SIZE;
      int2 rows = {present.x - entry, present.y - entry};
      auto place = [&](int row, int octet) { return target + i * BLOCK_SIZE * PANEL_ROW_BYTES + panel_offset<TILE_ENTRIES>(row, octet); };
      if (KV_BITS) {
        loaded[i].store(rows, place);
      } else {
        start_block_copy<KEY_DIM>(entries, first_row(i), 0, rows, place);
      }
    }
    if (KV_BITS) {
      fence_shared_writes();
      ring.filled[tile % STAGES].arrive();
    } else {
      ring.filled[tile % STAGES].arrive_after_copies();
    }
  };

  // In the order of their use, which has keys a tile ahead of values.
  TileBlocks current = blocks_of(0), previous;
  await_inputs();
  _Pragma("unroll 1") for (int tile = 0; tile <= tiles; tile++) {
    TileBlocks next = blocks_of(tile + 1);
    if (tile < tiles) fill(shared.key_ring, attention.cached_keys, shared.keys(tile), tile, current);
    if (tile > 0) fill(shared.value_ring, attention.cached_values, shared.values(tile - 1), tile - 1, previous);
    previous = current;
    current = next;
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

INLINE void consume(const ItemShare<QUERIES>& share, const Shared& shared, int tiles, int consumer) {
  int thread = threadIdx.x % 128, query = 64 * consumer + thread / 32 * 16 + quad_index(), staged = 64 * consumer + thread / 2;
  int2 visible[2] = {share.visible(query), share.visible(query + 8)};
  const Real* source = share.source(staged);
  await_inputs();
  UNROLL for (int i = 0; i < KEY_DIM / 16; i++) {
    int octet = 2 * i + thread % 2;
    start_copy(shared.queries + panel_offset<QUERIES>(staged, octet), source + 8 * octet, true);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  fence_shared_writes();
  sync_warpgroup();

  Softmax softmax;
  float scores[TILE_ENTRIES / 8][4];
  uint4 weights[TILE_ENTRIES / 16];
  u64 queries = describe_panels<QUERIES>(shared.queries + 64 * consumer * PANEL_ROW_BYTES);
  auto start_scores = [&](int tile) {
    u64 keys = describe_panels<TILE_ENTRIES>(shared.keys(tile));
    open_mma_group();
    start_shared_mma<0>(scores, queries, keys);
    UNROLL for (int step = 1; step < KEY_DIM / 16; step++) {
      start_shared_mma<1>(scores, queries + column_step<QUERIES>(step), keys + column_step<TILE_ENTRIES>(step));
    }
    close_mma_group();
  };
  auto start_sums = [&](int tile) {
    u64 values = describe_panels<TILE_ENTRIES>(shared.values(tile));
    open_mma_group();
    UNROLL for (int step = 0; step < TILE_ENTRIES / 16; step++) {
      u64 rows = values + step * PANEL_ROW_BYTES;
      start_mma<smaller(KEY_DIM, 128), 1>(softmax.sums, weights[step], rows);
#if KEY_DIM == 256
      start_mma<128, 1, 16>(softmax.sums, weights[step], rows + column_step<TILE_ENTRIES>(8));
#endif
    }
    close_mma_group();
  };
  auto weigh = [&](int tile) {
    pin(scores);
    shared.key_ring.release(tile);
    softmax.weigh(scores, share.item.begin + tile * TILE_ENTRIES, visible, share.attention.scale);
    pin(scores);
    // Waiting here also keeps ptxas from moving the wait for the sums ahead of the softmax.
    if (tile + 1 < tiles) shared.key_ring.await_filled(tile + 1);
  };
  auto prepare_sums = [&] {
    UNROLL for (int step = 0; step < TILE_ENTRIES / 16; step++) weights[step] = as_operand(scores[2 * step], scores[2 * step + 1]);
    softmax.fade_sums();
    pin(weights);
    pin(softmax.sums);
  };
  // The producer cannot fence copies that are still on their way, so that falls to their readers.
  auto fence_copies = [] {
    if (!KV_BITS) fence_shared_writes();
  };

  shared.key_ring.await_filled(0);
  fence_copies();
  start_scores(0);
  await_mma_groups<0>();
  weigh(0);
  prepare_sums();
  _Pragma("unroll 1") for (int tile = 1; tile < tiles; tile++) {
    shared.value_ring.await_filled(tile - 1);
    fence_copies();
    start_scores(tile);
    start_sums(tile - 1);
    await_mma_groups<1>();
    weigh(tile);
    await_mma_groups<0>();
    pin(softmax.sums);
    shared.value_ring.release(tile - 1);
    prepare_sums();
  }
  shared.value_ring.await_filled(tiles - 1);
  fence_copies();
  start_sums(tiles - 1);
  await_mma_groups<0>();
  pin(softmax.sums);
  share.store(softmax, query);
}

extern "C" __global__ __launch_bounds__(384, 1) void
prefill_attention(const __grid_constant__ Attention attention, const __grid_constant__ Step step, const __grid_constant__ Plan plan) {
  extern __shared__ uint4 memory[];
  __shared__ Ring rings[2];
  ItemShare<QUERIES> share(attention, step, plan);
  if (share.item.count == 0) return await_inputs();
  if (threadIdx.x < 2 * STAGES) {
    rings[threadIdx.x % 2].filled[threadIdx.x / 2].init(STAGING_THREADS);
    rings[threadIdx.x % 2].emptied[threadIdx.x / 2].init(8);
  }
  __syncthreads();
  Shared shared{first_panel(memory), rings[0], rings[1]};
  int tiles = ceil_div(share.item.end - share.item.begin, TILE_ENTRIES), warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    produce(share, shared, tiles);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    consume(share, shared, tiles, warpgroup - 1);
  }
}
