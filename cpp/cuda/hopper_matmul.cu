// The matmul of quantised weights with tens or hundreds of tokens, or with experts, on Hopper.
//
// Each block stays on its multiprocessor and takes one job after another: ROWS rows, up to TOKENS tokens, and some steps
// of 128 columns. One warpgroup streams weights and inputs into shared memory, running ahead into the next job. Three more
// unpack 64 rows each in registers, as the first operand of `wgmma`.
//
// With RAGGED a row may end within a step, or within a pair of groups.
#include "affine_window.cuh"
#include "matmul.cuh"
#include "unpack.cuh"
#include "warpgroups.cuh"

// Whether scales and biases come through an `AffineWindow`.
#define WINDOWED (!PAIRED || RAGGED)

// Each job reads all the inputs of its columns, so fewer rows would make the L2 cache the limit.
constexpr int ROWS = 192, CONSUMER_WARPS = ROWS / 16;
// One warp of the producer moves inputs, and these threads weights.
constexpr int WEIGHT_THREADS = 96;
// The widest tile needs all the registers, and takes some of the producer's. The others declare a larger block than they
// have, which leaves registers free, so that their weights start to arrive while the kernel before is still running.
constexpr bool MOVES_REGISTERS = TOKENS == 128;
constexpr int DECLARED_THREADS = MOVES_REGISTERS ? 512 : 640;
constexpr int PRODUCER_REGISTERS = WINDOWED ? 80 : 56, CONSUMER_REGISTERS = WINDOWED ? 144 : 152;
constexpr int INPUT_BYTES = TOKENS * STEP * sizeof(Real), ROW_BYTES = STEP * BITS / 8, STAGE_BYTES = INPUT_BYTES + ROWS * ROW_BYTES;
#if !WINDOWED
// Scales and biases come 32 bytes of a row at a time, into one of two buffers. Four more bytes spread rows over the banks.
constexpr int STEP_GROUPS = STEP / GROUP, AFFINE_STEPS = 16 / STEP_GROUPS, AFFINE_PITCH = 18;

struct Affines {
  Real scales[ROWS][AFFINE_PITCH], biases[ROWS][AFFINE_PITCH];
};
#else
// In the same room, as many whole steps and whole records as fit. A job starts on a record.
constexpr int FEWEST_RECORDS = ceil_div(STEP, RECORD_COLUMNS);
constexpr int AFFINE_RECORDS = (HAS_BIASES ? 32 : 64) / sizeof(Record) / FEWEST_RECORDS * FEWEST_RECORDS;
constexpr int AFFINE_STEPS = AFFINE_RECORDS * RECORD_COLUMNS / STEP;
using Affines = AffineWindow<ROWS, AFFINE_RECORDS, 4>;
static_assert(sizeof(Affines) <= 2 * ROWS * 36);
#endif

INLINE int row_steps(const Matrix& matrix) { return RAGGED ? ceil_div(matrix.columns, STEP) : matrix.columns / STEP; }

struct HopperMatmul {
  Matrix matrix;
  // From hopper_inputs.cu.
  const u8* arranged;
  // f32 [splits, tokens, out_stride]. With `swiglu` it is silu(gate) * up instead, in the model's precision.
  void* out;
  // Null without experts. With them there is an output row for each assignment.
  const ExpertTile* tiles;
  const int* order;
  int tokens, out_stride, tile_count, splits, split_steps, swiglu;
};

struct Job {
  ExpertTile tile;
  int tile_index, row_block, split, begin, steps;
};

template <typename Visit>
INLINE void each_job(const HopperMatmul& matmul, Visit visit) {
  int row_blocks = ceil_div(matmul.matrix.rows, ROWS);
  _Pragma("unroll 1") for (int index = blockIdx.x; index < row_blocks * matmul.splits * matmul.tile_count; index += gridDim.x) {
    int tile_index = index / row_blocks / matmul.splits, split = index / row_blocks % matmul.splits;
    ExpertTile tile = {0, tile_index * TOKENS, min(TOKENS, matmul.tokens - tile_index * TOKENS)};
    if (matmul.tiles) tile = matmul.tiles[tile_index];
    // The same in every lane. Saying so keeps the loops' counters in uniform registers.
    tile.count = __shfl_sync(ALL_LANES, tile.count, 0);
    // Empty tiles come last.
    if (tile.count == 0) return;
    int begin = split * matmul.split_steps;
    visit(Job{tile, tile_index, index % row_blocks, split, begin,
              min(matmul.split_steps, row_steps(matmul.matrix) - begin)});
  }
}

