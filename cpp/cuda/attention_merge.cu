// Joins each token's partial results by log-sum-exp.
#include "attention_plan.cuh"

// Of the block's token.
INLINE int count_partials(const Attention& attention, const Step& step, const Plan& plan) {
  int row = blockIdx.x;
  TokenPlan own_plan = plan.of(row);
  Sequence sequence = step.sequences[SPARSE || plan.tokens ? step.tokens[row].sequence : row];
  int count = own_plan.item_partials;
  if ((SPARSE ? sequence.count > 0 : sequence.count == 1) && plan.decode_splits > 0 && plan.decode_splits + count > 1) {
    int2 visible = attention.visible(sequence, SPARSE ? row - sequence.row : 0);
    Splits splits = plan.splits_of(own_plan, visible);
    count += ceil_div(visible.y - splits.begin, splits.length);
  }
  return count;
}

// Block x is a token. A warp takes 32 * WIDTH dimensions of one head, and loads BATCH partial results at a time.
template <int WIDTH, int BATCH>
INLINE void merge_partials(const Attention& attention, const Plan& plan, int count) {
  constexpr int RUNS = ceil_div(VALUE_DIM, 32 * WIDTH);
  struct alignas(4 * WIDTH) Sums {
    float of[WIDTH];
  };
  int row = blockIdx.x, job = blockIdx.y * 4 + warp_index(), head = job / RUNS;
  int dimension = (job % RUNS * 32 + lane_index()) * WIDTH;
  TokenPlan own_plan = plan.of(row);
  await_inputs();
  if (count == 0 || head >= attention.heads) return;

  float top = -LARGEST, total = 0, y[WIDTH] = {};
  for (int first = 0; first < count; first += BATCH) {
    const float* partial = plan.partial(own_plan.first_partial + first, head);
    int present = min(BATCH, count - first);
    // Each lane weighs one partial result.
    float2 own = {-INFINITY, 0};
    if (lane_index() < present) own = *reinterpret_cast<const float2*>(partial + lane_index() * PARTIAL_SIZE + VALUE_DIM);
    Sums sums[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) {
      sums[i] = i < present && dimension < VALUE_DIM ? *reinterpret_cast<const Sums*>(partial + i * PARTIAL_SIZE + dimension) : Sums{};
    }
    float new_top = fmaxf(top, across_lanes(own.x, Max()));
    float fade = power_of_two(top - new_top), weight = power_of_two(own.x - new_top);
    top = new_top;
    total = total * fade + across_lanes(weight * own.y, Sum());
    UNROLL for (int j = 0; j < WIDTH; j++) y[j] *= fade;
    UNROLL for (int i = 0; i < BATCH; i++) {
      float factor = __shfl_sync(ALL_LANES, weight, i);
      UNROLL for (int j = 0; j < WIDTH; j++) y[j] += sums[i].of[j] * factor;
    }
  }
  if (dimension >= VALUE_DIM) return;
  total = attention.denominator(head, top, total);
  UNROLL for (int j = 0; j < WIDTH; j++) attention.store(row, head, dimension + j, __fdividef(y[j], total));
}

// Asking for few resident blocks lets the compiler spend registers on having a whole batch of loads in flight.
#define MERGE_KERNEL extern "C" __global__ __launch_bounds__(128, 4) void

// For a few tokens with many parts each. Decoding waits for every instruction of a batch, so it is no larger than need be.
MERGE_KERNEL merge_few_tokens(Attention attention, Step step, Plan plan) {
  int count = count_partials(attention, step, plan);
  count <= 12 ? merge_partials<1, 12>(attention, plan, count) : merge_partials<1, 32>(attention, plan, count);
}

// For many tokens with a few.
MERGE_KERNEL merge_many_tokens(Attention attention, Step step, Plan plan) {
  merge_partials<4, 10>(attention, plan, count_partials(attention, step, plan));
}
