// MLX's stock ops.
#include "mlx/ops.h"

#include "mlx/fast.h"
#include "mlx/primitives.h"
#include "tailrace-mlx/src/bridge.rs.h"

namespace tailrace {

namespace {

std::optional<Raw> optional_item(const RawList& list, size_t index) {
  return index < list.size() ? std::optional(list[index]) : std::nullopt;
}

// Each node costs host time, so a reshape of a reshape, or a slice of a concatenation, reads the original input.
bool will_be_made_by(const Raw& a, std::string_view primitive) {
  return a.status() == Raw::Status::unscheduled && a.has_primitive() && a.primitive().name() == primitive;
}

std::optional<Raw> concatenated_part(const Raw& a, const mx::Shape& start, const mx::Shape& stop) {
  if (!will_be_made_by(a, "Concatenate")) return std::nullopt;
  mx::Shape first(a.ndim(), 0);
  for (const Raw& part : a.inputs()) {
    mx::Shape end = first;
    for (size_t axis = 0; axis < end.size(); axis++) end[axis] += part.shape(axis);
    if (first == start && end == stop) return part;
    for (size_t axis = 0; axis < end.size(); axis++) {
      if (part.shape(axis) != a.shape(axis)) first[axis] = end[axis];
    }
  }
  return std::nullopt;
}

}  // namespace

Handle unary(Unary op, const Raw& a) {
  switch (op) {
    case Unary::Abs: return own(mx::abs(a));
    case Unary::Cos: return own(mx::cos(a));
    case Unary::Erf: return own(mx::erf(a));
    case Unary::Exp: return own(mx::exp(a));
    case Unary::Log: return own(mx::log(a));
    case Unary::Negative: return own(mx::negative(a));
    case Unary::Sigmoid: return own(mx::sigmoid(a));
    case Unary::Sin: return own(mx::sin(a));
    case Unary::Tanh: return own(mx::tanh(a));
  }
  throw std::invalid_argument("unknown unary op");
}

Handle binary(Binary op, const Raw& a, const Raw& b) {
  switch (op) {
    case Binary::Add: return own(mx::add(a, b));
    case Binary::Subtract: return own(mx::subtract(a, b));
    case Binary::Multiply: return own(mx::multiply(a, b));
    case Binary::Divide: return own(mx::divide(a, b));
    case Binary::Maximum: return own(mx::maximum(a, b));
    case Binary::Minimum: return own(mx::minimum(a, b));
    case Binary::LogAddExp: return own(mx::logaddexp(a, b));
    case Binary::Less: return own(mx::less(a, b));
    case Binary::LessEqual: return own(mx::less_equal(a, b));
    case Binary::BitwiseAnd: return own(mx::bitwise_and(a, b));
    case Binary::BitwiseXor: return own(mx::bitwise_xor(a, b));
    case Binary::RightShift: return own(mx::right_shift(a, b));
    case Binary::Matmul: return own(mx::matmul(a, b));
  }
  throw std::invalid_argument("unknown binary op");
}

Handle along_axis(AlongAxis op, const Raw& a, int32_t axis) {
  constexpr bool keep_dims = true, precise = true, reverse = false, inclusive = true;
  switch (op) {
    case AlongAxis::Sum: return own(mx::sum(a, axis, keep_dims));
    case AlongAxis::Max: return own(mx::max(a, axis, keep_dims));
    case AlongAxis::ArgMax: return own(mx::argmax(a, axis, keep_dims));
    case AlongAxis::LogSumExp: return own(mx::logsumexp(a, axis, keep_dims));
    case AlongAxis::Softmax: return own(mx::softmax(a, axis, precise));
    case AlongAxis::CumSum: return own(mx::cumsum(a, axis, reverse, inclusive, mx::StreamOrDevice{}));
    case AlongAxis::Sort: return own(mx::sort(a, axis));
    case AlongAxis::ArgSort: return own(mx::argsort(a, axis));
  }
  throw std::invalid_argument("unknown axis op");
}

Handle zeros(Ints dims, uint8_t code) { return own(mx::zeros(to_shape(dims), to_dtype(code))); }

Handle count_to(int32_t end) { return own(mx::arange(end, mx::uint32)); }

Handle cast(const Raw& a, uint8_t code) { return own(mx::astype(a, to_dtype(code))); }

Handle contiguous(const Raw& a) { return own(mx::contiguous(a)); }

Handle reshape(const Raw& a, Ints dims) {
  return own(mx::reshape(will_be_made_by(a, "Reshape") ? a.inputs()[0] : a, to_shape(dims)));
}

Handle transpose(const Raw& a, Ints axes) { return own(mx::transpose(a, std::vector<int>(axes.begin(), axes.end()))); }

Handle slice(const Raw& a, Ints start, Ints stop) {
  auto part = concatenated_part(a, to_shape(start), to_shape(stop));
  return own(part ? *part : mx::slice(a, to_shape(start), to_shape(stop)));
}

std::unique_ptr<RawList> split(const Raw& a, Ints cuts, int32_t axis) {
  return std::make_unique<RawList>(mx::split(a, to_shape(cuts), axis));
}

Handle slice_update(const Raw& a, const Raw& update, Ints start, Ints stop) {
  return own(mx::slice_update(a, update, to_shape(start), to_shape(stop)));
}

Handle concatenate(const RawList& arrays, int32_t axis) { return own(mx::concatenate(arrays, axis)); }

Handle select(const Raw& condition, const Raw& yes, const Raw& no) { return own(mx::where(condition, yes, no)); }

Handle take(const Raw& a, const Raw& indices, int32_t axis) { return own(mx::take(a, indices, axis)); }

Handle take_along(const Raw& a, const Raw& indices, int32_t axis) { return own(mx::take_along_axis(a, indices, axis)); }

Handle put_along(const Raw& a, const Raw& indices, const Raw& values, int32_t axis) {
  return own(mx::put_along_axis(a, indices, values, axis));
}

Handle add_along(const Raw& a, const Raw& indices, const Raw& values, int32_t axis) {
  return own(mx::scatter_add_axis(a, indices, values, axis));
}

Handle arg_partition(const Raw& a, int32_t kth) { return own(mx::argpartition(a, kth, -1)); }

Handle depthwise_conv(const Raw& a, const Raw& weight) { return own(mx::conv1d(a, weight, 1, 0, 1, weight.shape(0))); }

Handle gather_matmul(const Raw& a, const Raw& b, const Raw& indices, bool sorted) {
  return own(mx::gather_mm(a, b, std::nullopt, indices, sorted));
}

std::unique_ptr<RawList> quantize(const Raw& a, int32_t group, int32_t bits) {
  return std::make_unique<RawList>(mx::quantize(a, group, bits));
}

// Without biases the codes are floats, and their widths tell the modes apart.
static std::string mode_of(const RawList& quantized, int32_t group, int32_t bits) {
  return quantized.size() == 3 ? "affine" : bits == 8 ? "mxfp8" : group == 16 ? "nvfp4" : "mxfp4";
}

Handle dequantize(const RawList& quantized, int32_t group, int32_t bits) {
  return own(mx::dequantize(
      quantized.at(0), quantized.at(1), optional_item(quantized, 2), group, bits, mode_of(quantized, group, bits)));
}

Handle quantized_matmul(const Raw& a, const RawList& quantized, int32_t group, int32_t bits) {
  return own(mx::quantized_matmul(
      a, quantized.at(0), quantized.at(1), optional_item(quantized, 2), true, group, bits, mode_of(quantized, group, bits)));
}

Handle gather_quantized_matmul(
    const Raw& a, const RawList& quantized, int32_t group, int32_t bits, const Raw& indices, bool sorted) {
  return own(mx::gather_qmm(
      a, quantized.at(0), quantized.at(1), optional_item(quantized, 2), std::nullopt, indices, true, group, bits,
      mode_of(quantized, group, bits), std::nullopt, sorted));
}

Handle normalize(const Raw& a, bool centered, const RawList& weight_and_bias, float eps) {
  auto weight = optional_item(weight_and_bias, 0);
  return own(
      centered ? mx::fast::layer_norm(a, weight, optional_item(weight_and_bias, 1), eps)
               : mx::fast::rms_norm(a, weight, eps));
}

Handle rope(const Raw& a, const Raw& periods, bool interleaved, const Raw& offsets) {
  return own(mx::fast::rope(a, 2 * periods.shape(0), interleaved, std::nullopt, 1.0f, offsets, periods));
}

Handle attention(
    const Raw& q, const Raw& k, const Raw& v, float scale, bool causal, int32_t window, const RawList& mask,
    const RawList& sinks) {
  return own(mx::fast::scaled_dot_product_attention(
      q, k, v, scale, window, causal ? "causal" : "", optional_item(mask, 0), optional_item(sinks, 0)));
}

bool is_fused_attention(const Raw& a) { return will_be_made_by(a, "ScaledDotProductAttention"); }

std::unique_ptr<RawList> gated_delta(const RawList& in) {
  return std::make_unique<RawList>(
      mx::fast::gated_delta_update(in.at(0), in.at(1), in.at(2), in.at(3), in.at(4), in.at(5)));
}

}  // namespace tailrace