// With `swiglu`, a warp has 8 rows of the gate over the 8 matching rows of the up projection.
INLINE int matrix_row(const HopperMatmul& matmul, const Job& job, int row) {
  int width = matmul.matrix.rows / 2;
  if (!matmul.swiglu) return min(job.row_block * ROWS + row, matmul.matrix.rows - 1);
  return min(job.row_block * (ROWS / 2) + row / 16 * 8 + row % 8, width - 1) + (row & 8 ? width : 0);
}

// The same, counted through the stack.
INLINE i64 stack_row(const HopperMatmul& matmul, const Job& job, int row) {
  return i64(job.tile.expert) * matmul.matrix.rows + matrix_row(matmul, job, row);
}

// A place in the ring of stages. Every thread passes through the same ones.
struct Cursor {
  int stage = 0, round = 0;

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, round++;
  }
};

struct Shared {
  u8* stages;
  Barrier* filled;
  Barrier* emptied;

  INLINE u8* inputs(Cursor at) const { return stages + at.stage * STAGE_BYTES; }
  INLINE u8* weights(Cursor at) const { return inputs(at) + INPUT_BYTES; }
  INLINE Affines& affines(u32 load) const { return reinterpret_cast<Affines*>(stages + STAGES * STAGE_BYTES)[load % 2]; }
};

INLINE void produce_inputs(const HopperMatmul& matmul, const Shared& shared) {
  await_inputs();
  Cursor at;
  each_job(matmul, [&](const Job& job) {
    const u8* source = matmul.arranged + (i64(job.tile_index) * row_steps(matmul.matrix) + job.begin) * INPUT_BYTES;
    int bytes = job.tile.count * PANEL_ROW_BYTES;
    _Pragma("unroll 1") for (int step = 0; step < job.steps; step++, at.advance()) {
      shared.emptied[at.stage].await(at.round - 1);
      if (lane_index() == 0) {
        Barrier& filled = shared.filled[at.stage];
        filled.arrive_expecting(2 * bytes);
        UNROLL for (int panel = 0; panel < INPUT_BYTES; panel += INPUT_BYTES / 2) {
          filled.start_bulk_copy(shared.inputs(at) + panel, source + step * INPUT_BYTES + panel, bytes);
        }
      }
      __syncwarp();
    }
  });
}

INLINE void start_affine_copies(const HopperMatmul& matmul, const Job& job, int step, int thread, Affines& affines) {
#if !WINDOWED
  int row_groups = matmul.matrix.columns / GROUP, group = thread % 8 * 2;
  if (group >= (job.steps - step) * STEP_GROUPS) return;
  i64 first = i64(job.tile.expert) * matmul.matrix.rows * row_groups + (job.begin + step) * STEP_GROUPS + group;
  _Pragma("unroll 1") for (int row = thread / 8; row < ROWS; row += WEIGHT_THREADS / 8) {
    i64 source = first + i64(matrix_row(matmul, job, row)) * row_groups;
    start_word_copy(&affines.scales[row][group], matmul.matrix.scales + source);
    start_word_copy(&affines.biases[row][group], matmul.matrix.biases + source);
  }
#else
  int row_records = matmul.matrix.columns / RECORD_COLUMNS, first = (job.begin + step) * STEP / RECORD_COLUMNS;
  int end = min((job.begin + min(step + AFFINE_STEPS, job.steps)) * STEP / RECORD_COLUMNS, row_records);
  _Pragma("unroll 1") for (int row = thread / 8; row < ROWS && HAS_SCALES; row += WEIGHT_THREADS / 8) {
    i64 first_record = stack_row(matmul, job, row) * row_records + first;
    affines.start_copies<8>(matmul.matrix, row, first_record, end - first, thread % 8);
  }
#endif
}

