// Finding the k-th largest value with a block of 1024 threads, and no sort.
#pragma once
#include "common.cuh"

// The block visits `count` values, a multiple of four.
template <typename Visit>
INLINE void each_value(const float* values, int count, Visit visit) {
  _Pragma("unroll 4") for (int i = 4 * threadIdx.x; i < count; i += 4 * 1024) {
    float4 four = *reinterpret_cast<const float4*>(values + i);
    visit(four.x), visit(four.y), visit(four.z), visit(four.w);
  }
}

// Finds it a byte at a time. It must be at least `floor`.
__device__ float kth_largest(const float* values, int count, int k, float floor) {
  __shared__ int histogram[256], found_digit, found_k;
  u32 prefix = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    __syncthreads();
    if (threadIdx.x < 256) histogram[threadIdx.x] = 0;
    __syncthreads();
    each_value(values, count, [&](float value) {
      if (value >= floor && ordinal(value) >> shift >> 8 == prefix) {
        atomicAdd(histogram + (ordinal(value) >> shift & 255), 1);
      }
    });
    __syncthreads();
    if (threadIdx.x < 256 && histogram[threadIdx.x]) {
      int above = 0;
      for (int digit = threadIdx.x + 1; digit < 256; digit++) above += histogram[digit];
      if (above < k && k <= above + histogram[threadIdx.x]) found_digit = threadIdx.x, found_k = k - above;
    }
    __syncthreads();
    prefix = prefix << 8 | found_digit;
    k = found_k;
  }
  return from_ordinal(prefix);
}
