// How each FORMAT stores its scales and biases, as `Format` in crates/ops/src/cuda/format.rs names it.
//
// BITS is zero for a dense matrix. Otherwise a row is a little-endian stream of BITS-bit levels, and a weight is
// level * scale + bias, with a scale and a bias for each GROUP of them.
#pragma once
#include "common.cuh"

#define AFFINE 0
#define F32_AFFINE 1
#define FP8 2
#define FP8_BY_ROW 3
#define MXFP4 4
#define NVFP4 5
#define SYMMETRIC 6
#define SUPERBLOCKS 7
#define SYMMETRIC_SUPERBLOCKS 8

// For kernels that read no quantised weights.
#ifndef FORMAT
#define FORMAT AFFINE
#endif
#ifndef GROUP
#define GROUP 32
#endif

// Whether a run of 32 weights has one scale and one bias in the model's precision, which make a pair.
#define PAIRED (FORMAT == AFFINE && GROUP >= 32)
// Levels that are small floats have no bias. Integers with no stored bias have zero in the middle.
#define E4M3_LEVELS (FORMAT == FP8 || FORMAT == FP8_BY_ROW)
#define E2M1_LEVELS (FORMAT == MXFP4 || FORMAT == NVFP4)
#define FLOAT_LEVELS (E4M3_LEVELS || E2M1_LEVELS)

constexpr bool HAS_SCALES = BITS && FORMAT != FP8_BY_ROW;
constexpr bool HAS_BIASES = BITS && (FORMAT == AFFINE || FORMAT == F32_AFFINE || FORMAT == SUPERBLOCKS);

// A small float, moved to the bottom of a larger one's exponent, keeps its value but for a power of two. That holds for
// subnormal numbers too. Loading has refused E4M3's NaN.
INLINE float from_e4m3(u32 bits) { return __uint_as_float((bits & 0x80) << 24 | (bits & 0x7f) << 20) * 0x1p120f; }
INLINE float from_e2m1(u32 bits) { return __uint_as_float((bits & 8) << 28 | (bits & 7) << 22) * 0x1p126f; }
INLINE float from_e8m0(u32 bits) { return __uint_as_float(max(bits << 23, 1u << 22)); }

INLINE float from_f16(u16 bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}

// Scales are an array of records, and so are biases. A factor is what one group needs of a record.
#if FORMAT == SUPERBLOCKS || FORMAT == SYMMETRIC_SUPERBLOCKS
constexpr int RECORD_GROUPS = 256 / GROUP;

struct Record {
  u16 f16;
  signed char multipliers[RECORD_GROUPS];
};

struct Factor {
  u16 f16;
  int multiplier;
};

INLINE Factor load_factor(const Record* records, u64 group) {
  const Record& record = records[group / RECORD_GROUPS];
  return {record.f16, record.multipliers[group % RECORD_GROUPS]};
}

INLINE float decode(Factor factor) { return from_f16(factor.f16) * factor.multiplier; }
#else
#if FORMAT == AFFINE
using Factor = Real;
INLINE float decode(Factor factor) { return widen(factor); }
#elif FORMAT == SYMMETRIC
using Factor = u16;
INLINE float decode(Factor factor) { return from_f16(factor); }
#elif E2M1_LEVELS
using Factor = u8;
INLINE float decode(Factor factor) { return FORMAT == MXFP4 ? from_e8m0(factor) : from_e4m3(factor); }
#else
using Factor = float;
INLINE float decode(Factor factor) { return factor; }
#endif

constexpr int RECORD_GROUPS = 1;
using Record = Factor;
INLINE Factor load_factor(const Record* records, i64 group) { return records[group]; }
#endif

constexpr int RECORD_COLUMNS = RECORD_GROUPS * GROUP;

// A group's scale and bias. They are decoded only when they are used, so that nothing waits for the load.
struct Affine {
  Factor stored_scale, stored_bias;

  INLINE void load(const Record* scales, const Record* biases, i64 group) {
    if (HAS_SCALES) stored_scale = load_factor(scales, group);
    if (HAS_BIASES) stored_bias = load_factor(biases, group);
  }

  INLINE float scale() const { return HAS_SCALES ? decode(stored_scale) : 1; }
  INLINE float bias() const { return HAS_BIASES ? decode(stored_bias) : FLOAT_LEVELS ? 0 : -(1 << BITS) / 2 * scale(); }
};

INLINE float float_level(u32 level) { return E4M3_LEVELS ? from_e4m3(level) : from_e2m1(level); }