INLINE void produce_weights(const HopperMatmul& matmul, const Shared& shared, int thread) {
  constexpr int TURNS = ROWS * BITS / WEIGHT_THREADS;
  if (matmul.tiles) await_inputs();
  Cursor at, previous;
  // The last step that reads the older buffer of affines.
  Cursor older_end;
  int affine_loads = 0;
  each_job(matmul, [&](const Job& job) {
    // Or the compiler keeps each turn's share of this arithmetic from job to job, and spills.
    if constexpr (WINDOWED) asm volatile("" : "+r"(thread));
    // In units of 16 bytes, of which a row has BITS in each step.
    const uint4* first = reinterpret_cast<const uint4*>(row_words(matmul.matrix, i64(job.tile.expert) * matmul.matrix.rows));
    int row_units = matmul.matrix.columns / CHUNK * BITS / 4;
    u32 offsets[TURNS];
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      u32 unit = turn * WEIGHT_THREADS + thread;
      int row = matrix_row(matmul, job, unit / BITS);
      int start = RAGGED ? row * row_units + job.begin * BITS : (row * row_steps(matmul.matrix) + job.begin) * BITS;
      offsets[turn] = start + unit % BITS;
    }
    _Pragma("unroll 1") for (int step = 0; step < job.steps; step++, previous = at, at.advance()) {
      shared.emptied[at.stage].await(at.round - 1);
      uint4* target = reinterpret_cast<uint4*>(shared.weights(at)) + thread;
      // Past the last column the stage keeps whatever levels it had, which are all finite and meet inputs of zero.
      if (!RAGGED || (job.begin + step) * BITS + thread % BITS < row_units) {
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
          start_streaming_copy<256>(target + turn * WEIGHT_THREADS, first + step * BITS + offsets[turn]);
        }
      }
      if (step % AFFINE_STEPS == 0) {
        // The wait above covers a step that is a whole round behind.
        bool is_recent = (at.round - older_end.round) * STAGES + at.stage - older_end.stage < STAGES;
        if (affine_loads >= 2 && is_recent) shared.emptied[older_end.stage].await(older_end.round);
        older_end = previous;
        start_affine_copies(matmul, job, step, thread, shared.affines(affine_loads++));
      }
      shared.filled[at.stage].arrive_after_copies();
    }
  });
  await_inputs();
  await_own_copies();
}

// As predicated instructions. The compiler would put a branch around each, with the work that leads to it.
INLINE void store_if(bool wanted, float* target, float value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2;}" ::"r"(u32(wanted)), "l"(target), "f"(value));
}

INLINE void store_if(bool wanted, Real* target, Real value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b16 [%1], %2;}" ::"r"(u32(wanted)), "l"(target), "h"(value.bits));
}

// Where the scales and biases of this lane's chunks are, in the buffer that serves a step.
#if !WINDOWED
struct ChunkPlace {
  int group;

  INLINE ChunkPlace(const HopperMatmul&, const Job&, int step)
      : group(u32(step) % AFFINE_STEPS * STEP_GROUPS + place_in_quad() / (GROUP / 32)) {}

  INLINE u32 read(const Affines& affines, int row) const {
    return affines.scales[row][group].bits | u32(affines.biases[row][group].bits) << 16;
  }
};
#else
struct ChunkPlace {
  const HopperMatmul& matmul;
  const Job& job;
  int step;

  INLINE ChunkAffines read(const Affines& affines, int row) const {
    u32 first_step = job.begin + step - u32(step) % AFFINE_STEPS;
    u32 row_start = stack_row(matmul, job, row) * (matmul.matrix.columns / RECORD_COLUMNS);
    u32 chunk = 4 * (job.begin + step) + place_in_quad();
    if (RAGGED) chunk = min(chunk, matmul.matrix.columns / CHUNK - 1);
    return affines.of_chunk(row, row_start + first_step * STEP / RECORD_COLUMNS, chunk - 4 * first_step);
  }
};
#endif

struct Consumer {
  const HopperMatmul& matmul;
  const Shared& shared;
  // The upper of this lane's two.
  int row;
  Cursor at;
  int affine_loads = 0;

  INLINE void unpack_step(uint4 (&operands)[8], const Job& job, const Affines& affines, int step) const {
    ChunkPlace place{matmul, job, step};
    Chunk chunks[2];
    decltype(place.read(affines, row)) own[2];
    UNROLL for (int half = 0; half < 2; half++) {
      chunks[half] = staged_chunk(shared.weights(at), row + 8 * half);
      own[half] = place.read(affines, row + 8 * half);
    }
    UNROLL for (int octet = 0; octet < 4; octet++) {
      uint4 upper = unpack(chunks[0], octet, own[0]), lower = unpack(chunks[1], octet, own[1]);
      operands[2 * octet] = {upper.x, lower.x, upper.y, lower.y};
      operands[2 * octet + 1] = {upper.z, lower.z, upper.w, lower.w};
    }
  }

  // With the narrowest instruction that has room for `count` tokens. Those past it hold anything and are dropped. The
  // choice is made here, since a loop for each width would take more registers.
  template <int N = TOKENS>
  static INLINE void start_narrowest(float (&sums)[TOKENS / 8][4], const uint4 (&operands)[8], u64 inputs, int count) {
    if constexpr (N > 16 && 4 * N > TOKENS) {
      if (count <= N / 2) return start_narrowest<N / 2>(sums, operands, inputs, count);
    }
    open_mma_group();
    UNROLL for (int i = 0; i < 8; i++) start_mma<N, 0>(sums, operands[i], inputs + column_step<TOKENS>(i));
    close_mma_group();
  }

