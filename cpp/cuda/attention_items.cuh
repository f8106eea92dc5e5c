// A block's share of a work item. The query heads of one key head lie side by side for each token, so one pass over the
// entries serves them all.
#pragma once
#include "softmax.cuh"

// The block has up to MOST queries. A group of more heads than that is divided among blocks.
template <int MOST>
struct ItemShare {
  const Attention& attention;
  const Step& step;
  const Plan& plan;
  WorkItem item;
  int kv_head, slice, first_head, heads;

  // For each item.
  static INLINE int blocks(const Attention& attention) {
    return attention.kv_heads * ceil_div(attention.heads / attention.kv_heads, MOST) * SLICES;
  }

  INLINE ItemShare(const Attention& attention, const Step& step, const Plan& plan, u32 job = blockIdx.x)
      : attention(attention), step(step), plan(plan) {
    int group = attention.heads / attention.kv_heads, parts = ceil_div(group, MOST);
    int block = job % blocks(attention), part = block / SLICES % parts;
    item = plan.items[job / blocks(attention)];
    slice = block % SLICES;
    kv_head = block / SLICES / parts;
    first_head = kv_head * group + part * MOST;
    heads = min(MOST, group - part * MOST);
  }

  INLINE const u32* table() const { return attention.table(step.sequences[item.sequence]); }

  // Queries past the last token repeat it, and their results are dropped.
  INLINE int row(int query) const { return plan.order[item.first + min(query / heads, item.count - 1)]; }
  INLINE int head(int query) const { return first_head + query % heads; }
  INLINE const Real* source(int query) const { return attention.rotated_queries[row(query)] + head(query) * KEY_DIM; }

  INLINE int2 visible(int query) const {
    int own = row(query);
    const Sequence& sequence = step.sequences[step.tokens[own].sequence];
    int2 all = attention.visible_with_images(sequence, own);
    return {all.x, min(all.y, item.end)};
  }

  // The entries that some query sees. No token sees earlier ones than the first does.
  INLINE int2 present() const { return {visible(0).x, item.end}; }

  // `first_query` is the first of this lane's two.
  INLINE void store(const Softmax& softmax, int first_query) const {
    UNROLL for (int half = 0; half < 2; half++) {
      int query = first_query + 8 * half;
      float total = across_lanes<4>(softmax.total[half], Sum());
      if (query >= item.count * heads) continue;
      int own = row(query);
      if (item.partial < 0) {
        float factor = 1 / attention.denominator(head(query), softmax.top[half], total);
        int first = head(query) * VALUE_DIM + slice * SLICE;
        u32* out = reinterpret_cast<u32*>(attention.out[own] + first);
        if (attention.gate.data) {
          const Real* __restrict__ gate = attention.gate[own] + first;
          softmax.each_pair(half, [&](int i, float2 sums) {
            out[i / 2] = pair_of(sums.x * factor * sigmoid(widen(gate[i])), sums.y * factor * sigmoid(widen(gate[i + 1])));
          });
        } else {
          softmax.each_pair(half, [&](int i, float2 sums) { out[i / 2] = pair_of(sums.x * factor, sums.y * factor); });
        }
      } else {
        float* partial = plan.partial(plan.tokens[own].first_partial + item.partial, head(query));
        softmax.each_pair(half, [&](int i, float2 sums) { *reinterpret_cast<float2*>(partial + slice * SLICE + i) = sums; });
        if (slice + place_in_quad() == 0) *reinterpret_cast<float2*>(partial + VALUE_DIM) = {softmax.top[half], total};
      }
    }
  }
};
