// One layer's keys or values in the pool of KV blocks. With KV_BITS they are 8-bit levels, and each group of a row has
// a scale and a bias.
#pragma once
#include "common.cuh"

constexpr int BLOCK_SIZE = 64;

INLINE i64 pool_row(const u32* table, int entry) { return i64(table[entry / BLOCK_SIZE]) * BLOCK_SIZE + entry % BLOCK_SIZE; }

// The levels of a group. Its scale and bias are rounded first, so that the levels make up for the rounding.
struct Levels {
  Real bias, scale;

  INLINE Levels(float low, float high) : bias(narrow(low)), scale(narrow((high - widen(bias)) / 255)) {}

  INLINE u32 of(float value) const {
    float level = widen(scale) == 0 ? 0 : rintf(__fdividef(value - widen(bias), widen(scale)));
    return u32(fminf(fmaxf(level, 0), 255));
  }
};

// Rows are counted through all the heads.
template <int DIM, int GROUP_DIM = DIM % 64 ? 32 : 64>
struct Entries {
  static constexpr int GROUP_SIZE = GROUP_DIM, GROUPS = ceil_div(DIM, GROUP_SIZE), PADDED = GROUPS * GROUP_SIZE;
  void* data;
  Real* scales;
  Real* biases;

  INLINE Real* floats(i64 row) const { return static_cast<Real*>(data) + row * DIM; }
  INLINE u8* levels(i64 row) const { return static_cast<u8*>(data) + row * PADDED; }

  INLINE float at(i64 row, int dimension) const {
    if (!KV_BITS) return widen(floats(row)[dimension]);
    i64 group = row * GROUPS + dimension / GROUP_SIZE;
    return levels(row)[dimension] * widen(scales[group]) + widen(biases[group]);
  }

  INLINE void store_affine(i64 row, int group, const Levels& levels) const {
    scales[row * GROUPS + group] = levels.scale;
    biases[row * GROUPS + group] = levels.bias;
  }

  // A warp writes COUNT dimensions from `first`, which starts a group. `value` takes an index below COUNT.
  template <int COUNT = DIM, typename Value>
  INLINE void store(i64 row, int first, Value value) const {
    if (!KV_BITS) {
      UNROLL for (int start = 0; start < COUNT; start += 32) {
        if (int i = start + lane_index(); i < COUNT) floats(row)[first + i] = narrow(value(i));
      }
    } else {
      UNROLL for (int start = 0; start < COUNT; start += GROUP_SIZE) {
        float own[GROUP_SIZE / 32], high = -INFINITY, low = INFINITY;
        UNROLL for (int part = 0; part < GROUP_SIZE / 32; part++) {
          int i = start + 32 * part + lane_index();
          own[part] = i < COUNT ? value(i) : 0;
          high = fmaxf(high, own[part]);
          low = fminf(low, own[part]);
        }
        Levels group(-across_lanes(-low, Max()), across_lanes(high, Max()));
        UNROLL for (int part = 0; part < GROUP_SIZE / 32; part++) levels(row)[first + start + 32 * part + lane_index()] = group.of(own[part]);
        if (lane_index() == 0) store_affine(row, (first + start) / GROUP_SIZE, group);
      }
    }
  }
};