  // Unpacking one part of a step while another is multiplied is no faster.
  INLINE void run(const Job& job) {
    float sums[TOKENS / 8][4] = {}, sum_scales[2];
    UNROLL for (int half = 0; half < 2; half++) {
      sum_scales[half] = sum_scale(matmul.matrix, stack_row(matmul, job, row + 8 * half));
    }
    pin(sums);
    _Pragma("unroll 1") for (int step = 0; step < job.steps; step++, at.advance()) {
      affine_loads += step % AFFINE_STEPS == 0;
      shared.filled[at.stage].await(at.round);
      uint4 operands[8];
      unpack_step(operands, job, shared.affines(affine_loads - 1), step);
      u64 inputs = describe_panels<TOKENS>(shared.inputs(at));
      pin(operands);
      start_narrowest(sums, operands, inputs, job.tile.count);
      await_mma_groups<0>();
      pin(sums);
      if (lane_index() == 0) shared.emptied[at.stage].arrive();
    }
    UNROLL for (int i = 0; i < TOKENS / 2; i++) sums[i / 4][i % 4] *= sum_scales[i % 4 / 2];
    store(job, sums);
  }

  template <int OCTETS>
  INLINE void store(const Job& job, const float (&sums)[OCTETS][4]) const {
    int column = matmul.swiglu ? job.row_block * (ROWS / 2) + row / 16 * 8 + row % 8 : job.row_block * ROWS + row;
    int width = matmul.swiglu ? matmul.matrix.rows / 2 : matmul.matrix.rows;
    // This lane's tokens, counted from its first, and how many of the tile's are left from there.
    auto token = [](int i) { return i / 2 * 8 + i % 2; };
    int first = job.tile.first + 2 * place_in_quad(), count = column < width ? job.tile.count - 2 * place_in_quad() : 0;
    u32 out_rows[2 * OCTETS];
    UNROLL for (int i = 0; i < 2 * OCTETS; i++) out_rows[i] = first + token(i);
    if (matmul.order) {
      UNROLL for (u32& out_row : out_rows) out_row = matmul.order[min(out_row, job.tile.first + job.tile.count - 1)];
    }
    if (matmul.swiglu) {
      Real* out = static_cast<Real*>(matmul.out) + column;
      UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
        Real y = narrow(silu(sums[i / 2][i % 2]) * sums[i / 2][2 + i % 2]);
        store_if(token(i) < count, out + u64(out_rows[i]) * u32(matmul.out_stride), y);
      }
    } else {
      float* out = static_cast<float*>(matmul.out) + i64(job.split) * matmul.tokens * matmul.out_stride + column;
      int lower_count = column + 8 < width ? count : 0;
      UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
        float* upper = out + u64(out_rows[i]) * u32(matmul.out_stride);
        store_if(token(i) < count, upper, sums[i / 2][i % 2]);
        store_if(token(i) < lower_count, upper + 8, sums[i / 2][2 + i % 2]);
      }
    }
  }
};

// A pointer into shared memory that stays in a register. The compiler would rather work it out again in every step,
// from a special register that is slow to read.
template <typename T>
INLINE T* kept(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(pointer), 0)));
}

extern "C" __global__ __launch_bounds__(DECLARED_THREADS, 1) void hopper_matmul(const __grid_constant__ HopperMatmul matmul) {
  extern __shared__ uint4 memory[];
  __shared__ Barrier barriers[2 * STAGES];
  if (threadIdx.x < STAGES) {
    barriers[threadIdx.x].init(WEIGHT_THREADS + 1);
    barriers[STAGES + threadIdx.x].init(CONSUMER_WARPS);
    fence_shared_writes();
  }
  __syncthreads();
  Barrier* filled = kept(barriers);
  Shared shared{kept(first_panel(memory)), filled, filled + STAGES};
  int warp = __shfl_sync(ALL_LANES, warp_index(), 0);
  if (warp >= CONSUMER_WARPS) {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    if (warp == CONSUMER_WARPS) {
      produce_inputs(matmul, shared);
    } else {
      produce_weights(matmul, shared, threadIdx.x % 128 - 32);
    }
  } else {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    await_inputs();
    Consumer consumer{matmul, shared, 16 * warp + quad_index()};
    each_job(matmul, [&](const Job& job) { consumer.run(job); });
  }
}
