// Number types, reductions and launch ordering. No toolkit header is included: none need be installed, and a kernel
// then compiles in a fraction of a second.
//
// DTYPE is the model's precision. Structs that kernels take are mirrored in crates/ops/src/cuda/layout.rs.
#pragma once

#define F32 0
#define F16 1
#define BF16 2

#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads) void
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INFINITY __int_as_float(0x7f800000)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 ALL_LANES = 0xffffffff;
constexpr u32 SKIPPED_EXPERT = 0xffffffff;
constexpr float LARGEST = 3.402823466e38f;
constexpr float LOG2_E = 1.44269504f;

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
__device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }

#if DTYPE == F32
using Real = float;
INLINE float widen(Real x) { return x; }
INLINE Real narrow(float x) { return x; }
#else
#if DTYPE == F16
#define REAL "f16"
#else
#define REAL "bf16"
#endif

struct Real {
  u16 bits;
};

INLINE float widen(Real x) {
  float wide = __uint_as_float(u32(x.bits) << 16);
  if (DTYPE == F16) asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

INLINE Real narrow(float x) {
  Real real;
  asm("cvt.rn." REAL ".f32 %0, %1;" : "=h"(real.bits) : "f"(x));
  return real;
}

// Two numbers in a word, the first in the low half.
INLINE u32 pair_of(float first, float second) {
  u32 pair;
  asm("cvt.rn." REAL "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
INLINE float first_of(u32 pair) { return widen({u16(pair)}); }
INLINE float second_of(u32 pair) { return widen({u16(pair >> 16)}); }

INLINE void widen_octet(float (&values)[8], uint4 octet) {
  u32 pairs[4] = {octet.x, octet.y, octet.z, octet.w};
  UNROLL for (int i = 0; i < 8; i++) values[i] = i % 2 ? second_of(pairs[i / 2]) : first_of(pairs[i / 2]);
}

INLINE uint4 narrow_octet(const float (&y)[8]) {
  return {pair_of(y[0], y[1]), pair_of(y[2], y[3]), pair_of(y[4], y[5]), pair_of(y[6], y[7])};
}
#endif

// Activations, which may be some of the columns of a wider array. `data` is null for an absent input.
struct Rows {
  Real* data;
  i64 stride;
  INLINE Real* operator[](int row) const { return data + row * stride; }
};

// From compute capability 9.0 a kernel starts while those before it still run. Until it has called `await_inputs` it
// may read only what no kernel of this step writes (weights, the step's table, earlier steps' KV cache), and write only
// shared memory. Some block must call it, or the next kernel could overtake the previous one.
INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same, but later kernels start only afterwards. They may then read this kernel's inputs without waiting.
INLINE void await_inputs_then_continue() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// For a block with nothing to do, which makes room at once. Only the first waits, because some block must.
INLINE void leave() {
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) await_inputs();
}

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// For COUNT of a block's threads, in whole warps. Barrier zero is that of `__syncthreads`.
template <int BARRIER, int COUNT>
INLINE void sync_threads() {
  asm volatile("bar.sync %0, %1;" ::"n"(BARRIER), "n"(COUNT) : "memory");
}

INLINE int lane_index() { return threadIdx.x % 32; }
INLINE int warp_index() { return threadIdx.x / 32; }

struct Sum {
  INLINE float operator()(float a, float b) const { return a + b; }
};

struct Max {
  template <typename T>
  INLINE T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// Over each run of LANES lanes. All of them get the result.
template <int LANES = 32, typename T, typename Op>
INLINE T across_lanes(T value, Op op) {
  UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
    value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

template <typename T, typename Op>
INLINE T across_block(T value, T neutral, Op op) {
  __shared__ T by_warp[32];
  value = across_lanes(value, op);
  __syncthreads();
  if (lane_index() == 0) by_warp[warp_index()] = value;
  __syncthreads();
  return across_lanes(lane_index() < blockDim.x / 32 ? by_warp[lane_index()] : neutral, op);
}

// An integer that sorts as the number does, and back.
INLINE u32 ordinal(float x) {
  u32 bits = __float_as_uint(x + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}
INLINE float from_ordinal(u32 x) { return __uint_as_float(x >> 31 ? x & 0x7fffffff : ~x); }

// The largest of these has the largest value, and the first index in a tie. Zero is below them all.
INLINE u64 ranked(float value, u32 index) { return u64(ordinal(value)) << 32 | ~index; }
INLINE float value_of(u64 rank) { return from_ordinal(rank >> 32); }
INLINE u32 index_of(u64 rank) { return ~u32(rank); }

INLINE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
INLINE float silu(float x) { return x * sigmoid(x); }
INLINE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }
