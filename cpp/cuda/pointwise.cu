// A function of each value. With WIDE the values are f32, as logits are, whatever the model's precision.
#include "common.cuh"

#if WIDE
using Value = float;
INLINE float load(Value x) { return x; }
INLINE Value rounded(float x) { return x; }
#else
using Value = Real;
INLINE float load(Value x) { return widen(x); }
INLINE Value rounded(float x) { return narrow(x); }
#endif

// Laid out as `Rows`.
template <typename T>
struct RowsOf {
  T* data;
  i64 stride;
  INLINE T& at(int column) const { return data[blockIdx.x * stride + column]; }
};

// Block x is a token. A thread takes EACH columns, so that it has several loads in flight.
template <typename Function>
INLINE void each_column(RowsOf<Value> out, int width, Function function) {
  await_inputs();
  int first = blockIdx.y * 256 * EACH + threadIdx.x;
  float y[EACH];
  UNROLL for (int i = 0; i < EACH; i++) y[i] = function(min(first + i * 256, width - 1));
  UNROLL for (int i = 0; i < EACH; i++) {
    if (first + i * 256 < width) out.at(first + i * 256) = rounded(y[i]);
  }
}

KERNEL(256) multiply(RowsOf<Value> x, RowsOf<Value> out, int width, RowsOf<Value> factors) {
  each_column(out, width, [&](int column) { return load(x.at(column)) * load(factors.at(column)); });
}

KERNEL(256) multiply_rows(RowsOf<Value> x, RowsOf<Value> out, int width, RowsOf<float> factors) {
  each_column(out, width, [&](int column) { return load(x.at(column)) * factors.at(0); });
}

KERNEL(256) soft_cap(RowsOf<Value> x, RowsOf<Value> out, int width, float cap) {
  float inverse = 1 / cap;
  each_column(out, width, [&](int column) { return cap * tanhf(load(x.at(column)) * inverse); });
}

// The streams lie side by side. Here each is `width` wide.
KERNEL(256) mix_streams(RowsOf<Value> x, RowsOf<Value> out, int width, RowsOf<Value> gates, int streams) {
  each_column(out, width, [&](int column) {
    float sum = 0;
    _Pragma("unroll 4") for (int stream = 0; stream < streams; stream++) {
      sum += load(x.at(stream * width + column)) * sigmoid(load(gates.at(stream * width + column)));
    }
    return sum;
  });
}

KERNEL(256)
add_to_streams(RowsOf<Value> x, RowsOf<Value> out, int width, RowsOf<Value> gates, RowsOf<Value> addend, u32 span) {
  each_column(out, width, [&](u32 column) {
    return load(x.at(column)) + 2 * sigmoid(load(gates.at(column / span))) * load(addend.at(column % span));
  });
}
