// The usual head, which can stay in registers, an octet in each of HEAD_LANES lanes: 64, 128 or 256 dimensions in aligned
// rows, an RMS norm over all of them or none, and a rotation by halves of whole octets.
#pragma once
#include "attention.cuh"

constexpr int HEAD_LANES = KEY_DIM / 8;

// The whole warp takes part, whether its octet is `wanted` or not. The rounding is that of `Entries::store`.
INLINE void store_octet(const Entries<KEY_DIM>& entries, i64 row, int octet, const float (&values)[8], bool wanted) {
  if constexpr (!KV_BITS) {
    if (wanted) reinterpret_cast<uint4*>(entries.floats(row))[octet] = narrow_octet(values);
  } else {
    float high = values[0], low = values[0];
    UNROLL for (float value : values) high = fmaxf(high, value), low = fminf(low, value);
    Levels levels(-across_lanes<8>(-low, Max()), across_lanes<8>(high, Max()));
    u32 words[2] = {};
    UNROLL for (int i = 0; i < 8; i++) words[i / 4] |= levels.of(values[i]) << i % 4 * 8;
    if (!wanted) return;
    reinterpret_cast<uint2*>(entries.levels(row))[octet] = {words[0], words[1]};
    if (octet % 8 == 0) entries.store_affine(row, octet / 8, levels);
  }
}

// Does to this lane's octet what its token's heads need. A token's heads are numbered: queries, keys, then values.
struct HeadOctets {
  const Attention& attention;
  int octet, partner;
  // The identity where nothing rotates. The second half's sines are negated.
  float2 rotations[8];
  float scaling;

  // `by_pair` is from `find_rotations`.
  INLINE HeadOctets(const Attention& attention, const Token& token, const float2* by_pair)
      : attention(attention), octet(threadIdx.x % HEAD_LANES), scaling(attention.scaling(token)) {
    int pairs = attention.rope.pairs, place = 8 * octet - attention.rope.first;
    bool rotates = place >= 0 && place < 2 * pairs, is_second = place >= pairs;
    partner = lane_index() + (!rotates ? 0 : is_second ? -pairs : pairs) / 8;
    UNROLL for (int i = 0; i < 8; i++) {
      rotations[i] = rotates ? by_pair[place - (is_second ? pairs : 0) + i] : float2{1, 0};
      if (is_second) rotations[i].y = -rotations[i].y;
    }
  }

  INLINE bool is_query(int head) const { return head < attention.heads; }
  INLINE bool is_value(int head) const { return head >= attention.heads + attention.kv_heads; }
  INLINE const Norm& norm(int head) const { return is_query(head) ? attention.query_norm : attention.key_norm; }

  // Among the heads of its kind.
  INLINE int index(int head) const {
    return is_query(head) ? head : head - attention.heads - (is_value(head) ? attention.kv_heads : 0);
  }

  INLINE const uint4* source(int row, int head) const {
    const Real* heads = is_query(head) ? attention.queries[row] : is_value(head) ? attention.values[row] : attention.keys[row];
    return reinterpret_cast<const uint4*>(heads + index(head) * KEY_DIM) + octet;
  }

  INLINE uint4 norm_weights(int head) const {
    const Norm& own = norm(head);
    return own.weight ? reinterpret_cast<const uint4*>(own.weight + index(head) * own.weight_stride)[octet] : uint4{};
  }

  // The whole warp takes part.
  INLINE void prepare(float (&values)[8], int head, uint4 loaded, uint4 weights) const {
    float factors[8], squares = 0;
    widen_octet(values, loaded);
    widen_octet(factors, weights);
    UNROLL for (float value : values) squares += value * value;
    float factor = rsqrtf(across_lanes<HEAD_LANES>(squares, Sum()) / KEY_DIM + norm(head).eps);
    bool is_normed = norm(head).weight && !is_value(head);
    UNROLL for (int i = 0; i < 8; i++) {
      if (is_normed) values[i] *= factor * factors[i];
      float other = __shfl_sync(ALL_LANES, values[i], partner);
      if (!is_value(head)) values[i] = values[i] * rotations[i].x - other * rotations[i].y;
      if (is_query(head)) values[i] *= scaling;
    }
  }

  INLINE void store_query(int row, int head, const float (&values)[8]) const {
    reinterpret_cast<uint4*>(attention.rotated_queries[row] + head * KEY_DIM)[octet] = narrow_octet(values);
  }

  // Of a key or a value. The whole warp takes part.
  INLINE void cache(i64 cached_row, int head, const float (&values)[8], bool wanted) const {
    const auto& entries = is_value(head) ? attention.cached_values : attention.cached_keys;
    store_octet(entries, index(head) * attention.pool_rows + cached_row, octet, values, wanted && !is_query(head));
  }
};
