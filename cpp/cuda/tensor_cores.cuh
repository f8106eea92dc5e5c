// The 16-bit matrix instruction, and the copies that feed it.
#pragma once
#include "common.cuh"

// A warp is 8 quads of 4 lanes.
INLINE int quad_index() { return lane_index() / 4; }
INLINE int place_in_quad() { return threadIdx.x % 4; }

// sums[16, 8] += a[16, 16] b[16, 8]. With q the quad and p the place in it, a lane holds
//   a:    pairs at (q, 2p), (q + 8, 2p), (q, 2p + 8), (q + 8, 2p + 8), along the row
//   b:    pairs at (2p, q), (2p + 8, q), down the column
//   sums: (q, 2p), (q, 2p + 1), (q + 8, 2p), (q + 8, 2p + 1)
INLINE void mma(float (&sums)[4], uint4 a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." REAL "." REAL ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Four 8 by 8 blocks of shared memory. Each run of 8 lanes names the rows of one.
INLINE uint4 load_blocks(const Real* row) {
  uint4 blocks;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(blocks.x), "=r"(blocks.y), "=r"(blocks.z), "=r"(blocks.w)
               : "r"(shared_address(row))
               : "memory");
  return blocks;
}

INLINE uint4 load_blocks_transposed(const Real* row) {
  uint4 blocks;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(blocks.x), "=r"(blocks.y), "=r"(blocks.z), "=r"(blocks.w)
               : "r"(shared_address(row))
               : "memory");
  return blocks;
}

// Starts copying 16 bytes into shared memory, or zeros if the source is not `present`.
INLINE void start_copy(u32 target, const void* source, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(present ? 16 : 0) : "memory");
}
INLINE void start_copy(void* target, const void* source, bool present) { start_copy(shared_address(target), source, present); }

// For 16 bytes whose neighbours will be wanted next. L2 fetches RUN bytes around them.
template <int RUN>
INLINE void start_streaming_copy(void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::%2B [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source), "n"(RUN) : "memory");
}

INLINE void start_word_copy(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

// Reads only the first `length` of the BYTES, and fills the rest with zeros.
template <int BYTES>
INLINE void start_partial_copy(void* target, const void* source, int length) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(target)), "l"(source), "n"(BYTES),
               "r"(length)
               : "memory");
}

INLINE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

INLINE void await_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Waits until the whole block has finished all but its last PENDING groups.
template <int PENDING>
INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  __syncthreads();
}

// The same for a warp.
template <int PENDING>
INLINE void await_warp_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  __syncwarp();
}
