// Floating-point arithmetic and conversions. The approximate instructions are exact here.
#include "lanewise.h"

namespace {

// The modifiers `rn`, `rz`, `rm` and `rp`, which have an `i` after them where the result is whole.
enum class Rounding { Nearest, ToZero, Down, Up };

Rounding rounding(const Statement& statement, const std::string& suffix = "") {
  if (statement.has("rz" + suffix)) return Rounding::ToZero;
  if (statement.has("rm" + suffix)) return Rounding::Down;
  return statement.has("rp" + suffix) ? Rounding::Up : Rounding::Nearest;
}

bool goes_down(double value, Rounding way) { return way == Rounding::Down || (way == Rounding::ToZero && value > 0); }

float to_single(double value, Rounding way) {
  float nearest = value;
  if (way == Rounding::Nearest) return nearest;
  if (goes_down(value, way)) return nearest > value ? std::nextafterf(nearest, -INFINITY) : nearest;
  return nearest < value ? std::nextafterf(nearest, INFINITY) : nearest;
}

double to_whole(double value, Rounding way) {
  if (way == Rounding::Nearest) return std::nearbyint(value);
  return goes_down(value, way) ? std::floor(value) : std::ceil(value);
}

double saturated(double value) { return std::fmin(std::fmax(value, 0), 1); }

// Calls `build` with the instruction's function, which takes one to three numbers.
template <typename T, typename Build>
bool with_function(const std::string& name, Build build) {
  if (name == "add") return build([](T a, T b) { return a + b; });
  if (name == "sub") return build([](T a, T b) { return a - b; });
  if (name == "mul") return build([](T a, T b) { return a * b; });
  if (name == "div") return build([](T a, T b) { return a / b; });
  if (name == "fma") return build([](T a, T b, T c) { return std::fma(a, b, c); });
  if (name == "min") return build([](T a, T b) { return a < b || b != b ? a : b; });
  if (name == "max") return build([](T a, T b) { return a > b || b != b ? a : b; });
  if (name == "copysign") return build([](T sign, T size) { return std::copysign(size, sign); });
  if (name == "abs") return build([](T a) { return std::abs(a); });
  if (name == "neg") return build([](T a) { return -a; });
  if (name == "rcp") return build([](T a) { return 1 / a; });
  if (name == "sqrt") return build([](T a) { return std::sqrt(a); });
  if (name == "rsqrt") return build([](T a) { return 1 / std::sqrt(a); });
  if (name == "ex2") return build([](T a) { return std::exp2(a); });
  if (name == "lg2") return build([](T a) { return std::log2(a); });
  if (name == "sin") return build([](T a) { return std::sin(a); });
  if (name == "cos") return build([](T a) { return std::cos(a); });
  if (name == "tanh") return build([](T a) { return std::tanh(a); });
  return false;
}

// Gives `compute` as many operands of type T as `Function` has arguments.
template <typename T, typename Function, typename Compute>
bool with_operands(const Statement& statement, Instruction& instruction, Compute compute) {
  if constexpr (std::is_invocable_v<Function, float>) {
    return lanewise<T, T>(statement, instruction, compute);
  } else if constexpr (std::is_invocable_v<Function, float, float>) {
    return lanewise<T, T, T>(statement, instruction, compute);
  } else {
    return lanewise<T, T, T, T>(statement, instruction, compute);
  }
}

template <typename T>
bool decode_native(const Statement& statement, Instruction& instruction) {
  if (statement.name == "setp") return decode_comparison<T>(statement, instruction);
  return with_function<T>(statement.name, [&](auto function) {
    return with_operands<T, decltype(function)>(statement, instruction, function);
  });
}

bool decode_directed(const Statement& statement, Instruction& instruction) {
  return with_function<double>(statement.name, [&, way = rounding(statement)](auto function) {
    auto compute = [=](auto... operands) { return to_single(function(operands...), way); };
    return with_operands<float, decltype(function)>(statement, instruction, compute);
  });
}

bool decode_halves(const Statement& statement, Instruction& instruction) {
  return with_function<float>(statement.name, [&, is_bf16 = statement.types[0].kind == Type::Bf16](auto function) {
    return with_operands<u32, decltype(function)>(statement, instruction, [=](auto... pairs) {
      auto half = [&](int shift) {
        float result = function(widen_half(is_bf16, pairs >> shift)...);
        return (is_bf16 ? encode(BF16, result) : encode(F16, result)) << shift;
      };
      return half(0) | half(16);
    });
  });
}

// `cvt`, of one element.
struct Conversion {
  Type to, from;
  Rounding way, whole_way;
  bool is_whole, saturates;

  u64 operator()(u64 bits) const {
    if (!from.is_float() && !to.is_float()) return to.extend(from.extend(bits));
    double value = from.kind == Type::Signed ? double(i64(from.extend(bits))) : double(from.extend(bits));
    if (from.is_float()) value = decode(from, bits);
    if (is_whole) value = to_whole(value, whole_way);
    if (to.is_float()) {
      if (saturates) value = saturated(value);
      return encode(to, to.bits == 32 ? to_single(value, way) : value);
    }
    if (std::isnan(value)) return 0;
    long double limit = std::ldexp(1.0, to.bits - (to.kind == Type::Signed));
    long double clamped = std::clamp<long double>(value, to.kind == Type::Signed ? -limit : 0, limit - 1);
    return to.kind == Type::Signed ? u64(i64(clamped)) : u64(clamped);
  }
};

bool decode_conversion(const Statement& statement, Instruction& instruction) {
  if (statement.types.size() != 2 || statement.has("relu")) return false;
  Type to = statement.types[0], from = statement.types[1];
  if (statement.has("sat") && !to.is_float() && !from.is_float()) return false;
  bool is_whole = statement.modifiers[0].ends_with('i');
  Conversion convert{to, from, rounding(statement), rounding(statement, "i"), is_whole, statement.has("sat")};
  Register target = statement.operand(0, to), high = statement.operand(1, from);
  Register low = statement.operand(statement.operands.size() - 1, from);
  instruction.action = [=](Warp& warp) {
    warp.each_lane([&](int lane) {
      u64 result = convert(warp.get(low, lane));
      if (to.count == 2) result |= convert(warp.get(high, lane) >> (from.count - 1) * from.bits) << to.bits;
      warp.set(target, lane, result);
    });
  };
  return true;
}

}  // namespace

bool decode_float(const Statement& statement, Instruction& instruction) {
  if (statement.name == "cvt") return decode_conversion(statement, instruction);
  if (statement.types.size() != 1 || !statement.types[0].is_float()) return false;
  if (statement.has("sat") || statement.has("relu") || statement.has("NaN")) return false;
  if (statement.types[0].bits == 16) return decode_halves(statement, instruction);
  if (statement.types[0].bits == 64) return decode_native<double>(statement, instruction);
  if (rounding(statement) != Rounding::Nearest) return decode_directed(statement, instruction);
  return decode_native<float>(statement, instruction);
}
